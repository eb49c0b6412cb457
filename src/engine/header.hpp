// The JSON header of a saved network. docs/engine.md describes the format.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "atrous/engine.hpp"

namespace atrous::engine {

struct Header {
  struct Tensor {
    DataType type = DataType::f32;
    std::vector<std::int64_t> shape{};
    std::int64_t begin = 0;  ///< In bytes, from the header's end.
    std::int64_t end = 0;
  };

  std::string network{};  ///< The text of a Description.
  std::optional<std::string> checksum{};
  std::map<std::string, Tensor> tensors{};
};

/// A network, less its weights.
struct Description {
  Graph graph{};
  Engine::Format format{};
};

std::string text_of(const Header& header);
std::string text_of(const Description& description);

/// These two check the JSON's form and the version, and not what the values mean.
Header parse_header(std::string_view text);
Description parse_description(std::string_view text);

}  // namespace atrous::engine
