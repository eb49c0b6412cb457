#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "atrous/layer.hpp"

namespace atrous {

/// Each node gives one (batch, channel, position) tensor, which has the node's index. A node reads
/// only earlier ones. Inputs, layers and the nodes that have weights are also numbered among
/// themselves, in the same order.
struct Graph {
  struct Input {
    std::int64_t channels = 0;
  };
  /// Has weights.
  struct Conv {
    Layer layer{};
    int x = 0;
    std::optional<int> residual{};
  };
  /// One of the two has the result's shape. The other may have one channel, one position or both,
  /// which are repeated.
  struct Sum {
    int first = 0;
    int second = 0;
  };
  /// Takes the shapes that a sum takes.
  struct Product {
    int first = 0;
    int second = 0;
  };
  /// Drops positions at the ends.
  struct Crop {
    int x = 0;
    std::int64_t left = 0;
    std::int64_t right = 0;
  };
  /// Keeps some neighbouring channels.
  struct Channels {
    int x = 0;
    std::int64_t first = 0;
    std::int64_t count = 0;
  };
  /// Adds positions at the ends, as PyTorch's `pad` does.
  struct Pad {
    enum class Mode : std::uint8_t { zeros, reflect, replicate, circular };

    int x = 0;
    std::int64_t left = 0;
    std::int64_t right = 0;
    Mode mode = Mode::zeros;
  };
  /// x * factor + offset.
  struct Scale {
    int x = 0;
    float factor = 1;
    float offset = 0;
  };
  /// Has weights if its kind does.
  struct Activate {
    int x = 0;
    Activation activation{};
    bool shares_weights = false;  ///< One value serves all channels.
  };
  /// (x - mean) / sqrt(variance + eps) * gamma + beta, with a gamma and a beta for each channel.
  /// Has weights.
  struct Normalize {
    enum class Statistics : std::uint8_t {
      none,      ///< x * gamma + beta.
      running,   ///< BatchNorm's, from its weights.
      batch,     ///< BatchNorm's in training. Inference takes none.
      group,     ///< GroupNorm's: of each sample's groups of channels.
      position,  ///< LayerNorm's over the channels.
    };

    int x = 0;
    Statistics statistics = Statistics::running;
    std::int64_t groups = 1;
    double eps = 1e-5;
  };
  /// Over the channels.
  struct Softmax {
    int x = 0;
    bool is_log = false;
  };
  using Node = std::variant<Input, Conv, Sum, Crop, Product, Channels, Pad, Scale, Activate,
                            Normalize, Softmax>;

  std::vector<Node> nodes{};
  std::vector<int> outputs{};

  /// Returns the new tensor.
  int add(const Node& node) {
    nodes.push_back(node);
    return static_cast<int>(nodes.size()) - 1;
  }
};

}  // namespace atrous
