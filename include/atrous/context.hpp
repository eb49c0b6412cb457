#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace atrous {

/// Thrown for a refused call, before anything is written, and for a failed launch.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// `cuda` means the calling thread's current CUDA device.
enum class Device : std::uint8_t { cpu, cuda };

enum class Backend : std::uint8_t {
  automatic,
  cpu_portable,
  cpu_avx2,
  cpu_avx512,
  cuda_mma,    ///< Compute capability 8.0 and later.
  cuda_wgmma,  ///< Compute capability 9.0.
};

/// Runs task(0) ... task(count - 1), in any order and on any threads, and returns when all are
/// done.
using ParallelFor =
    std::function<void(std::int64_t count, const std::function<void(std::int64_t)>& task)>;

inline constexpr std::size_t workspace_alignment = 64;

/// Where a call runs. The library never allocates device memory, synchronises or starts threads.
struct Context {
  Device device = Device::cpu;
  Backend backend = Backend::automatic;
  void* workspace = nullptr;  ///< On the device, aligned to `workspace_alignment`.
  std::size_t workspace_bytes = 0;
  void* stream = nullptr;               ///< CUDA: a cudaStream_t.
  std::size_t shared_memory_limit = 0;  ///< CUDA: bytes a block may use; 0 is the device's limit.
  ParallelFor parallel_for{};           ///< CPU: empty runs on the calling thread.
};

/// The back ends that this build can run on `device`, fastest first. May be empty for a GPU.
std::vector<Backend> available_backends(Device device);

/// The back end that a call with this context runs on. Throws if there is none.
Backend selected_backend(const Context& context);

/// The enumerator's own spelling, such as "cuda_wgmma".
std::string_view name_of(Backend backend);

/// The CUDA toolkit version of this build, such as "13.0". Empty for a build without CUDA.
std::string cuda_version();

}  // namespace atrous
