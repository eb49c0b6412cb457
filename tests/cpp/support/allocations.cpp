#include "support/allocations.hpp"

#include <cstdlib>
#include <new>

#include "plan/arithmetic.hpp"

namespace {
thread_local std::int64_t allocations = 0;
}

std::int64_t atrous::test::count_allocations() { return allocations; }

#ifdef __SANITIZE_ADDRESS__

// The sanitizer keeps its own operators, and calls this.
extern "C" void __sanitizer_malloc_hook(const volatile void* /*memory*/, std::size_t /*bytes*/) {
  ++allocations;
}

#else

void* operator new(std::size_t bytes, std::align_val_t alignment) {
  ++allocations;
  const auto multiple = static_cast<std::size_t>(alignment);
  void* const memory = std::aligned_alloc(multiple, atrous::round_up(bytes + 1, multiple));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void* operator new(std::size_t bytes) {
  return operator new(bytes, std::align_val_t{__STDCPP_DEFAULT_NEW_ALIGNMENT__});
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { std::free(memory); }

#endif
