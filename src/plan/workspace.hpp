#pragma once

#include <cstddef>
#include <cstdint>

#include "atrous/context.hpp"
#include "plan/arithmetic.hpp"

namespace atrous {

/// Hands out aligned pieces of a workspace. Without a base it only measures, so that one function
/// gives both a layout and its size.
class WorkspaceCarver {
 public:
  explicit WorkspaceCarver(void* base = nullptr) : base_(static_cast<std::byte*>(base)) {}

  template <class T>
  T* take(std::int64_t count) {
    std::byte* piece = base_ == nullptr ? nullptr : base_ + used_;
    used_ += round_up(static_cast<std::size_t>(count) * sizeof(T), workspace_alignment);
    return reinterpret_cast<T*>(piece);
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::byte* base_;
  std::size_t used_ = 0;
};

}  // namespace atrous
