// The only unit that includes the JSON library, which is slow to compile.
#include "engine/header.hpp"

#include <nlohmann/json.hpp>

#include <cmath>
#include <limits>
#include <utility>

#include "engine/fields.hpp"
#include "graph/refuse.hpp"

namespace atrous::engine {
namespace {

using graph::refuse;
using nlohmann::json;

constexpr std::string_view version = "1";

/// A file's own words, cut and made printable for a message.
std::string excerpt(std::string_view text) {
  std::string shown(text.substr(0, 40));
  std::ranges::replace_if(shown, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return '"' + shown + '"';
}

json parse(const char* what, std::string_view text) {
  json value = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!value.is_object()) refuse(what, " is no JSON object");
  return value;
}

class Writer {
 public:
  template <class T>
  static json write(T value) {
    if constexpr (std::is_enum_v<T>) {
      return names_of(value).at(static_cast<std::size_t>(value));
    } else if constexpr (std::is_arithmetic_v<T>) {
      if (!std::isfinite(static_cast<double>(value))) refuse("JSON cannot hold ", value);
      return value;
    } else {
      Writer writer;
      list_fields(value, writer);
      return writer.object_;
    }
  }

  template <class T>
  void operator()(const char* name, const T& value) {
    object_[name] = write(value);
  }
  void operator()(const char* name, const std::optional<int>& value) {
    object_[name] = value ? json(*value) : json();
  }

 private:
  json object_;
};

class Reader {
 public:
  explicit Reader(const json& object) : object_(object) {
    if (!object.is_object()) refuse("an object is wanted, not ", object.type_name());
  }

  template <class T>
  static T read(const char* name, const json& value) {
    if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(index_in(names_of(T{}), read<std::string>(name, value)));
    } else if constexpr (std::is_same_v<T, std::string>) {
      if (!value.is_string()) refuse(name, " must be a string");
      return value.get<T>();
    } else if constexpr (std::is_same_v<T, bool>) {
      if (!value.is_boolean()) refuse(name, " must be true or false");
      return value.get<T>();
    } else if constexpr (std::is_integral_v<T>) {
      if (!value.is_number_integer()) refuse(name, " must be a whole number");
      const bool fits = value.is_number_unsigned() ? std::in_range<T>(value.get<std::uint64_t>())
                                                   : std::in_range<T>(value.get<std::int64_t>());
      if (!fits) refuse(name, " is out of range");
      return value.get<T>();
    } else if constexpr (std::is_floating_point_v<T>) {
      if (!value.is_number() || std::abs(value.get<double>()) > std::numeric_limits<T>::max()) {
        refuse(name, " must be a finite number");
      }
      return value.get<T>();
    } else {
      T result;
      Reader reader(value);
      list_fields(result, reader);
      reader.finish();
      return result;
    }
  }

  static std::size_t index_in(std::span<const std::string_view> names, const std::string& name) {
    const auto found = std::ranges::find(names, name);
    if (found == names.end()) refuse(excerpt(name), " is unknown");
    return found - names.begin();
  }

  const json& field(const char* name) {
    const auto found = object_.find(name);
    if (found == object_.end()) refuse(name, " is missing");
    known_.emplace_back(name);
    return *found;
  }
  const json& list(const char* name) {
    const json& value = field(name);
    if (!value.is_array()) refuse(name, " must be a list");
    return value;
  }

  template <class T>
  void operator()(const char* name, T& value) {
    value = read<T>(name, field(name));
  }
  void operator()(const char* name, std::optional<int>& value) {
    if (const json& given = field(name); !given.is_null()) value = read<int>(name, given);
  }

  /// A field that nothing read might change the result.
  void finish() const {
    for (auto item = object_.begin(); item != object_.end(); ++item) index_in(known_, item.key());
  }

 private:
  const json& object_;
  std::vector<std::string_view> known_;
};

template <std::size_t index = 0>
Graph::Node blank_node(std::size_t kind) {
  if constexpr (index + 1 < std::variant_size_v<Graph::Node>) {
    if (kind != index) return blank_node<index + 1>(kind);
  }
  return Graph::Node(std::in_place_index<index>);
}

Graph::Node read_node(const json& value) {
  Reader reader(value);
  std::string kind;
  reader("op", kind);
  Graph::Node node = blank_node(Reader::index_in(node_names, kind));
  std::visit([&](auto& fields) { list_fields(fields, reader); }, node);
  reader.finish();
  return node;
}

Header::Tensor read_tensor(const json& value) {
  Reader reader(value);
  Header::Tensor tensor;
  reader("dtype", tensor.type);
  for (const json& size : reader.list("shape")) {
    tensor.shape.push_back(Reader::read<std::int64_t>("a size", size));
  }
  const json& offsets = reader.list("data_offsets");
  if (offsets.size() != 2) refuse("data_offsets must hold two numbers");
  tensor.begin = Reader::read<std::int64_t>("an offset", offsets.front());
  tensor.end = Reader::read<std::int64_t>("an offset", offsets.back());
  return tensor;
}

void read_metadata(const json& root, Header& header) {
  const auto metadata = root.find("__metadata__");
  if (metadata == root.end() || !metadata->contains("atrous.version")) {
    refuse("it holds no atrous network, though it may hold weights");
  }
  Reader reader(*metadata);
  std::string given;
  reader("atrous.version", given);
  if (given != version) {
    refuse("its format has version ", excerpt(given), ", but this atrous reads version ", version,
           ". A newer atrous may read it");
  }
  reader("atrous.network", header.network);
  if (metadata->contains("atrous.crc32")) reader("atrous.crc32", header.checksum.emplace());
}

}  // namespace

std::string text_of(const Header& header) {
  json root;
  json& metadata = root["__metadata__"];
  metadata["atrous.version"] = version;
  metadata["atrous.network"] = header.network;
  if (header.checksum) metadata["atrous.crc32"] = *header.checksum;
  for (const auto& [name, tensor] : header.tensors) {
    json& entry = root[name];
    entry["dtype"] = Writer::write(tensor.type);
    entry["shape"] = tensor.shape;
    entry["data_offsets"] = std::vector{tensor.begin, tensor.end};
  }
  return root.dump();
}

std::string text_of(const Description& description) {
  json root = Writer::write(description.format);
  root["output"] = description.graph.outputs.front();
  for (const Graph::Node& node : description.graph.nodes) {
    json fields = std::visit([](const auto& value) { return Writer::write(value); }, node);
    fields["op"] = node_names.at(node.index());
    root["nodes"].push_back(std::move(fields));
  }
  return root.dump();
}

Header parse_header(std::string_view text) {
  const json root = parse("its header", text);
  Header header;
  read_metadata(root, header);
  for (auto item = root.begin(); item != root.end(); ++item) {
    if (item.key() == "__metadata__") continue;
    try {
      header.tensors[item.key()] = read_tensor(item.value());
    } catch (const Error& error) {
      refuse("tensor ", excerpt(item.key()), ": ", error.what());
    }
  }
  return header;
}

Description parse_description(std::string_view text) {
  const json root = parse("its network", text);
  Reader reader(root);
  Description description;
  list_fields(description.format, reader);
  reader("output", description.graph.outputs.emplace_back());
  for (const json& node : reader.list("nodes")) {
    graph::check_part("node", description.graph.nodes.size(),
                      [&] { description.graph.add(read_node(node)); });
  }
  reader.finish();
  return description;
}

}  // namespace atrous::engine
