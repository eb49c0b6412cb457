#include <cmath>
#include <string>

#include "support/block.hpp"

namespace atrous::test {
namespace {

/// A valid call of each direction, for a test to spoil.
class Refusal : public testing::Test {
 protected:
  void expect_forward_refused(const std::string& cause) {
    expect_refused(cause, [&] { forward(problem, forward_args, context); });
  }
  void expect_backward_refused(const std::string& cause) {
    expect_refused(cause, [&] { backward(problem, backward_args, context); });
  }

  Block block{same_length({2, 3, 10, 3, 2})};
  Workspace workspace{{}, 1 << 16};
  Problem problem = block.problem;
  ForwardArgs forward_args = block.forward_args();
  BackwardArgs backward_args = block.backward_args();
  Context context = workspace.context();

 private:
  /// Then restores the valid call.
  void expect_refused(const std::string& cause, const std::function<void()>& call) {
    const Block before = block;
    std::string message = "no error";
    try {
      call();
    } catch (const Error& error) {
      message = error.what();
    }
    EXPECT_PRED_FORMAT2(testing::IsSubstring, cause, message);
    for (Tensor Block::* output : {&Block::y, &Block::running_mean, &Block::running_var, &Block::dx,
                                   &Block::dresidual, &Block::dweight}) {
      EXPECT_TRUE((block.*output).bytes() == (before.*output).bytes()) << cause;
    }
    EXPECT_EQ(block.batches_tracked, 0);
    problem = block.problem;
    forward_args = block.forward_args();
    backward_args = block.backward_args();
    context = workspace.context();
  }
};

TEST_F(Refusal, ImpossibleSizes) {
  problem.batch = -1;
  expect_forward_refused("batch must be at least 0, but is -1");
  problem.length = 0;
  expect_forward_refused("length must be at least 1");
  problem.out_channels = 0;
  expect_backward_refused("out_channels");
  problem.dilation = 0;
  expect_forward_refused("dilation");
  problem.pad_left = -1;
  expect_forward_refused("left padding");
  problem.kernel_size = 8;
  expect_forward_refused("the padded length, 14, is less than the dilated kernel's span, 15");
  problem.batch = problem.length = 1;
  expect_forward_refused("more than 1 value per channel");
}

TEST_F(Refusal, ImpossibleOptions) {
  problem.pre.slope = -0.1F;
  expect_forward_refused("slope of pre");
  problem.post.slope = NAN;
  expect_backward_refused("slope of post");
  problem.mid.kind = static_cast<Activation::Kind>(200);
  expect_forward_refused("mid must be a leaky ReLU outside a network, but has kind 200");
  problem.eps = -1;
  expect_forward_refused("eps");
  problem.norm = Norm::none;
  expect_forward_refused("need a norm");
  problem.norm = Norm::none;
  expect_backward_refused("need a norm");
  problem.pad_right = 0;
  backward_args.residual_is_x = true;
  expect_backward_refused("x is (2, 3, 10) and y is (2, 3, 8)");
}

TEST_F(Refusal, MissingOrOverlappingTensors) {
  forward_args.weight = {};
  expect_forward_refused("weight is missing");
  forward_args.y = block.x.signal();
  expect_forward_refused("y must not overlap x");
  forward_args.running_var = {};
  expect_forward_refused("given together");
  problem.norm = Norm::running;
  forward_args.running_mean = forward_args.running_var = {};
  expect_forward_refused("needs running_mean");
  forward_args.momentum.reset();
  forward_args.batches_tracked = nullptr;
  expect_forward_refused("needs batches_tracked");
  backward_args.saved_norm = nullptr;
  expect_backward_refused("saved_norm is missing");
  problem.post = Activation::relu();
  backward_args.y = {};
  expect_backward_refused("post's gradient");
}

TEST_F(Refusal, UnusableContexts) {
  context.workspace_bytes = forward_workspace_bytes(problem, context) - 1;
  expect_forward_refused("this call needs");
  context.workspace = nullptr;
  expect_backward_refused("the workspace has 0 bytes");
  context.workspace = static_cast<float*>(context.workspace) + 1;
  expect_forward_refused("aligned to 64 bytes");
  context.backend = Backend::cuda_mma;
  expect_forward_refused("cuda_mma cannot run on this CPU");
}

TEST(Backends, TheFastestIsChosenAndThePortableOneIsAlwaysThere) {
  const std::vector<Backend> backends = available_backends(Device::cpu);
  ASSERT_FALSE(backends.empty());
  EXPECT_EQ(selected_backend({}), backends.front());
  EXPECT_EQ(backends.back(), Backend::cpu_portable);
  for (const Backend backend : backends) EXPECT_EQ(selected_backend({.backend = backend}), backend);
}

}  // namespace
}  // namespace atrous::test
