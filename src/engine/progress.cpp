#include "engine/progress.hpp"

#include <string>

#include "graph/refuse.hpp"

namespace atrous::engine {
namespace {

using graph::divide_down;
using graph::divide_up;
using graph::max_length;
using graph::refuse;
using pass::Padding;

constexpr int64_t never = -max_length;

/// A node's length, as if no length were too short for it. It rises with the input's.
struct Measurer {
  const Lengths& of;
  int64_t input;

  int64_t operator()(const Graph::Input& /*input*/) const { return input; }
  int64_t operator()(const Graph::Conv& conv) const {
    const Layer& layer = conv.layer;
    const int64_t growth = layer.pad_left + layer.pad_right - graph::span_of(layer) - 1;
    return layer.form == Layer::Form::transposed
               ? (of[conv.x] - 1) * layer.stride - growth
               : divide_down(of[conv.x] + growth, layer.stride) + 1;
  }
  int64_t operator()(const Graph::Sum& sum) const {
    return std::max(of[sum.first], of[sum.second]);
  }
  int64_t operator()(const Graph::Product& node) const {
    return std::max(of[node.first], of[node.second]);
  }
  int64_t operator()(const Graph::Crop& crop) const { return of[crop.x] - crop.left - crop.right; }
  int64_t operator()(const Graph::Pad& pad) const { return of[pad.x] + pad.left + pad.right; }
  int64_t operator()(const auto& pointwise) const { return of[pointwise.x]; }
};

void refuse_whole_rows(const Geometry& geometry) {
  for (const std::vector<Access>& accesses : geometry.accesses) {
    for (const Access& access : accesses) {
      if (access.is_whole) refuse("a group norm needs the whole input, so it cannot stream");
      if (access.padding == Padding::circular) {
        refuse("a circular pad needs the whole input, so it cannot stream");
      }
    }
  }
}

/// Empty if one of a period's lengths fits the graph.
std::string why_no_length_fits(const Geometry& geometry, int64_t first) {
  std::string reason = "its branches' strides differ, or are too large";
  for (int64_t length = first; length < first + geometry.period; ++length) {
    try {
      static_cast<void>(geometry.lengths_for(length));
      return {};
    } catch (const Error& error) {
      reason = error.what();
    }
  }
  return reason;
}

}  // namespace

Progress::Progress(const Geometry& geometry)
    : geometry_(&geometry),
      node_lengths_(geometry.program->graph.nodes.size()),
      lengths_(geometry.rates.size()),
      ready_(lengths_.size()),
      starts_(lengths_.size(), max_length) {
  refuse_whole_rows(geometry);
  for (int i = 0; i < geometry.operations(); ++i) operations_.push_back(start_of(i));
  find_far();
  if (const std::string reason = why_no_length_fits(geometry, far_); !reason.empty()) {
    refuse("the network fits no long input, so it cannot stream: ", reason);
  }
  find_starts();
  find_warm_up();
  find_delay();
}

Progress::Start Progress::start_of(int operation) const {
  Start start;
  for (const Access& access : geometry_->accesses[operation]) {
    const bool reflects = access.padding == Padding::reflect;
    const int64_t wanted = reflects ? 1 - access.first : 1;
    // Most windows make a result wait for that much anyway.
    start.operands.push_back(access.first_to_reach(wanted - 1) > 0 ? wanted : never);
    start.rewind =
        std::max(start.rewind, reflects ? 2 * access.pad_right : access.pad_right - access.span);
  }
  const Access& main = geometry_->accesses[operation].front();
  const bool is_layer = geometry_->program->operations[operation].layer.has_value();
  start.results = is_layer && main.first_to_reach(0) > 0 ? main.first_to_reach(0) + 1 : never;
  return start;
}

void Progress::reach(int64_t inputs) {
  const graph::Program& program = *geometry_->program;
  for (std::size_t i = 0; i < node_lengths_.size(); ++i) {
    const int64_t length = std::visit(Measurer{node_lengths_, inputs}, program.graph.nodes[i]);
    node_lengths_[i] = std::clamp(length, never, max_length);
  }
  for (std::size_t i = 0; i < lengths_.size(); ++i) {
    lengths_[i] = node_lengths_[program.lengths[i].node] + program.lengths[i].extra;
  }
  ready_[geometry_->input()] = inputs;
  is_warm_ = true;
  for (int i = 0; i < geometry_->operations(); ++i) {
    const Start& start = operations_[i];
    int64_t ready = lengths_[geometry_->result_of(i)];
    bool waits = false;
    for (std::size_t j = 0; j < start.operands.size(); ++j) {
      const Access& access = geometry_->accesses[i][j];
      const int64_t final = std::max(final_in(access.view), never);
      ready = std::min(ready, access.first_to_reach(final));
      waits |= final < start.operands[j];
    }
    ready = std::max(ready, never);
    waits |= ready < start.results;
    ready_[geometry_->result_of(i)] = waits ? std::min<int64_t>(ready, 0) : ready;
    is_warm_ &= !waits;
  }
}

void Progress::find_far() {
  const int64_t period = geometry_->period;
  for (int64_t most = max_length / 4; period > 0 && most >= period; most /= 2) {
    far_ = most / period * period;
    reach(far_);
    if (std::ranges::max(node_lengths_) < max_length / 2) return;
  }
}

void Progress::find_starts() {
  starts_[geometry_->output().tensor] = geometry_->output().left;
  for (int i = geometry_->operations() - 1; i >= 0; --i) {
    int64_t& start = starts_[geometry_->result_of(i)];
    start = std::max<int64_t>(start - operations_[i].rewind, 0);
    for (const Access& access : geometry_->accesses[i]) {
      const int64_t first = std::max<int64_t>(access.window({start, start + 1}).first, 0);
      int64_t& operand = starts_[access.view.tensor];
      operand = std::min(operand, access.view.left + first);
    }
  }
  starts_[geometry_->input()] = 0;
}

void Progress::find_kept(const Lengths& done, int64_t outputs, const Lengths* ends,
                         Lengths& kept) const {
  kept = done;
  const auto keep = [&](graph::View view, int64_t first) {
    const int64_t position = std::max(view.left + first, starts_[view.tensor]);
    kept[view.tensor] = std::min(kept[view.tensor], position);
  };
  keep(geometry_->output(), outputs);
  for (int i = 0; i < geometry_->operations(); ++i) {
    const int result = geometry_->result_of(i);
    if (ends != nullptr && done[result] >= (*ends)[result]) continue;
    const int64_t next = done[result] - operations_[i].rewind;
    keep({result}, next);
    for (const Access& access : geometry_->accesses[i]) {
      keep(access.view, access.window({next, next + 1}).first);
    }
  }
}

Lengths Progress::most_held(int64_t new_inputs) {
  // A period more covers every phase of the strides.
  const int64_t ahead = new_inputs + geometry_->period - 1;
  Lengths kept;
  reach(far_);
  find_kept(ready_, outputs(), nullptr, kept);
  reach(far_ + ahead);
  Lengths most(kept.size());
  for (std::size_t i = 0; i < most.size(); ++i) most[i] = ready_[i] - kept[i];
  // Until then, inputs pile up, and later go through all at once.
  if (warm_up_ > 0) {
    reach(warm_up_ + ahead);
    for (std::size_t i = 0; i < most.size(); ++i) {
      most[i] = std::max(most[i], ready_[i] - starts_[i]);
    }
  }
  return most;
}

void Progress::find_warm_up() {
  for (int64_t warm = far_; warm_up_ < warm;) {
    const int64_t middle = warm_up_ + (warm - warm_up_) / 2;
    reach(middle);
    if (is_warm_) {
      warm = middle;
    } else {
      warm_up_ = middle + 1;
    }
  }
}

void Progress::find_delay() {
  const int64_t period = geometry_->period;
  const int64_t rate = geometry_->rates[geometry_->output().tensor];
  reach(far_);
  for (int64_t inputs = far_ + 1; inputs <= far_ + period; ++inputs) {
    const int64_t next_output = outputs();
    reach(inputs);
    if (outputs() == next_output) continue;
    delay_ = std::max(delay_, inputs - divide_up((next_output + 1) * period, rate));
  }
}

}  // namespace atrous::engine
