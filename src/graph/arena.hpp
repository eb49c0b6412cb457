#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "plan/arithmetic.hpp"

namespace atrous::graph {

/// Gives offsets to blocks that come and go: each takes the first gap that holds it.
class Arena {
 public:
  std::size_t take(std::size_t bytes) {
    bytes = round_up(std::max<std::size_t>(bytes, 1), alignment);
    std::size_t offset = 0;
    auto next = blocks_.begin();
    for (; next != blocks_.end() && next->offset - offset < bytes; ++next) offset = next->end;
    blocks_.insert(next, {offset, offset + bytes});
    size_ = std::max(size_, offset + bytes);
    return offset;
  }

  void release(std::size_t offset) {
    std::erase_if(blocks_, [&](const Block& block) { return block.offset == offset; });
  }

  [[nodiscard]] std::size_t size() const { return size_; }

  static constexpr std::size_t alignment = 256;

 private:
  struct Block {
    std::size_t offset;
    std::size_t end;
  };
  std::vector<Block> blocks_;  // By offset.
  std::size_t size_ = 0;
};

}  // namespace atrous::graph
