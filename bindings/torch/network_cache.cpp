#include "network_cache.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <list>

namespace atrous::binding {
namespace {

constexpr std::size_t remembered_networks = 64;

// python/atrous/_network.py writes the version, and then each entry's kind and fields.
constexpr int table_version = 1;
enum class Entry : std::uint8_t { input, layer, sum, crop, output };

class TableReader {
 public:
  explicit TableReader(std::span<const double> table) : rest_(table) {}

  [[nodiscard]] bool is_done() const { return rest_.empty(); }

  double number() {
    if (is_done()) refuse("the graph's table is cut short");
    const double value = rest_.front();
    rest_ = rest_.subspan(1);
    return value;
  }

  template <class Integer = std::int64_t>
  Integer integer() {
    const double value = number();
    const double least =
        std::max(-0x1p53, static_cast<double>(std::numeric_limits<Integer>::min()));
    const double most = std::min(0x1p53, static_cast<double>(std::numeric_limits<Integer>::max()));
    const bool is_whole = value >= least && value <= most && value == std::trunc(value);
    if (!is_whole) refuse("the graph holds ", value, ", which is too large or not whole");
    return static_cast<Integer>(value);
  }

  template <class Enum>
  Enum choice() {
    return static_cast<Enum>(integer<std::uint8_t>());
  }

  // A braced list is evaluated in order.
  Activation activation() { return {choice<Activation::Kind>(), static_cast<float>(number())}; }

  KnownNetwork::Signature signature() {
    return {.layer = {.in_channels = integer(),
                      .out_channels = integer(),
                      .kernel_size = integer(),
                      .dilation = integer(),
                      .pad_left = integer(),
                      .pad_right = integer(),
                      .norm = choice<Norm>(),
                      .eps = number(),
                      .pre = activation(),
                      .mid = activation(),
                      .post = activation()},
            .has_bias = integer<bool>(),
            .has_gamma = integer<bool>(),
            .has_beta = integer<bool>()};
  }

 private:
  std::span<const double> rest_;
};

}  // namespace

KnownNetwork& KnownNetwork::find(const Tensor& table) {
  Views views({.type = aoti_torch_device_type_cpu()});
  const std::int64_t size = table.numel();
  const std::span values(
      static_cast<const double*>(views.table("graph", table, {size}, aoti_torch_dtype_float64())),
      size);

  thread_local std::list<KnownNetwork> newest_first;
  const auto known = std::ranges::find_if(newest_first, [&](const KnownNetwork& network) {
    return network.table_.size() == values.size() &&
           std::memcmp(network.table_.data(), values.data(), values.size_bytes()) == 0;
  });
  if (known != newest_first.end()) {
    newest_first.splice(newest_first.begin(), newest_first, known);
  } else {
    newest_first.emplace_front(values);
    if (newest_first.size() > remembered_networks) newest_first.pop_back();
  }
  return newest_first.front();
}

KnownNetwork::KnownNetwork(std::span<const double> table)
    : table_(table.begin(), table.end()), network_(read_table()) {}

Graph KnownNetwork::read_table() {
  TableReader reader(table_);
  if (const auto version = reader.integer(); version != table_version) {
    refuse("the graph's table has version ", version, ", but this atrous reads ", table_version);
  }
  Graph graph;
  while (!reader.is_done()) {
    switch (reader.choice<Entry>()) {
      case Entry::input:
        graph.add(Graph::Input{input_channels_.emplace_back(reader.integer())});
        break;
      case Entry::layer: {
        const auto& [layer, bias, gamma, beta] = signatures_.emplace_back(reader.signature());
        parameter_count_ += 1 + bias + gamma + beta + (layer.norm == Norm::none ? 0 : 2);
        Graph::Conv conv{.layer = layer, .x = reader.integer<int>()};
        if (reader.integer<bool>()) conv.residual = reader.integer<int>();
        graph.add(conv);
        break;
      }
      case Entry::sum:
        graph.add(Graph::Sum{reader.integer<int>(), reader.integer<int>()});
        break;
      case Entry::crop:
        graph.add(Graph::Crop{reader.integer<int>(), reader.integer(), reader.integer()});
        break;
      case Entry::output:
        graph.outputs.push_back(reader.integer<int>());
        break;
      default:
        refuse("the graph's table holds an unknown kind of entry");
    }
  }
  return graph;
}

const std::optional<Schedule>& KnownNetwork::schedule(const NetworkShape& shape, Place place,
                                                      const Context& context) {
  Request request{shape, place, selected_backend(context), context.shared_memory_limit};
  if (request == last_request_) return last_schedule_;
  try {
    last_schedule_ = network_.schedule(shape, context);
  } catch (const Error&) {
    last_schedule_.reset();
  }
  last_request_ = std::move(request);
  return last_schedule_;
}

}  // namespace atrous::binding
