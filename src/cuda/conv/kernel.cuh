// The convolution kernel. One block stays on each multiprocessor and walks over its tiles:
//
//   8 producer warps   load      copy a stage's raw input and its weights into a slot of the ring
//                      stage     apply the norm and activation, and transpose to planes in place
//   8 consumer warps   multiply  one matrix instruction a step, with `Arch`'s engine
//                      finish    the previous tile's results, a slice at a time between turns
//
// plan/conv_plan.hpp has the tiling. A tile takes about the time of its matrix instructions, plus a
// cycle for each 128 bytes of shared memory that staging and finishing move. The registers are all
// in use, and equivalent code can differ by 1%: compare the machine code, or measure.
#pragma once

#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/multiplier.cuh"
#include "cuda/conv/row_terms.cuh"
#include "cuda/conv/start.cuh"
#include "cuda/conv/swapped_consumer.cuh"
#include "cuda/conv/unfold.cuh"
#include "cuda/stage/compact_plane.cuh"

namespace atrous::cuda {

/// Teams of two warps, one to a plane, take stages in turn, so that their memory latencies overlap.
/// Returns whether the values fit the `Operand` type.
template <class Arch, class T, class Operand, class Form, bool IsGradient>
__device__ bool load_and_stage(const ConvWork& work, Ring ring) {
  static_assert(plan::team_warps * plan::chunk_bytes == plan::depth_bytes, "a warp to a plane");
  constexpr bool is_compact = !std::is_same_v<T, Operand>;
  constexpr bool has_pairs = stages_pairs(IsGradient, Form::columns) && !is_compact;

  const plan::ConvPlan& plan = work.plan;
  const Prologue prologue = IsGradient ? Prologue{} : work.prologue;
  const bool is_self_prepared = !is_compact && !Form::swapped && plan.self_prepared;
  const int teams = plan::producer_teams(plan.slots);
  const int warp = warp_index() - plan::consumer_warps;
  const int own_plane = warp % plan::team_warps;
  int stage = warp / plan::team_warps;
  if (stage >= teams) return true;
  ring.advance(stage);

  bool fits = true;
  const int first_tile = work.first_tile();
  const int end_tile = work.end_tile();
  int staged_rows = 0;  // Of a plane that is filled in parts.
  for (int tile_index = first_tile;;) {
    for (; stage >= work.stages; stage -= work.stages) tile_index += work.tile_stride;
    if (tile_index >= end_tile) return fits;
    const Tile tile = work.tile_at(tile_index);
    const auto [depth_product, step_group] = work.step_groups.divide(stage);
    const int first_step = step_group * plan.steps_per_stage;
    const int plane_index = (Form::split ? depth_product / 3 : depth_product) * 2 + own_plane;
    const bool slides =
        is_compact && plan.slides && tile_index != first_tile && tile.length_tile > 0;
    const int row = slides ? plan.kept_rows : staged_rows;
    const int end_row = is_compact ? plan::end_of_part(plan, row) : plan.window_rows;
    const Window<T> window = work.window_of<T>(tile, first_step, row, end_row);
    const Channels channels =
        work.input.order.channels_of<has_pairs>(plane_index, element_bytes<Operand>);
    const Plane plane = slot_plane(ring, plan, own_plane);
    const Plane part = plane.from_row(row);
    // Not an assignment in a later branch: ptxas 13.0 then works out `plane` from the new value.
    const NormTable norms{is_self_prepared
                              ? resident_norms(ring, plan).at(plane_index * chunk_elements<T>)
                              : plane.lead().start};

    // Load.
    ring.await_empty();
    // No earlier, as the first addresses take long to work out.
    if (!is_compact && work.awaits_input) ptx::await_previous_kernel();
    if (slides) slide_plane(plane, plan.tile_length, plan.kept_rows);
    request_plane<T, Operand>(window, channels, part);
    if (!is_self_prepared) {
      ptx::await_previous_kernel();
      request_norms<Operand>(prologue, channels, work.shape.in_channels, plane.lead());
      if (own_plane == 0 && staged_rows == 0 && (!plan.resident || tile_index == first_tile))
        request_weights<Arch>(work, ring, tile.channel_tile, depth_product, first_step);
    }
    ptx::commit_copies();
    ptx::await_copies<0>();
    __syncwarp();
    if (is_self_prepared) ring.await_prepared();

    // Stage.
    if constexpr (is_compact) {
      fits &= stage_compact_plane(window, prologue, channels, part, norms);
      __syncwarp();
      staged_rows = end_row < plan.window_rows ? end_row : 0;
      if (staged_rows > 0) continue;
    } else {
      stage_plane<T, Form::split>(window, prologue, channels, first_operand_part(depth_product % 3),
                                  part, norms);
    }
    ring.mark_full();
    ring.advance(teams);
    stage += teams;
  }
}

/// Returns whether the values fit the `Operand` type.
template <class Arch, class T, class Operand, class Form, Route Way, class Finisher>
__device__ __forceinline__ bool multiply_and_finish(const ConvParams<Finisher>& params,
                                                    const ConvWork& work, Ring ring) {
  using Engine = typename Arch::template ConvEngine<Operand, Form::columns,
                                                    transposes_weights<Arch, T, Finisher>>;
  using Sums = float[Engine::fragments][Form::columns / 2];
  constexpr bool is_compact = !std::is_same_v<T, Operand>;
  constexpr int groups = Form::folded ? 1 : 2 * Engine::fragments;
  const plan::ConvPlan& plan = work.plan;
  const Worker<Engine> worker(plan);
  StageMultiplier<Arch, Engine> multiplier(work, ring, worker);
  Epilogue<Arch, T, groups, Form::columns, Way, Finisher> epilogue(
      params, work, result_buffer_of(ring, plan, worker.warp));

  const auto first_warp_of = [&](const Tile& tile) {
    return (tile.channel_tile * plan.row_workers + worker.row) * Engine::warps;
  };

  RowTerms<T, groups, is_compact> terms;
  bool loads_terms = true;
  bool fits = true;
  const int end_tile = work.end_tile();
  for (int index = work.first_tile(); index < end_tile; index += work.tile_stride) {
    if constexpr (!Finisher::is_gradient) {
      if (loads_terms) {
        const int own_warp = first_warp_of(work.tile_at(index)) + worker.warp % Engine::warps;
        terms.load(work, params.finisher.bias, work.channels_of_warp(own_warp), own_warp);
      }
      // Only Hopper has the registers to keep them.
      loads_terms = !Arch::is_hopper || work.changes_channels;
    }

    // No branch, so that ptxas fills this arithmetic's latencies with starting the sums.
    const Tile tile = work.tile_at(index);
    const int stretch = tile.length_tile * plan.column_workers + worker.column;
    const int first_warp = first_warp_of(tile);
    const bool has_work = (stretch < work.stretches_per_sample) &
                          (first_warp * plan.warp_channels < work.shape.out_channels);
    const Patch patch =
        work.patch_at(tile.sample, work.channels_of_warp(first_warp + worker.warp % Engine::warps),
                      stretch, has_work);
    Sums sums{};
    Sums totals{};
    auto& results = Form::split ? totals : sums;
    terms.start(results);
    Engine::await_all(sums);  // Nothing runs, but without it ptxas copies folded sums.

    const auto start_turn = [&] {
      if constexpr (Form::split) zero(sums);
      multiplier.template start<Form::folded>(sums, patch.reach);
    };
    const auto end_turn = [&] {
      multiplier.end(sums);
      if constexpr (Form::split) add(sums, totals);
    };

    // Multiply this tile, and finish the one before. A round is a few turns and one slice, whose
    // loads those turns give time to land.
    multiplier.begin_tile();
    int turns_left = plan.turns;
    unsigned round = 0;
    typename decltype(epilogue)::Loads loads{};
#pragma unroll 1
    for (; epilogue.has_slices() && turns_left > 0; turns_left -= work.turns_per_slice) {
      const auto slice = epilogue.request_slice(loads);
#pragma unroll 1
      for (int turns = work.turns_per_slice;; end_turn()) {
        start_turn();
        if (--turns == 0) break;
      }
      epilogue.finish_slice(loads, slice);
      epilogue.stash(patch, round++);
      end_turn();
    }
#pragma unroll 1
    for (; turns_left > 0; --turns_left) {
      start_turn();
      epilogue.stash(patch, round++);
      end_turn();
    }
    epilogue.finish_remaining_slices();
    Engine::await_all(sums);  // As above.

    if constexpr (is_compact) fits &= had_finite_operands(results);
    if constexpr (Form::folded) unfold(results[0], work.shape.dilation);
    terms.end(results);
    epilogue.hold(patch, results);
  }
  epilogue.finish_last_patch();
  return fits;
}

template <class Arch, class T, class Operand, class Form, Route Way, class Finisher>
__device__ __forceinline__ bool consume_by_route(const ConvParams<Finisher>& params,
                                                 const ConvWork& work, const Ring& ring) {
  if constexpr (Form::swapped) {
    multiply_and_finish_swapped<Arch, T, Way>(params, work, ring);
    return true;
  } else {
    return multiply_and_finish<Arch, T, Operand, Form, Way>(params, work, ring);
  }
}

/// Code has usually left the L2 cache by the next call, and a launch seems to fetch only its first
/// 128 KB ahead. So the producers and the common routes come first, which gains 1 to 2 us. Check
/// that order in the machine code after changing a branch from here on.
template <class Arch, class T, class Operand, class Form, class Finisher>
__device__ __forceinline__ bool consume(const ConvParams<Finisher>& params, const ConvWork& work,
                                        const Ring& ring) {
  start_consumer<Arch, T, Operand, Form>(params.finisher, work, ring);
  if constexpr (is_measuring<Finisher>) {
    if (!params.alignment.is_ragged) [[likely]]
      return consume_by_route<Arch, T, Operand, Form, Route::aligned>(params, work, ring);
    return consume_by_route<Arch, T, Operand, Form, Route::ragged>(params, work, ring);
  } else if constexpr (!Form::split) {
    if (params.alignment.is_plain) [[likely]] {
      if (!params.alignment.is_ragged) [[likely]]
        return consume_by_route<Arch, T, Operand, Form, Route::aligned>(params, work, ring);
      if constexpr (Arch::is_hopper)
        return consume_by_route<Arch, T, Operand, Form, Route::ragged>(params, work, ring);
    }
  }
  if constexpr (!is_measuring<Finisher>)
    return consume_by_route<Arch, T, Operand, Form, Route::general>(params, work, ring);
}

/// Runs a warp's role on all the block's tiles with native operands, unless compact ones are
/// planned and the values fit them.
template <class T, class Form, bool CanCompact, class Params, class Role>
__device__ __forceinline__ void run_role(const Params& params, Role role) {
  if constexpr (CanCompact) {
    if (params.compact.plan.compact) {
      const Ring ring(params.compact.plan.slots, params.compact.plan.slot_bytes);
      ring.initialize(plan::team_warps);
      if (ring.conclude(role(__half{}, params.compact, ring))) return;
    }
  }
  const Ring ring(params.native.plan.slots, params.native.plan.slot_bytes);
  ring.initialize(plan::team_warps, Form::stage_readers);
  role(T{}, params.native, ring);
}

template <class Arch, class T, class Form, class Finisher>
__global__ void __launch_bounds__(ring_threads, 1)
    conv_kernel(const __grid_constant__ ConvParams<Finisher> params) {
  static_assert(sizeof(params) <= 4096, "the limit of a kernel's parameters");
  constexpr bool compacts = can_compact<Arch, T, Form, Finisher>;
  // A gradient has two sides to load, and its producers no norm to apply.
  constexpr int consumer_registers =
      200 + (Finisher::is_gradient ? 8 : 0) + (Form::columns == 256 ? 8 : 0);
  const auto producer = []<class Operand>(Operand, const ConvWork& work,
                                          const Ring& ring) __attribute__((always_inline)) {
    return load_and_stage<Arch, T, Operand, Form, Finisher::is_gradient>(work, ring);
  };
  const auto consumer = [&params]<class Operand>(Operand, const ConvWork& work, const Ring& ring)
                            __attribute__((always_inline)) {
                              return consume<Arch, T, Operand, Form>(params, work, ring);
                            };
  // With this form of the test, ptxas puts the producers first.
  static_assert(plan::consumer_warps == 8 && plan::producer_warps == 8);
  if ((warp_index() & plan::consumer_warps) != 0) {
    Arch::template become_producer<consumer_registers>();
    run_role<T, Form, compacts>(params, producer);
  } else {
    Arch::template become_consumer<consumer_registers>();
    Arch::begin_turns(warp_index());
    run_role<T, Form, compacts>(params, consumer);
  }
}

}  // namespace atrous::cuda
