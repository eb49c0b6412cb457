#include "network_cache.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <list>

#include "plan/steering.hpp"

namespace atrous::binding {
namespace {

constexpr std::size_t remembered_networks = 64;

// python/atrous/_network.py writes the version, and then each entry's kind and fields.
constexpr int table_version = 2;
enum class Entry : std::uint8_t {
  input,
  layer,
  sum,
  crop,
  output,
  product,
  channels,
  pad,
  scale,
  activate,
  normalize,
  softmax
};

/// Which of its optional parameters a node has.
struct Options {
  bool has_bias = true;
  bool has_gamma = true;
  bool has_beta = true;

  [[nodiscard]] bool leaves_out(const graph::Parameter& parameter) const {
    return (parameter.member == &LayerWeights::bias && !has_bias) ||
           (parameter.member == &LayerWeights::gamma && !has_gamma) ||
           (parameter.member == &LayerWeights::beta && !has_beta);
  }
};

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
  Graph::Node node(Entry entry, Options& options) {
    switch (entry) {
      case Entry::input:
        return Graph::Input{integer()};
      case Entry::layer:
        return conv(options);
      case Entry::sum:
        return Graph::Sum{tensor(), tensor()};
      case Entry::crop:
        return Graph::Crop{tensor(), integer(), integer()};
      case Entry::product:
        return Graph::Product{tensor(), tensor()};
      case Entry::channels:
        return Graph::Channels{tensor(), integer(), integer()};
      case Entry::pad:
        return Graph::Pad{tensor(), integer(), integer(), choice<Graph::Pad::Mode>()};
      case Entry::scale:
        return Graph::Scale{tensor(), real(), real()};
      case Entry::activate:
        return Graph::Activate{tensor(), activation(), flag()};
      case Entry::normalize: {
        const Graph::Normalize norm{tensor(), choice<graph::Statistics>(), integer(), number()};
        options = {.has_gamma = flag(), .has_beta = flag()};
        return norm;
      }
      case Entry::softmax:
        return Graph::Softmax{tensor(), flag()};
      default:
        refuse("the graph's table holds an unknown kind of entry");
    }
  }

  int tensor() { return integer<int>(); }

 private:
  bool flag() { return integer<bool>(); }
  float real() { return static_cast<float>(number()); }
  Activation activation() { return {choice<Activation::Kind>(), real()}; }

  Graph::Conv conv(Options& options) {
    const Layer layer{.in_channels = integer(),
                      .out_channels = integer(),
                      .kernel_size = integer(),
                      .dilation = integer(),
                      .pad_left = integer(),
                      .pad_right = integer(),
                      .norm = choice<Norm>(),
                      .eps = number(),
                      .pre = activation(),
                      .mid = activation(),
                      .post = activation(),
                      .stride = integer(),
                      .form = choice<Layer::Form>()};
    options = {flag(), flag(), flag()};
    return {layer, tensor(), flag() ? std::optional(tensor()) : std::nullopt};
  }

  std::span<const double> rest_;
};

template <class AnyNetwork, class... Args>
auto schedule_if_fitting(const AnyNetwork& network, const Args&... args)
    -> std::optional<Scheduled<decltype(network.schedule(args...))>> {
  try {
    return {{network.schedule(args...), std::make_shared<Replays>()}};
  } catch (const Error&) {
    return std::nullopt;
  }
}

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

KnownNetwork::KnownNetwork(std::span<const double> table) : table_(table.begin(), table.end()) {
  TableReader reader(table_);
  if (const auto version = reader.integer(); version != table_version) {
    refuse("the graph's table has version ", version, ", but this atrous reads ", table_version);
  }
  std::vector<Options> options;
  while (!reader.is_done()) {
    if (const auto entry = reader.choice<Entry>(); entry == Entry::output) {
      graph_.outputs.push_back(reader.tensor());
    } else {
      graph_.add(reader.node(entry, options.emplace_back()));
    }
  }
  const std::vector<std::int64_t> channels = graph::check_nodes(graph_);
  for (std::size_t i = 0; i < channels.size(); ++i) {
    const Graph::Node& node = graph_.nodes[i];
    if (std::holds_alternative<Graph::Input>(node)) input_channels_.push_back(channels[i]);
    std::vector<graph::Parameter> parameters = graph::parameters_of(node, channels[i]);
    if (parameters.empty()) continue;
    const bool has_batch_norm = parameters.back().member == &LayerWeights::running_var;
    // The buffers of a norm with batch statistics, and only those, are optional and passed apart.
    const bool is_batch = has_batch_norm && parameters.back().is_optional;
    const std::int64_t batch_channels = is_batch ? parameters.back().shape.front() : 0;
    if (is_batch) parameters.resize(parameters.size() - 2);
    std::erase_if(parameters,
                  [&](const auto& parameter) { return options[i].leaves_out(parameter); });
    parameter_count_ += parameters.size();
    signatures_.push_back({std::move(parameters), std::holds_alternative<Graph::Conv>(node),
                           has_batch_norm, batch_channels});
  }
}

Request Request::of(const NetworkShape& shape, Place place, const Context& context) {
  return {shape, place, selected_backend(context), context.shared_memory_limit,
          plan::steered({}).multiprocessors};
}

std::optional<Scheduled<Schedule>> KnownNetwork::schedule(const NetworkShape& shape, Place place,
                                                          const Context& context) {
  const Network& network = network_ ? *network_ : network_.emplace(graph_);
  return schedules_.answer(Request::of(shape, place, context),
                           [&] { return schedule_if_fitting(network, shape, context); });
}

std::optional<Scheduled<TrainingSchedule>> KnownNetwork::schedule(const NetworkShape& shape,
                                                                  const TrainingGoals& goals,
                                                                  Place place,
                                                                  const Context& context) {
  const TrainingNetwork& network = training_ ? *training_ : training_.emplace(graph_);
  return training_schedules_.answer({Request::of(shape, place, context), goals}, [&] {
    return schedule_if_fitting(network, shape, goals, context);
  });
}

}  // namespace atrous::binding
