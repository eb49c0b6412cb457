#include "support/wide_emulator.hpp"

#include <gtest/gtest.h>

#include <cstring>

#include "cpu/elements.hpp"
#include "pass_terms.hpp"
#include "plan/wide_copies.hpp"

namespace atrous::test {
namespace {

using namespace wide;
using Kind = Instruction::Kind;

/// Adds the products of one step to a (row, column) table of sums.
void multiply(const Job& job, const std::byte* rows, const std::byte* weights,
              std::vector<float>& sums) {
  const int depth = chunk_elements(job.type);
  std::vector<float> a(job.tile_rows);
  for (int i = 0; i < 2 * depth; ++i) {
    const Array plane{rows + int64_t{i / depth} * job.product.plane_bytes, job.type};
    for (int row = 0; row < job.tile_rows; ++row)
      a[row] = cpu::read(plane, row * depth + i % depth);
    for (int column = 0; column < job.tile_columns; ++column) {
      const float b = cpu::read({weights, job.type},
                                (i / depth * job.tile_columns + column) * depth + i % depth);
      float* const own = &sums[std::size_t{1} * column * job.tile_rows];
      for (int row = 0; row < job.tile_rows; ++row) own[row] += a[row] * b;
    }
  }
}

std::vector<float> sums_of(const Job& job, Tile tile) {
  const Product& product = job.product;
  std::vector<float> sums(std::size_t{1} * job.tile_rows * job.tile_columns);
  for (Stage stage; job.multiplies && product.has(stage); stage = product.after(stage)) {
    std::vector slot(slot_bytes, std::byte{0xff});
    for (int number = 0, count = 1; number < count; ++number) {
      const auto [from, offset, bytes] = find_copy(job, tile, stage, number, count);
      const std::byte* const zeros_end = product.zeros + zero_bytes;
      EXPECT_TRUE(from < product.zeros || from >= zeros_end || from + bytes <= zeros_end);
      if (bytes > 0) std::memcpy(&slot.at(offset), from, bytes);
    }
    for (int64_t pair = 0; pair < product.pairs_of(stage); ++pair) {
      const std::byte* const start = &slot[pair * product.pair_bytes()];
      for (int64_t tap = 0; tap < product.taps_of(stage); ++tap) {
        multiply(job, start + product.weight_bytes() + tap * product.row_dilation * chunk_bytes,
                 start + tap * product.weights.tap_bytes(), sums);
      }
    }
  }
  return sums;
}

void finish(const Job& job, Tile tile, Job::Spot spot, int channel, float sum) {
  const bool exists = channel < job.channels;
  const auto index_in = [&](const Transfer& transfer) {
    const int depth = chunk_elements(job.type);
    if (!transfer.is_blocked) return transfer.element_at(spot.sample, channel, spot.position);
    return transfer.chunk_at(spot.sample, channel / depth, spot.position) * depth + channel % depth;
  };
  const auto fetch = [&](const Transfer& from) {
    return exists && from.has(spot.position) ? cpu::read({from.data, job.type}, index_in(from))
                                             : NAN;
  };
  const auto terms = [&](int index) {
    const int own = std::min(channel, job.channels - 1);
    const int sample = job.pitch.divide(tile.first_row).quotient;
    return pass::terms_of(job.terms.at(index), sample, own, job.channels, cpu::read_or);
  };
  const auto activate = [&](const Instruction& instruction, float x) {
    const Activation activation = instruction.activation;
    const auto own = pass::has_weights(activation.kind) ? terms(instruction.index) : pass::Terms{};
    return pass::with_definition<pass::ExactMath<float>>(
        activation, own.scale, own.shift, [&](auto function) { return function.value(x); });
  };

  float value = job.multiplies ? sum + terms(0).shift : fetch(job.transfers[0]);
  float kept = NAN;
  for (const Instruction& instruction : std::span(job.instructions).first(job.instruction_count)) {
    const Transfer& transfer = job.transfers[instruction.index];
    switch (instruction.kind) {
      case Kind::activate:
        value = activate(instruction, value);
        break;
      case Kind::normalize: {
        const auto [mean, scale, shift] = terms(instruction.index);
        value = (value - mean) * scale + shift;
        break;
      }
      case Kind::normalize_positions: {
        const auto [mean, inv_std] =
            job.terms.at(instruction.index).moments[spot.sample * job.sample_rows + spot.position];
        value = (value - mean) * inv_std;
        break;
      }
      case Kind::keep:
        kept = value;
        break;
      case Kind::recall:
        value = kept;
        break;
      case Kind::add:
      case Kind::multiply: {
        const float operand =
            job.multiplies ? fetch(transfer) : activate(instruction, fetch(transfer));
        value = instruction.kind == Kind::add ? value + operand : value * operand;
        break;
      }
      case Kind::store:
        if (transfer.has(spot.position) && (exists || transfer.is_blocked)) {
          cpu::write({transfer.data, job.type}, index_in(transfer), exists ? value : 0);
        }
    }
  }
}

}  // namespace

void WideEmulator::pack(std::span<const Packing> packings, DataType type, std::byte* zeros,
                        const Context& /*context*/) const {
  std::memset(zeros, 0, zero_bytes);
  const int depth = chunk_elements(type);
  for (const Packing& packing : packings) {
    const WeightLayout& layout = packing.layout;
    for (int tap = 0; tap < packing.kernel_size; ++tap) {
      const Packing::Place place = packing.place_of(tap);
      for (int output = 0; packing.has(place) && output < layout.out_channels; ++output) {
        for (int input = 0; input < 2 * layout.pairs * depth; ++input) {
          const bool exists = input < layout.in_channels;
          cpu::write({packing.chunk_of(output, input / depth, place), type}, input % depth,
                     exists ? cpu::read(packing.weight, packing.source_of(output, input, tap)) : 0);
        }
      }
    }
  }
}

void WideEmulator::run(const Job& job, const Context& /*context*/) const {
  jobs_.push_back(job);
  for (int index = 0; index < job.tiles; ++index) {
    const Tile tile = job.tile(index);
    const std::vector<float> sums = sums_of(job, tile);
    for (int column = 0; column < job.tile_columns; ++column) {
      const auto [first_channel, phase] = job.columns_of(tile, column / unit);
      for (int row = 0; first_channel < job.channels && row < job.tile_rows; ++row) {
        const Job::Spot spot = job.spot_of(tile, row, phase);
        if (spot.position < 0) continue;
        finish(job, tile, spot, first_channel + column % unit, sums[column * job.tile_rows + row]);
      }
    }
  }
}

}  // namespace atrous::test
