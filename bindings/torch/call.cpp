#include "call.hpp"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <cmath>

namespace atrous::binding {
namespace {

// Process-wide, because a backward pass runs on autograd's threads.
std::atomic<std::int64_t> last_backend_used{nothing_ran};

/// Linking these would stop the library from loading under a CPU-only PyTorch.
struct CudaShims {
  AOTITorchError (*current_stream)(std::int32_t device, void** stream) = nullptr;
  AOTITorchError (*allocate)(std::uint64_t bytes, void** memory) = nullptr;
  AOTITorchError (*release)(void* memory) = nullptr;
};

template <class Function>
void find_cuda_shim(const char* name, Function& function) {
  void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  function = library == nullptr ? nullptr : reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) refuse("this PyTorch has no libtorch_cuda.so with ", name);
}

const CudaShims& cuda_shims() {
  static const CudaShims shims = [] {
    CudaShims found;
    find_cuda_shim("aoti_torch_get_current_cuda_stream", found.current_stream);
    find_cuda_shim("aoti_torch_cuda_caching_allocator_raw_alloc", found.allocate);
    find_cuda_shim("aoti_torch_cuda_caching_allocator_raw_delete", found.release);
    return found;
  }();
  return shims;
}

void run_on_torch_threads(std::int64_t count, const std::function<void(std::int64_t)>& task) {
  torch::stable::parallel_for(0, count, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t index = begin; index < end; ++index) task(index);
  });
}

Activation activation_of(double kind, double parameter) {
  return {static_cast<Activation::Kind>(kind), static_cast<float>(parameter)};
}

std::int64_t integer_of(double value) {
  if (!(std::abs(value) <= 0x1p53)) refuse("a dilation or padding of ", value, " is too large");
  return static_cast<std::int64_t>(value);
}

}  // namespace

Settings Settings::unpack(const Tensor& packed) {
  constexpr std::int64_t count = 12;
  Views views({.type = aoti_torch_device_type_cpu()});
  const auto* values = static_cast<const double*>(
      views.table("settings", packed, {count}, aoti_torch_dtype_float64()));
  return {.dilation = integer_of(values[0]),
          .pad_left = integer_of(values[1]),
          .pad_right = integer_of(values[2]),
          .pre = activation_of(values[3], values[4]),
          .mid = activation_of(values[5], values[6]),
          .post = activation_of(values[7], values[8]),
          .eps = values[9],
          .momentum = values[10],
          .flags = {integer_of(values[11])}};
}

Problem problem_of(const Tensor& x) {
  const Shape shape = x.sizes();
  if (shape.size() != 3) {
    refuse("x has shape ", text_of(shape), ", but must have shape (N, C, L)");
  }
  return {.batch = shape[0],
          .in_channels = shape[1],
          .out_channels = shape[1],
          .length = shape[2],
          .type = type_of("x", x)};
}

Problem problem_of(const Tensor& x, const Tensor& weight, const Settings& settings) {
  const Shape taps = weight.sizes();
  if (taps.size() != 3) {
    refuse("weight has shape ", text_of(taps),
           ", but must have shape (out_channels, in_channels, kernel_size)");
  }
  if (const Shape shape = x.sizes(); shape.size() != 3 || shape[1] != taps[1]) {
    refuse("x has shape ", text_of(shape), ", but a weight of shape ", text_of(taps),
           " needs shape (N, ", taps[1], ", L)");
  }
  Problem problem = problem_of(x);
  problem.out_channels = taps[0];
  problem.kernel_size = taps[2];
  problem.dilation = settings.dilation;
  problem.pad_left = settings.pad_left;
  problem.pad_right = settings.pad_right;
  problem.allow_tf32 = settings.flags.allow_tf32();
  problem.norm = settings.flags.norm();
  problem.eps = settings.eps;
  problem.pre = settings.pre;
  problem.mid = settings.mid;
  problem.post = settings.post;
  return problem;
}

Call::Call(Place place, Flags flags) : place_(place) {
  context_.backend = flags.backend();
  context_.shared_memory_limit = flags.shared_memory_limit();
  if (place.is_cuda()) {
    context_.device = Device::cuda;
    guard_.emplace(place.index);
    TORCH_ERROR_CODE_CHECK(cuda_shims().current_stream(place.index, &context_.stream));
  } else {
    context_.parallel_for = run_on_torch_threads;
  }
}

Call::~Call() {
  // The allocator hands a freed block only to later work on the same stream.
  if (context_.device == Device::cuda && context_.workspace != nullptr) {
    cuda_shims().release(context_.workspace);
  }
}

const Context& Call::launch_context(std::size_t workspace_bytes) {
  context_.backend = selected_backend(context_);
  set_last_backend(static_cast<std::int64_t>(context_.backend));
  if (workspace_bytes == 0) return context_;

  const auto bytes = static_cast<std::int64_t>(workspace_bytes);
  void* memory = nullptr;
  if (context_.device == Device::cpu) {
    memory = cpu_workspace_.emplace(allocate(place_, {bytes}, aoti_torch_dtype_uint8())).data_ptr();
  } else if (cuda_shims().allocate(workspace_bytes, &memory) != TORCH_SUCCESS) {
    refuse_allocation(place_, bytes);
  }
  context_.workspace = memory;
  context_.workspace_bytes = workspace_bytes;
  return context_;
}

std::int64_t last_backend() { return last_backend_used.load(std::memory_order_relaxed); }

void set_last_backend(std::int64_t backend) {
  last_backend_used.store(backend, std::memory_order_relaxed);
}

}  // namespace atrous::binding
