#include "cpu/dot_form.hpp"

#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"

namespace atrous::cpu {
namespace {

constexpr int64_t max_filter_size = 64;
constexpr int64_t max_positions = max_lanes;
constexpr int64_t chunk_channels = max_lanes;  // So each chunk's steps start at a whole vector.
constexpr int64_t block_channels = 16;

}  // namespace

bool DotForm::is_faster(const ConvJob& job) {
  const ConvShape& shape = job.shape;
  const int64_t positions = shape.batch * shape.out_length;

  if (shape.transposed || shape.has_gaps() || job.filter_size() > max_filter_size) return false;
  // Adding up each output's lanes needs a long filter to pay.
  return positions > 0 && positions <= job.micro.lanes * 3 / 4 &&
         job.weight_stride() >= 8 * job.micro.lanes;
}

DotForm::DotForm(const ConvJob& job)
    : job_(job),
      tile_{{0, job.shape.batch}, {0, job.shape.out_length}},
      stager_(job.micro, job.input, tile_, job.input.kernel_size),
      column_stride_(padded_stride(job.weight_stride())) {}

int64_t DotForm::workspace_floats() const {
  return round_up(tile_.size(), job_.micro.lanes) * column_stride_;
}

void DotForm::gather(Range channels, float* columns) const {
  const int64_t taps = job_.input.kernel_size;
  const int64_t zeros = job_.shape.phases * chunk_channels * stager_.channel_stride();
  float* const staged = thread_scratch(zeros + max_positions);
  std::fill_n(staged + zeros, max_positions, 0.0F);
  job_.stage_input(stager_, tile_, channels, {0, taps}, staged);

  std::array<std::int32_t, chunk_channels * max_filter_size + max_lanes> offsets;
  std::int32_t* offset = offsets.data();
  job_.for_each_step(stager_, channels.size, taps,
                     [&](std::int32_t input, auto... /*place*/) { *offset++ = input; });
  std::fill_n(offset, max_lanes, static_cast<std::int32_t>(zeros));
  job_.micro.transpose({staged, 0, offsets.data(), offset - offsets.data(), tile_.size(),
                        columns + channels.first * job_.filter_size(), column_stride_});
}

void DotForm::run(Array weight, float* columns, const Epilogue& epilogue,
                  const Context& context) const {
  const Microkernels& micro = job_.micro;
  const int64_t positions = tile_.size();
  const int64_t steps = job_.weight_stride();
  const Partition chunks(job_.shape.in_channels, chunk_channels, chunk_channels);
  run_tasks(context, chunks.count(), chunk_channels * (8 + 4 * job_.filter_size()),
            [&](int64_t chunk) { gather(chunks[chunk], columns); });

  const Partition blocks(job_.shape.out_channels, block_channels, block_channels);
  const int64_t cycles = block_channels * steps * std::max<int64_t>(positions / 2, 4) / micro.lanes;
  run_tasks(context, blocks.count(), cycles, [&](int64_t index) {
    const Range block = blocks[index];
    std::array<float, block_channels * max_positions + max_lanes> sums{};
    for (int64_t i = 0; i < block.size; i += micro.dot_tile_channels) {
      micro.dot_tile({job_.filter(weight, block.first + i, 0), block.size - i, steps, columns,
                      column_stride_, positions, &sums[i * positions]});
    }
    epilogue.finish(0, tile_, block.first, {sums.data(), block.size, positions});
  });
}

}  // namespace atrous::cpu
