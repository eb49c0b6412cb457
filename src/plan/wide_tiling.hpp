#pragma once

#include "plan/wide_job.hpp"

namespace atrous::wide {

/// Fills in the tiles and stages of a job that has its rows, taps and channels.
void choose_tiles(Job& job, int multiprocessors);

}  // namespace atrous::wide
