// A tile between global memory and registers. It passes through the operand's room, so that a
// warp's accesses to global memory are whole lines.
#pragma once

#include "cuda/chain/shared.cuh"
#include "cuda/core/element.cuh"
#include "cuda/ptx/predicated.cuh"

namespace atrous::cuda::chains {

template <int Fold>
class Mover {
 public:
  __device__ Mover(const Job& job, int transfer, Tile tile, const Share<Fold>& share,
                   Shared& shared)
      : transfer_(job.transfers[transfer]),
        share_(share),
        shared_(shared),
        room_(shared.operand),
        type_(job.type),
        stride_(job.stride.value()),
        sample_(tile.sample),
        first_position_(transfer_.first_position(tile, stride_)),
        cells_(transfer_.cells_in(tile)) {}

  /// Channels that the tensor lacks are zero. `meanwhile` runs while the data is on its way.
  template <class Work>
  __device__ __forceinline__ void load(Values& values, Work meanwhile) const {
    share_.sync();
    if (transfer_.is_interleaved) {
      for_each_chunk([&](bool is_inside, std::uintptr_t from, SharedAddress to) {
        ptx::copy_async_if(is_inside, to, from);
      });
    } else if (!cells_.is_empty()) {
      visit_type(type_, [&]<class T>(T) { load_rows<T>(); });
    }
    ptx::commit_copies();
    meanwhile();
    ptx::await_copies<0>();
    share_.sync();
    if (has_channels()) {
      for_each_in_room(groups, [&](int i, const float& place) { values[i] = place; });
    } else {
      for_each_value(groups, [&](int i) { values[i] = 0; });
    }
    share_.sync();
  }

  __device__ __forceinline__ void store(const Values& values) const {
    if (cells_.is_empty()) return;
    share_.sync();
    if (has_channels()) {
      for_each_in_room(ceil_div(cells_.end, group_columns * Fold),
                       [&](int i, float& place) { place = values[i]; });
    }
    share_.sync();
    if (transfer_.is_interleaved) {
      for_each_chunk([&](bool is_inside, std::uintptr_t to, SharedAddress from) {
        ptx::store_chunk_if(is_inside, to, ptx::load_shared_chunk(from));
      });
    } else {
      visit_type(type_, [&]<class T>(T) { store_rows<T>(); });
    }
    share_.sync();
  }

 private:
  static constexpr int lane_cells = columns * Fold / 32;
  static constexpr int rows_in_flight = 4 / Fold;
  static constexpr int room_channels = rows / Fold;

  [[nodiscard]] __device__ bool has_channels() const {
    return share_.first_channel < transfer_.channels;
  }

  /// In the room, an interleaved cell's channels change places in eights, so that the four cells of
  /// a warp's access lie in different banks. Cells that are 8 columns apart do so alike.
  static constexpr int interleaved_place(int cell, int channel) {
    return cell * room_channels + (channel ^ cell / (2 * Fold) % 4 * 8);
  }

  /// Visits each value's place in the room.
  template <class Visit>
  __device__ __forceinline__ void for_each_in_room(int group_count, Visit visit) const {
    const int cell = share_.first_cell();
    if (transfer_.is_interleaved) {
      float* const first[2]{room_ + interleaved_place(cell, share_.channel(0)),
                            room_ + interleaved_place(cell, share_.channel(1))};
      for_each_value(group_count, [&](int i) {
        visit(i, first[half_of(i)][Share<Fold>::cell_of(i) * room_channels]);
      });
    } else {
      for_each_in_rows(group_count, share_, shared_, visit);
    }
  }

  /// Visits the thread's chunks of an interleaved tile: four channels of every eighth column.
  template <class Visit>
  __device__ __forceinline__ void for_each_chunk(Visit visit) const {
    constexpr int cell_step = 8 * Fold;
    const int thread = share_.warp * 32 + lane_index();
    const int cell = thread / (room_channels / 4);
    const int channel = thread % (room_channels / 4) * 4;
    const int width = interleaved_width(transfer_.channels);
    const int distance = cell * stride_;
    const std::uintptr_t first = opaque(static_cast<float*>(transfer_.signal.data) +
                                        sample_ * transfer_.signal.batch_stride +
                                        (first_position_ + distance) * width + channel);
    const SharedAddress place = address_of(room_ + interleaved_place(cell, channel));
    const unsigned cell_bytes = stride_ * width * int{sizeof(float)};
    const Cells own{cells_.first - cell, channel < width ? cells_.end - cell : 0};
#pragma unroll
    for (int i = 0; i < columns * Fold; i += cell_step) {
      visit(own.holds(i), first + std::uint64_t{cell_bytes} * i,
            place + i * room_channels * int{sizeof(float)});
    }
  }

  /// Keeps the compiler from working out each address from its parts.
  __device__ static std::uintptr_t opaque(const void* pointer) {
    return ptx::opaque(reinterpret_cast<std::uintptr_t>(pointer));
  }

  /// Visits the lane's cells of a planar row, which lie 32 apart.
  template <class T, class Visit>
  __device__ __forceinline__ void for_each_element(int channel, Visit visit) const {
    const std::uintptr_t first = opaque(row_of<T>(transfer_.signal, sample_, channel) +
                                        first_position_ + lane_index() * stride_);
    const unsigned cell_bytes = stride_ * sizeof(T);
    const Cells own{cells_.first - lane_index(),
                    channel < transfer_.channels ? cells_.end - lane_index() : 0};
#pragma unroll
    for (int i = 0; i < lane_cells; ++i) {
      const int cell = 32 * i;
      visit(own.holds(cell), first + std::uint64_t{cell_bytes} * cell, i);
    }
  }
  [[nodiscard]] __device__ float& in_row(int channel, int element) const {
    return room_[channel * float_row<Fold> + lane_index() + 32 * element];
  }

  template <class T>
  __device__ void load_rows() const {
#pragma unroll 1
    for (int first = share_.warp; first < round_up(transfer_.channels, 16);
         first += warps * rows_in_flight) {
      std::uint32_t words[rows_in_flight][lane_cells]{};
#pragma unroll
      for (int row = 0; row < rows_in_flight; ++row) {
        for_each_element<T>(first + row * warps, [&](bool is_inside, std::uintptr_t from, int i) {
          ptx::load_bits_if<sizeof(T)>(is_inside, from, words[row][i]);
        });
      }
#pragma unroll
      for (int i = 0; i < rows_in_flight * lane_cells; ++i) {
        const int row = i / lane_cells;
        in_row(first + row * warps, i % lane_cells) = element_of<T>(words[row][i % lane_cells], 0);
      }
    }
  }

  template <class T>
  __device__ void store_rows() const {
#pragma unroll 1
    for (int channel = share_.warp; channel < transfer_.channels; channel += warps) {
      std::uint32_t words[lane_cells];
#pragma unroll
      for (int i = 0; i < lane_cells; ++i) {
        const float value = in_row(channel, i);
        if constexpr (sizeof(T) == 4) {
          words[i] = __float_as_uint(value);
        } else {
          words[i] = ptx::pack<T>(value, 0);
        }
      }
      for_each_element<T>(channel, [&](bool is_inside, std::uintptr_t to, int i) {
        ptx::store_global_if<sizeof(T)>(is_inside, to, words[i]);
      });
    }
  }

  const Transfer& transfer_;
  const Share<Fold>& share_;
  Shared& shared_;
  float* room_;
  DataType type_;
  int stride_;
  int sample_;
  std::int64_t first_position_;
  Cells cells_;
};

}  // namespace atrous::cuda::chains
