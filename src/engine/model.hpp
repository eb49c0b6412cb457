// A network with its plain weights in host memory: what a file holds.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/header.hpp"
#include "graph/nodes.hpp"

namespace atrous::engine {

using std::int64_t;

/// Aligned to `workspace_alignment`.
std::shared_ptr<void> allocate_on_host(std::size_t bytes);

/// One of the arrays that a graph takes.
struct Weight {
  graph::Parameter parameter;
  int node = 0;
  int set = 0;  ///< Among the nodes that have weights.
  DataType type = DataType::f32;
  std::size_t offset = 0;  ///< In the model's memory.

  [[nodiscard]] std::string name() const { return std::to_string(node) + "." + parameter.name; }
  [[nodiscard]] std::size_t bytes() const;
};

/// Checks the description, and lists the arrays that it takes, optional ones too.
std::vector<Weight> list_weights(const Description& description);

class Model {
 public:
  /// Makes room for these of its weights, which the caller fills.
  Model(Description description, std::vector<Weight> weights);

  static Model copy_of(Description description, std::span<const LayerWeights> given);
  static Model load(const std::filesystem::path& path);
  void save(const std::filesystem::path& path) const;

  [[nodiscard]] const Description& description() const { return description_; }
  [[nodiscard]] std::span<const std::byte> memory() const { return {data(), bytes_}; }
  /// A set for each node that has weights, in a copy of `memory`.
  [[nodiscard]] std::vector<LayerWeights> sets_in(const void* copy, std::size_t count) const;

 private:
  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }
  [[nodiscard]] std::span<std::byte> bytes_of(const Weight& weight) const {
    return {data() + weight.offset, weight.bytes()};
  }
  [[nodiscard]] std::string checksum(std::string_view network) const;

  Description description_;
  std::vector<Weight> weights_;
  std::shared_ptr<void> memory_;
  std::size_t bytes_ = 0;
};

}  // namespace atrous::engine
