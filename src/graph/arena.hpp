#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "plan/arithmetic.hpp"

namespace atrous::graph {

/// Gives offsets to blocks that come and go: each takes the first gap that holds it.
class Arena {
 public:
  /// The block's first `early_bytes` are written while the lingering bytes are still read.
  std::size_t take(std::size_t bytes, std::size_t early_bytes = 0) {
    bytes = round_up(std::max<std::size_t>(bytes, 1), alignment);
    std::size_t offset = 0;
    auto next = blocks_.begin();
    const auto is_in_the_way = [&](const Block& block) {
      return std::max(block.offset, offset) < std::min(block.end, offset + early_bytes);
    };
    while (true) {
      for (; next != blocks_.end() && next->offset < offset + bytes; ++next) {
        offset = std::max(offset, next->end);
      }
      const auto lingering = std::ranges::find_if(lingering_, is_in_the_way);
      if (lingering == lingering_.end()) break;
      offset = lingering->end;
    }
    blocks_.insert(next, {offset, offset + bytes});
    size_ = std::max(size_, offset + bytes);
    return offset;
  }

  void release(std::size_t offset) {
    std::erase_if(blocks_, [&](const Block& block) { return block.offset == offset; });
  }
  /// All but the block's first `done_bytes` linger until `settle`.
  void release_partly(std::size_t offset, std::size_t done_bytes) {
    const auto block = std::ranges::find(blocks_, offset, &Block::offset);
    if (block != blocks_.end()) lingering_.push_back({offset + done_bytes, block->end});
    release(offset);
  }
  void settle() { lingering_.clear(); }

  [[nodiscard]] std::size_t size() const { return size_; }

  static constexpr std::size_t alignment = 256;

 private:
  struct Block {
    std::size_t offset;
    std::size_t end;
  };
  std::vector<Block> blocks_;  // By offset.
  std::vector<Block> lingering_;
  std::size_t size_ = 0;
};

}  // namespace atrous::graph
