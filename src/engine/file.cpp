// A model as a safetensors file: the header's size, the header, and the tensors with no gaps.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <utility>

#include "engine/crc32.hpp"
#include "engine/disk.hpp"
#include "engine/model.hpp"
#include "graph/refuse.hpp"
#include "plan/arithmetic.hpp"

namespace atrous::engine {
namespace {

using graph::refuse;

static_assert(std::endian::native == std::endian::little, "as the format is");

/// Enough for some 20,000 layers, and quick to parse.
constexpr std::uint64_t max_header_bytes = 16 << 20;
constexpr int64_t size_bytes = sizeof(std::uint64_t);

std::string text_of(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t size : shape.first(std::min<std::size_t>(shape.size(), 4))) {
    text += (text.empty() ? "" : ", ") + std::to_string(size);
  }
  return "(" + text + (shape.size() > 4 ? ", ...)" : ")");
}

std::string read_header(const InputFile& file) {
  if (file.size() == 0) refuse("it is empty");
  std::uint64_t size = 0;
  char opening = 0;
  file.read(0, std::as_writable_bytes(std::span(&size, 1)));
  file.read(size_bytes, std::as_writable_bytes(std::span(&opening, 1)));
  if (opening != '{') refuse("it is no safetensors file");
  if (size > max_header_bytes) {
    refuse("its header claims ", size, " bytes, but the limit is ", max_header_bytes);
  }
  std::string text(size, ' ');
  file.read(size_bytes, std::as_writable_bytes(std::span(text)));
  return text;
}

/// After this, no tensor can claim more memory than the file's size.
void check_offsets(const Header& header, int64_t data_bytes) {
  std::vector<std::pair<int64_t, int64_t>> spans;
  spans.reserve(header.tensors.size());
  for (const auto& [name, tensor] : header.tensors) spans.emplace_back(tensor.begin, tensor.end);
  std::ranges::sort(spans);
  int64_t covered = 0;
  for (const auto& [begin, end] : spans) {
    if (begin != covered || end < begin) refuse("its tensors overlap or leave gaps");
    covered = end;
  }
  if (covered > data_bytes) refuse("it is cut short by ", covered - data_bytes, " bytes");
  if (covered < data_bytes) refuse("it has ", data_bytes - covered, " bytes after its tensors");
}

/// Those of the network's weights that the file holds, with their types.
std::vector<Weight> find_weights(const Header& header, const Description& description) {
  std::vector<Weight> found;
  for (Weight& weight : list_weights(description)) {
    const auto entry = header.tensors.find(weight.name());
    if (entry == header.tensors.end()) {
      if (weight.parameter.is_optional) continue;
      refuse("tensor ", weight.name(), " is missing");
    }
    const Header::Tensor& tensor = entry->second;
    if (tensor.shape != weight.parameter.shape) {
      refuse("tensor ", weight.name(), " has shape ", text_of(tensor.shape),
             ", but must have shape ", text_of(weight.parameter.shape));
    }
    weight.type = tensor.type;
    if (std::cmp_not_equal(tensor.end - tensor.begin, weight.bytes())) {
      refuse("tensor ", weight.name(), " has ", tensor.end - tensor.begin, " bytes, but must have ",
             weight.bytes());
    }
    found.push_back(std::move(weight));
  }
  if (found.size() != header.tensors.size()) refuse("it holds tensors that no node takes");
  return found;
}

}  // namespace

std::string Model::checksum(std::string_view network) const {
  std::uint32_t crc = crc32(std::as_bytes(std::span(network)));
  for (const Weight& weight : weights_) crc = crc32(bytes_of(weight), crc);
  std::array<char, 9> digits{};
  std::snprintf(digits.data(), digits.size(), "%08x", crc);
  return digits.data();
}

Model Model::load(const std::filesystem::path& path) {
  const InputFile file(path);
  const std::string text = read_header(file);
  const Header header = parse_header(text);
  const int64_t start = size_bytes + std::ssize(text);
  check_offsets(header, file.size() - start);
  Description description = parse_description(header.network);
  std::vector<Weight> weights = find_weights(header, description);

  Model model(std::move(description), std::move(weights));
  for (const Weight& weight : model.weights_) {
    file.read(start + header.tensors.at(weight.name()).begin, model.bytes_of(weight));
  }
  if (header.checksum && header.checksum != model.checksum(header.network)) {
    refuse("it is corrupt: its checksum does not match");
  }
  return model;
}

void Model::save(const std::filesystem::path& path) const {
  Header header{.network = engine::text_of(description_)};
  header.checksum = checksum(header.network);
  std::vector<std::span<const std::byte>> parts(2);
  int64_t offset = 0;
  // The wider type goes first, so that a reader can map every tensor in place.
  for (const int element_bytes : {4, 2}) {
    for (const Weight& weight : weights_) {
      if (size_of(weight.type) != element_bytes) continue;
      const int64_t begin = std::exchange(offset, offset + std::ssize(bytes_of(weight)));
      header.tensors[weight.name()] = {weight.type, weight.parameter.shape, begin, offset};
      parts.emplace_back(bytes_of(weight));
    }
  }
  std::string text = engine::text_of(header);
  text.resize(round_up(text.size(), size_bytes), ' ');
  const std::uint64_t size = text.size();
  if (size > max_header_bytes) refuse("the graph has too many nodes");
  parts[0] = std::as_bytes(std::span(&size, 1));
  parts[1] = std::as_bytes(std::span(text));
  replace_file(path, parts);
}

}  // namespace atrous::engine
