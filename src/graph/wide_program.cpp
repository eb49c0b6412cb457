#include "graph/wide_program.hpp"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "graph/lowering.hpp"
#include "graph/rewrites.hpp"
#include "plan/chain_job.hpp"
#include "plan/wide_job.hpp"

namespace atrous::graph {
namespace {

using Group = std::vector<Operation>;  // Of one launch.
constexpr int nothing = -1;
constexpr int64_t most_memory_bound_depth = 768;  // The products in a layer's sum.

bool is_leaky(Activation activation) { return activation.kind == Activation::Kind::leaky_relu; }
bool is_narrow(const Layer& layer) {
  return std::max(layer.in_channels, layer.out_channels) <= chain::rows;
}

/// The layer kernel takes only leaky ReLUs, and would need a pass for each other activation.
bool is_mostly_leaky(const Graph& graph, std::span<const int64_t> channels) {
  int layers = 0;
  int obstacles = 0;
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    if (const auto* const conv = std::get_if<Graph::Conv>(&graph.nodes[i])) {
      layers += is_narrow(conv->layer);
      obstacles += is_narrow(conv->layer) && !fits_layer_kernel(conv->layer);
    } else if (const auto* const node = std::get_if<Graph::Activate>(&graph.nodes[i])) {
      obstacles += channels[i] <= chain::rows && !is_leaky(node->activation);
    }
  }
  return 2 * obstacles < layers;
}

/// Whether a layer's result is added to its own x.
bool is_residual_block(const Graph& graph, int index) {
  const auto& conv = std::get<Graph::Conv>(graph.nodes[index]);
  return conv.residual == conv.x || std::ranges::any_of(graph.nodes, [&](const Graph::Node& node) {
           const auto* const sum = std::get_if<Graph::Sum>(&node);
           return sum != nullptr &&
                  std::minmax(sum->first, sum->second) == std::minmax(conv.x, index);
         });
}

/// The layer kernel activates x as it reads. So it multiplies normalised floats at twice the rate,
/// and stores one tensor for a residual block where the wide kernel stores two.
bool mostly_suit_layer_kernel(const Graph& graph) {
  int layers = 0;
  int suited = 0;
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    const auto* const conv = std::get_if<Graph::Conv>(&graph.nodes[i]);
    if (conv == nullptr) continue;
    const Layer& layer = conv->layer;
    const bool saves_traffic = !layer.pre.is_identity() && is_residual_block(graph, i) &&
                               layer.in_channels * layer.kernel_size <= most_memory_bound_depth;
    ++layers;
    suited += fits_layer_kernel(layer) && (layer.norm != Norm::none || saves_traffic);
  }
  return 3 * suited >= 2 * layers;
}

/// For each of the graph's layers.
std::vector<bool> choose_wide_layers(const Graph& graph) {
  const bool leaves_narrow = is_mostly_leaky(graph, check_nodes(graph));
  const bool leaves_all = mostly_suit_layer_kernel(graph);
  std::vector<bool> is_wide;
  for (const Graph::Node& node : graph.nodes) {
    const auto* const conv = std::get_if<Graph::Conv>(&node);
    if (conv == nullptr) continue;
    const Layer& layer = conv->layer;
    const bool is_head = layer.kernel_size == 1 && layer.out_channels <= chain::head_channels;
    const bool stays =
        fits_layer_kernel(layer) && (leaves_all || is_head || (leaves_narrow && is_narrow(layer)));
    is_wide.push_back(!stays && layer.form != Layer::Form::depthwise);
  }
  return is_wide;
}

/// The kernel pads in any mode as it reads.
void take_pads(Program& program) {
  std::vector<const Operation*> makers(program.channels.size());
  for (Operation& operation : program.operations) {
    makers[operation.result] = &operation;
    auto* const wide = operation.layer ? nullptr : std::get_if<Pass::Wide>(&operation.pass.end);
    const Operation* const maker = makers[operation.x.tensor];
    if (wide == nullptr || maker == nullptr || wide->layer.form != Layer::Form::dense) continue;
    const auto* const pad = maker->ending<Pass::Map>();
    if (pad == nullptr || !pad->pads || !program.is_whole(operation.x)) continue;
    Layer& layer = wide->layer;
    if (pad->spread.padding != pass::Padding::zeros && layer.pad_left + layer.pad_right > 0)
      continue;
    layer.pad_left -= pad->spread.first;
    layer.pad_right += pad->pad_right;
    wide->padding = pad->spread.padding;
    operation.x = maker->x;
  }
}

/// Operations in the order of their launches.
class Groups {
 public:
  explicit Groups(Program& program) : program_(program) {}

  [[nodiscard]] int maker_of(View view) const {
    const auto found = makers_.find(view.tensor);
    return found == makers_.end() ? nothing : found->second;
  }
  [[nodiscard]] const Operation& head(int group) const { return groups_[group].front(); }
  [[nodiscard]] int last() const { return static_cast<int>(groups_.size()) - 1; }

  void start(Operation operation) {
    groups_.emplace_back();
    append(last(), std::move(operation));
  }
  void append(int group, Operation operation) {
    makers_[operation.result] = group;
    operation.joins_previous = !groups_[group].empty();
    groups_[group].push_back(std::move(operation));
  }

  /// Adds a map to the launch that makes its x, if that has room for it and `spare` more.
  bool join(const Operation& map, int spare) {
    const int group = maker_of(map.x);
    Group trial = groups_[group];
    trial.push_back(map);
    const auto terms = std::ranges::count_if(trial, [](const Operation& operation) {
      if (operation.pass.steps.empty()) return operation.ending<Pass::Wide>() != nullptr;
      const Step& step = operation.pass.steps.front();
      return step.weights || step.settings.kind == pass::Step::Kind::scale;
    });
    const bool fits = program_.has_all_channels(map.x) &&
                      std::ssize(trial) + spare <= wide::max_operations &&
                      terms <= wide::max_layer_terms && !find_recalls(trial).empty();
    if (fits) append(group, map);
    return fits;
  }

  void write_back() {
    program_.operations.clear();
    for (Group& group : groups_) std::ranges::move(group, std::back_inserter(program_.operations));
  }

 private:
  Program& program_;
  std::vector<Group> groups_;
  std::map<int, int> makers_;
};

/// Each step that can runs in the launch of the wide layer that gives its values.
void join_steps(Program& program) {
  Groups groups(program);
  const auto joins = [&](Operation map) {
    if (!map.is_pointwise() || map.pass.steps.front().moments) return false;
    Step& step = map.pass.steps.front();
    if (step.operand && !step.settings.is_stretched && step.operand->channels == map.x.channels &&
        groups.maker_of(*step.operand) > groups.maker_of(map.x)) {
      std::swap(map.x, *step.operand);
    }
    const int group = groups.maker_of(map.x);
    return group != nothing && groups.head(group).ending<Pass::Wide>() != nullptr &&
           (!step.operand || groups.maker_of(*step.operand) < group) && groups.join(map, 1);
  };
  for (const Operation& operation : program.operations) {
    if (!joins(operation)) groups.start(operation);
  }
  groups.write_back();
}

/// Whether only the wide kernel's launches need to touch each tensor, and all of its channels.
std::vector<bool> find_blockable(const Program& program) {
  std::vector<bool> is_blockable(program.channels.size());
  for (const Operation& operation : program.operations) {
    const bool is_wide = operation.ending<Pass::Wide>() != nullptr;
    const bool suits = is_wide || operation.is_pointwise();
    is_blockable[operation.result] = suits;
    operation.for_each_operand([&](View view) {
      const bool is_whole = program.has_all_channels(view) && view.channels == operation.x.channels;
      if (!suits || !is_whole) is_blockable[view.tensor] = false;
    });
    operation.pass.for_each_step([&](const Step& step) {
      if (step.operand && step.settings.is_stretched) is_blockable[step.operand->tensor] = false;
    });
  }
  for (const View& output : program.outputs) is_blockable[output.tensor] = false;
  return is_blockable;
}

/// Gives each wide layer a blocked x: the tensor itself, or a copy.
void block_operands(Program& program) {
  const std::vector<bool> is_blockable = find_blockable(program);
  std::map<std::tuple<int, int64_t, int64_t, int64_t>, int> copies;
  Groups groups(program);
  const auto copy_of = [&](View x, int64_t phases) {
    const int tensor = static_cast<int>(program.channels.size());
    const auto [known, is_new] =
        copies.try_emplace({x.tensor, x.first_channel, x.channels, phases}, tensor);
    if (!is_new) return known->second;
    program.channels.push_back(x.channels);
    program.lengths.push_back(program.lengths[x.tensor]);
    program.blocked_phases.push_back(phases);
    const Operation copy{.x = {x.tensor, 0, 0, x.first_channel, x.channels}, .result = tensor};
    const int group = groups.maker_of(x);
    const bool is_near = group != nothing && (groups.head(group).is_pointwise() ||
                                              groups.head(group).ending<Pass::Wide>() != nullptr);
    if (!is_near || !groups.join(copy, 0)) groups.start(copy);
    return tensor;
  };

  program.blocked_phases.resize(program.channels.size());
  for (Operation operation : program.operations) {
    if (const auto* const wide = operation.ending<Pass::Wide>()) {
      View& x = operation.x;
      const int64_t phases = wide->layer.form == Layer::Form::dense ? wide->layer.stride : 1;
      if (phases == 1 && is_blockable[x.tensor]) {
        program.blocked_phases[x.tensor] = 1;
      } else {
        x = {copy_of(x, phases), x.left, x.right, 0, x.channels};
      }
    }
    if (operation.joins_previous) {
      groups.append(groups.last(), operation);
    } else {
      groups.start(operation);
    }
  }
  groups.write_back();
}

/// What only wide layers' launches touch, such as a residual, is quickest in blocks too.
void block_residuals(Program& program) {
  std::vector<bool> is_blockable = find_blockable(program);
  bool is_in_layer = false;
  for (const Operation& operation : program.operations) {
    if (!operation.joins_previous) is_in_layer = operation.ending<Pass::Wide>() != nullptr;
    if (is_in_layer) continue;
    is_blockable[operation.result] = false;
    operation.for_each_operand([&](View view) { is_blockable[view.tensor] = false; });
  }
  for (std::size_t i = 0; i < is_blockable.size(); ++i) {
    if (is_blockable[i] && program.blocked_phases[i] == 0) program.blocked_phases[i] = 1;
  }
}

/// `is_chained` overrules `is_wide`.
Program build(const Graph& graph, std::span<const int64_t> node_lengths, std::vector<bool> is_wide,
              const std::vector<bool>& is_chained) {
  for (std::size_t i = 0; i < is_chained.size(); ++i) is_wide[i] = is_wide[i] && !is_chained[i];
  Program program = lower(graph, node_lengths, is_wide);
  take_pads(program);
  fold_into_layers(program, NormFolding::on, is_chained);
  join_steps(program);
  fuse_passes(program);
  block_operands(program);
  block_residuals(program);
  program.last_readers = find_last_readers(program);
  program.chain_options = list_chain_options(program);
  return program;
}

/// For each of the graph's layers, whether it can be in a chain with others, and in one alone.
std::vector<bool> find_chained(const Program& program, std::size_t layers) {
  std::vector<bool> has_company(layers);
  std::vector<bool> is_chained(layers);
  const auto conv_of = [&](int operation) {
    return program.sources[program.operations[operation].layer.value_or(0)].conv;
  };
  for (const ChainOption& option : program.chain_options) {
    for (int i = 0; option.count > 1 && i < option.count; ++i) {
      has_company[conv_of(option.first + i)] = true;
    }
  }
  for (const ChainOption& option : program.chain_options) {
    if (option.count == 1) is_chained[conv_of(option.first)] = has_company[conv_of(option.first)];
  }
  return is_chained;
}

}  // namespace

std::vector<int> find_recalls(std::span<const Operation> launch) {
  std::vector<int> recalls(launch.size(), nothing);
  int values = 0;
  int kept = nothing;
  int last_recall = 0;
  for (int i = 1; i < std::ssize(launch); ++i) {
    const auto maker = static_cast<int>(
        std::ranges::find(launch, launch[i].x.tensor, &Operation::result) - launch.begin());
    if (maker != values) {
      if (maker != kept && maker < last_recall) return {};
      recalls[i] = kept = maker;
      last_recall = i;
    }
    values = launch[i].pass.steps.empty() ? maker : i;
  }
  return recalls;
}

std::shared_ptr<const Program> make_wide_program(const Graph& graph,
                                                 std::span<const int64_t> node_lengths) {
  const std::vector<bool> is_wide = choose_wide_layers(graph);
  if (std::ranges::count(is_wide, true) == 0) return nullptr;
  return std::make_shared<Program>(build(graph, node_lengths, is_wide, {}));
}

/// Starts with all narrow layers, and leaves out ever more, until the rest can be chained.
std::shared_ptr<const Program> make_chained_program(const Graph& graph,
                                                    std::span<const int64_t> node_lengths) {
  const std::vector<bool> is_wide = choose_wide_layers(graph);
  std::vector<bool> is_chained;
  for (const Graph::Node& node : graph.nodes) {
    if (const auto* const conv = std::get_if<Graph::Conv>(&node)) {
      const Layer& layer = conv->layer;
      is_chained.push_back(is_narrow(layer) && layer.form == Layer::Form::dense &&
                           layer.stride == 1);
    }
  }
  const auto has_steps = [](const Operation& operation) { return operation.chained.count() > 0; };
  while (std::ranges::count(is_chained, true) > 1) {
    Program program = build(graph, node_lengths, is_wide, is_chained);
    if (std::ranges::none_of(program.operations, has_steps)) break;
    std::vector<bool> rest = find_chained(program, is_chained.size());
    for (std::size_t i = 0; i < rest.size(); ++i) rest[i] = rest[i] && is_chained[i];
    if (rest == is_chained) return std::make_shared<Program>(std::move(program));
    is_chained = std::move(rest);
  }
  return nullptr;
}

bool fits_wide_kernel(const Program& program, const NetworkShape& shape) {
  constexpr double most_rows = 0x1p29;
  constexpr double most_elements = 0x1p33;
  const std::vector<int64_t> lengths =
      measure_lengths(program.graph.nodes, program.node_channels, shape.lengths);
  // Beyond a tensor's own rows, tiles count padding, and blocked tensors round each phase up.
  int64_t margin = 0;
  int64_t stride = 1;
  for (const Graph::Node& node : program.graph.nodes) {
    const auto* const conv = std::get_if<Graph::Conv>(&node);
    if (conv == nullptr) continue;
    const Layer& layer = conv->layer;
    stride = std::max(stride, layer.stride);
    margin = std::max(margin, span_of(layer) + layer.pad_left + layer.pad_right);
  }
  margin += wide::max_window_rows * stride;
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    const double rows = static_cast<double>(lengths[i] + margin) * static_cast<double>(shape.batch);
    const auto channels = static_cast<double>(program.node_channels[i] + wide::unit);
    if (rows > most_rows || rows * channels > most_elements) return false;
  }
  return true;
}

}  // namespace atrous::graph
