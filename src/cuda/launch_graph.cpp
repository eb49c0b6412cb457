#include "cuda/launch_graph.hpp"

#include <memory>
#include <mutex>
#include <type_traits>
#include <utility>
#include <vector>

#include "cuda/core/launch.cuh"

namespace atrous::cuda {
namespace {

/// Makes a call that would otherwise spoil any capture under way, though it touches none.
template <class Call>
cudaError_t beside_captures(Call call) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t status = call();
  cudaThreadExchangeStreamCaptureMode(&mode);
  return status;
}

/// Graphs that nothing holds any more. The next recording destroys them, as their holder may be a
/// thread that ends while the process unloads CUDA's runtime, as autograd's do. A call may then
/// crash.
class RetiredGraphs {
 public:
  static void add(cudaGraphExec_t graph) {
    const std::scoped_lock lock(only().mutex_);
    only().graphs_.push_back(graph);
  }

  static void destroy_all() {
    const std::scoped_lock lock(only().mutex_);
    for (cudaGraphExec_t graph : std::exchange(only().graphs_, {})) {
      beside_captures([&] { return cudaGraphExecDestroy(graph); });
    }
  }

 private:
  static RetiredGraphs& only() {
    static auto* const graphs = new RetiredGraphs;  // It must outlast every thread.
    return *graphs;
  }

  std::mutex mutex_;
  std::vector<cudaGraphExec_t> graphs_;
};

class GraphBuilder final : public Recording {
 public:
  GraphBuilder() {
    check(cudaGraphCreate(&graph_, 0));
    current = this;
  }
  ~GraphBuilder() {
    current = nullptr;
    beside_captures([&] { return cudaGraphDestroy(graph_); });
  }
  GraphBuilder(const GraphBuilder&) = delete;
  GraphBuilder& operator=(const GraphBuilder&) = delete;

  void add(const cudaKernelNodeParams& kernel, bool overlaps) override {
    cudaGraphNode_t node = nullptr;
    if (status_ == cudaSuccess)
      status_ = cudaGraphAddKernelNode(&node, graph_, nullptr, 0, &kernel);
    if (status_ == cudaSuccess && last_ != nullptr) status_ = link(last_, node, overlaps);
    last_ = node;
    ++count_;
  }

  GraphLaunch finish(int least) {
    cudaGraphExec_t made = nullptr;
    if (status_ == cudaSuccess && count_ >= least) {
      status_ = beside_captures([&] { return cudaGraphInstantiate(&made, graph_, 0); });
    }
    if (status_ != cudaSuccess) cudaGetLastError();
    if (status_ != cudaSuccess || made == nullptr) return {};
    return [graph = std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>>(
                made, RetiredGraphs::add)](const Context& context) {
      check(cudaGraphLaunch(graph.get(), static_cast<cudaStream_t>(context.stream)));
    };
  }

 private:
  cudaError_t link(cudaGraphNode_t from, cudaGraphNode_t to, bool overlaps) {
    cudaGraphEdgeData edge{};
    if (overlaps) {
      edge.type = cudaGraphDependencyTypeProgrammatic;
      edge.from_port = cudaGraphKernelNodePortProgrammatic;
    }
#if CUDART_VERSION >= 13000
    return cudaGraphAddDependencies(graph_, &from, &to, &edge, 1);
#else
    return cudaGraphAddDependencies_v2(graph_, &from, &to, &edge, 1);
#endif
  }

  cudaGraph_t graph_ = nullptr;
  cudaGraphNode_t last_ = nullptr;
  cudaError_t status_ = cudaSuccess;
  int count_ = 0;
};

}  // namespace

GraphLaunch record_launches(const std::function<void()>& launch_all, int least) {
  RetiredGraphs::destroy_all();
  GraphBuilder builder;
  launch_all();
  return builder.finish(least);
}

bool is_capturing(const Context& context) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(context.stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace atrous::cuda
