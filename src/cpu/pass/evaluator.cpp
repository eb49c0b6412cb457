#include "cpu/pass/evaluator.hpp"

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "cpu/elements.hpp"

namespace atrous::cpu {
namespace {

using pass::Padding;
using Kind = pass::Step::Kind;

Strip part_of(Strip strip, int64_t first, int64_t length) {
  return {strip.data + first, strip.pitch, strip.rows, length};
}

template <class Action>
void for_each_row(Strip strip, Action action) {
  for (int64_t row = 0; row < strip.rows; ++row) action(strip.data + row * strip.pitch);
}

void fill_zeros(Strip strip) {
  for_each_row(strip, [&](float* row) { std::fill_n(row, strip.length, 0.F); });
}

const pass::Terms* terms_of_rows(const pass::Step& step, const Region& region, int64_t channels) {
  thread_local std::vector<pass::Terms> terms;
  terms.resize(std::max<std::size_t>(terms.size(), region.channels.size));
  pass::Terms* const rows = terms.data();
  const auto read = [](Array array, int64_t i, float absent) { return read_or(array, i, absent); };
  for (int64_t row = 0; row < region.channels.size; ++row) {
    rows[row] = terms_of(step, region.sample, region.channels.first + row, channels, read);
  }
  return rows;
}

}  // namespace

Regions Regions::along_rows(int64_t batch, int64_t channels, int64_t length, int64_t longest) {
  const Partition positions(length, longest, max_lanes);
  return {batch, {channels, longest / (positions.part_size() + max_lanes)}, positions};
}

Regions Regions::across_rows(int64_t batch, int64_t channels, int64_t length) {
  constexpr int64_t shortest = 4 * line_floats;
  return {batch,
          {channels, channels},
          {length, std::max(shortest, region_floats / channels), max_lanes}};
}

Strip take_strip(Buffer buffer, int64_t rows, int64_t length) {
  thread_local std::array<std::vector<float>, static_cast<int>(Buffer::count)> buffers;
  std::vector<float>& floats = buffers[static_cast<int>(buffer)];
  const int64_t pitch = padded_stride(length);
  const auto needed = static_cast<std::size_t>(rows * pitch + line_floats);
  if (floats.size() < needed) floats = std::vector<float>(needed);
  void* start = floats.data();
  std::size_t room = needed * sizeof(float);
  std::align(line_floats * sizeof(float), 0, start, room);
  return {static_cast<float*>(start), pitch, rows, length};
}

Strip Evaluator::evaluate(const Region& region, Padding padding) const {
  const Range all = region.positions;
  const Range inside = intersect(all, {0, values_.length});
  const Strip strip = take_strip(Buffer::values, region.channels.size, all.size);
  // From left to right, as each part may spill into the next.
  for (const Range part : {Range{all.first, inside.first - all.first}, inside,
                           Range{inside.end(), all.end() - inside.end()}}) {
    if (part.size == 0) continue;
    const Region own{region.sample, region.channels, part};
    const Strip target = part_of(strip, part.first - all.first, part.size);
    if (part.first >= 0 && part.first < values_.length) {
      evaluate_inside(own, target);
    } else {
      evaluate_outside(own, padding, target);
    }
  }
  return strip;
}

void Evaluator::evaluate_inside(const Region& region, Strip strip) const {
  if (merge_.count > 1) {
    read_merged(region, strip);
  } else {
    Region shifted = region;
    shifted.positions.first += merge_.first;
    kernels_.read(values_.type, shifted.of(values_.x, values_.type), strip);
  }
  apply(values_.steps, values_.length, region, strip);
}

void Evaluator::evaluate_outside(const Region& region, Padding padding, Strip strip) const {
  if (padding == Padding::zeros) return fill_zeros(strip);
  const int64_t length = values_.length;
  const Range all = region.positions;
  const bool is_left = all.first < 0;
  Region source = region;
  if (padding == Padding::replicate) {
    source.positions = {is_left ? 0 : length - 1, 1};
    evaluate_inside(source, part_of(strip, 0, 1));
    return for_each_row(strip, [&](float* row) { std::fill_n(row, all.size, row[0]); });
  }
  const bool reflects = padding == Padding::reflect;
  const int64_t reach = reflects ? length - 1 : length;
  const Range defined = intersect(all, {-reach, length + 2 * reach});
  if (defined.size < all.size) fill_zeros(strip);
  if (defined.size == 0) return;
  const int64_t mirrored = (is_left ? 0 : 2 * reach) - (defined.end() - 1);
  const int64_t wrapped = defined.first + (is_left ? length : -length);
  source.positions = {reflects ? mirrored : wrapped, defined.size};
  const Strip target = part_of(strip, defined.first - all.first, defined.size);
  evaluate_inside(source, target);
  if (reflects) for_each_row(target, [&](float* row) { std::reverse(row, row + defined.size); });
}

void Evaluator::read_merged(const Region& region, Strip strip) const {
  const int64_t count = merge_.count;
  const int64_t first = region.positions.first + merge_.first;
  const int64_t end = first + strip.length;
  const int64_t first_column = first / count;
  const Strip phases = take_strip(Buffer::phases, count, ceil_div(end, count) - first_column);
  float* const merged = take_strip(Buffer::operand, 1, count * phases.pitch).data;
  for (int64_t row = 0; row < strip.rows; ++row) {
    for (int64_t phase = 0; phase < count; ++phase) {
      // A phase need not exist in a column that the region takes only part of.
      const int64_t from = ceil_div(first - phase, count);
      const int64_t size = ceil_div(end - phase, count) - from;
      const bool is_rest = merge_.rest.data != nullptr && phase >= merge_.rest_phase;
      const int64_t channel = (is_rest ? phase - merge_.rest_phase : phase) * values_.channels +
                              region.channels.first + row;
      const Region source{region.sample, {channel, 1}, {from, size}};
      kernels_.read(values_.type, source.of(is_rest ? merge_.rest : values_.x, values_.type),
                    {phases.data + phase * phases.pitch + from - first_column, 0, 1, size});
    }
    kernels_.merge_phases(phases, merged);
    std::copy_n(merged + first % count, strip.length, strip.data + row * strip.pitch);
  }
}

void Evaluator::apply(const pass::Steps& steps, int64_t length, const Region& region,
                      Strip strip) const {
  for (int index = 0; index < steps.count; ++index) {
    const pass::Step& step = steps.list[index];
    const auto terms = [&] { return terms_of_rows(step, region, values_.channels); };
    if (step.kind == Kind::add || step.kind == Kind::multiply) {
      combine(step, region, strip);
    } else if (step.kind == Kind::activate) {
      const bool has_terms = pass::has_weights(step.activation.kind);
      kernels_.activate(step.activation, has_terms ? terms() : nullptr, strip);
    } else {
      if (step.kind == Kind::normalize && step.statistics == pass::Statistics::position) {
        kernels_.normalize_positions(step.moments + region.sample * length + region.positions.first,
                                     strip);
      }
      kernels_.normalize(terms(), strip);
    }
  }
}

void Evaluator::combine(const pass::Step& step, const Region& region, Strip strip) const {
  Strip operand = strip;
  operand.data = take_strip(Buffer::operand, strip.rows, strip.pitch).data;
  Region source = region;
  if (step.is_stretched) source.positions = {0, 1};
  const Strip read = part_of(operand, 0, source.positions.size);
  kernels_.read(values_.type, source.of(step.operand, values_.type), read);
  if (!step.activation.is_identity()) kernels_.activate(step.activation, nullptr, read);
  if (step.is_stretched) {
    for_each_row(operand, [&](float* row) { std::fill_n(row, strip.length, row[0]); });
  }
  (step.kind == Kind::add ? kernels_.add : kernels_.multiply)(operand.data, strip);
}

}  // namespace atrous::cpu
