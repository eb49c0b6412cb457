// Threads and memory, which both belong to the caller.
#include <sys/mman.h>

#include <atomic>
#include <cmath>
#include <cstring>
#include <thread>

#include "cpu/fma_peak.hpp"
#include "cpu/parallel.hpp"
#include "support/block.hpp"

namespace atrous::test {
namespace {

/// Hands tasks out last to first.
ParallelFor on_threads(int thread_count) {
  return [thread_count](int64_t count, const std::function<void(int64_t)>& task) {
    std::atomic<int64_t> left = count;
    std::vector<std::thread> threads(thread_count);
    for (std::thread& thread : threads) {
      thread = std::thread([&] {
        for (int64_t index = --left; index >= 0; index = --left) task(index);
      });
    }
    for (std::thread& thread : threads) thread.join();
  };
}

TEST_P(OnEveryBackend, ResultsDoNotDependOnTheThreads) {
  for (const Shape shape :
       {Shape{1, 20, 3001, 5, 3}, Shape{3, 3, 17000, 2, 900}, Shape{90, 9, 13, 3, 1},
        Shape{1, 140, 250, 3, 8}, Shape{1, 16, 3001, 21, 5}, Shape{1, 200, 4, 3, 1}}) {
    Problem problem = same_length(shape);
    problem.post = Activation::leaky_relu(0.2F);
    const auto run = [&](const ParallelFor& parallel_for) {
      Context threaded = context();
      threaded.parallel_for = parallel_for;
      Block block(problem);
      block.run_forward(threaded);
      block.run_backward(threaded);
      return block;
    };
    const Block alone = run({});
    for (const int thread_count : {1, 5}) {
      const Block shared = run(on_threads(thread_count));
      for (Tensor Block::* output :
           {&Block::y, &Block::running_mean, &Block::running_var, &Block::dx, &Block::dresidual,
            &Block::dweight, &Block::dbias, &Block::dgamma, &Block::dbeta}) {
        EXPECT_TRUE((shared.*output).bytes() == (alone.*output).bytes());
      }
    }
  }
}

TEST_P(OnEveryBackend, OneSampleIsSharedAmongThreads) {
  int64_t most_tasks = 0;
  Context counting = context();
  counting.parallel_for = [&](int64_t count, const std::function<void(int64_t)>& task) {
    most_tasks = std::max(most_tasks, count);
    for (int64_t index = 0; index < count; ++index) task(index);
  };
  Block block(same_length({1, 16, 10101, 5, 4}, Norm::running));
  block.run_forward(counting);
  EXPECT_GE(most_tasks, 16);

  most_tasks = 0;
  block.dx = block.dresidual = block.dgamma = block.dbeta = {};
  block.run_backward(counting);
  EXPECT_GE(most_tasks, 16);
}

TEST(Threads, OneThatEndsItsShareTakesWhatIsLeftFromTheBack) {
  // The second of two threads starts its share, and then stalls until the first has ended.
  Context stalling;
  stalling.parallel_for = [](int64_t /*count*/, const std::function<void(int64_t)>& task) {
    for (const int64_t index : {3, 0, 1, 2, 4, 5}) task(index);
  };
  std::vector<int64_t> order;
  cpu::run_balanced(stalling, 6, [&](int64_t index) { order.push_back(index); });
  EXPECT_EQ(order, (std::vector<int64_t>{3, 0, 1, 2, 5, 4}));
}

TEST_P(OnEveryBackend, WorkspaceIsFarSmallerThanTheActivations) {
  for (const Shape shape : {Shape{64, 64, 16384, 3, 4}, Shape{1, 64, (1 << 25) + 8, 3, 4096},
                            Shape{65537, 4, 3, 3, 1}}) {
    const Problem problem = same_length(shape);
    const auto activation_bytes =
        static_cast<std::size_t>(4 * shape.batch * shape.channels * shape.length);
    const BackwardArgs all_gradients = Block(same_length({1, 1, 2, 1, 1})).backward_args();
    EXPECT_LT(forward_workspace_bytes(problem, context()), activation_bytes / 100);
    EXPECT_LT(backward_workspace_bytes(problem, all_gradients, context()), activation_bytes / 20);
  }
}

TEST_P(OnEveryBackend, OffsetsExceed32Bits) {
  Block block(same_length({2, 2, 100, 3, 2}, Norm::batch, DataType::f16));
  Block dense = block;
  dense.run_forward(context());

  // Only the pages that hold rows are ever touched.
  constexpr int64_t stride = (int64_t{1} << 31) + 8;
  constexpr int64_t row_bytes = 200;
  constexpr int64_t bytes = 8 * stride;
  void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "cannot reserve " << bytes << " bytes of addresses";
  auto* const x = static_cast<std::byte*>(memory);
  std::byte* const y = x + row_bytes;
  for (int64_t row = 0; row < 4; ++row) {
    std::memcpy(x + 2 * row * stride, &block.x.bytes()[row * row_bytes], row_bytes);
  }
  ForwardArgs args = block.forward_args();
  args.x = {x, 2 * stride, stride};
  args.y = {y, 2 * stride, stride};
  forward(block.problem, args,
          Workspace(context(), forward_workspace_bytes(block.problem, context())).context());
  for (int64_t row = 0; row < 4; ++row) {
    EXPECT_EQ(std::memcmp(y + 2 * row * stride, &dense.y.bytes()[row * row_bytes], row_bytes), 0);
  }
  munmap(memory, bytes);
}

TEST_P(OnEveryBackend, TheFmaPeakIsAPositiveRate) {
  const double flops = cpu::measure_fma_flops(context());
  EXPECT_TRUE(std::isfinite(flops) && flops > 0) << flops;
}

}  // namespace
}  // namespace atrous::test
