// The wide kernel's launches in a plan.
#pragma once

#include <cstddef>
#include <vector>

#include "graph/program.hpp"
#include "plan/wide_job.hpp"

namespace atrous::graph {

struct Launch;
struct Plan;

struct WideLaunch {
  /// Without their pointers and their transfers' strides. A transposed layer can have two.
  std::vector<wide::Job> jobs;
  std::vector<View> transfers;  ///< Of each job's transfers.
  std::vector<Step> terms;
  std::size_t packed_offset = 0;
};

/// Joins the operations that run together, and adds room for the packed weights.
void add_wide_launches(Plan& plan, int multiprocessors);

void pack_wide_weights(const Plan& plan, const NetworkArgs& args, std::byte* packed,
                       const Context& context);

void run_wide_launch(const Plan& plan, const Launch& launch, const NetworkArgs& args,
                     std::byte* arena, const std::byte* packed, const Context& context);

}  // namespace atrous::graph
