// All of training's own kernels, and what a back end implements to run them.
#pragma once

#include <variant>

#include "atrous/context.hpp"
#include "training/jobs/activations.hpp"
#include "training/jobs/draw_mask.hpp"
#include "training/jobs/items.hpp"
#include "training/jobs/norms.hpp"
#include "training/jobs/sum_terms.hpp"
#include "training/jobs/weight_norm.hpp"

namespace atrous::training {

using RowJob =
    std::variant<Rectify, DrawingRectify, RectifierGradient, ActivationGradient, Rescale, RowSums,
                 ColumnSums, NormGradient, ColumnGradient, SumTerms, NormalizeWeights>;
using ItemJob = std::variant<PrepareNorm, CountBatch, SplitMoments, SumCorrections, SumParts,
                             DerivationGradient, DrawMask>;

template <class Job>
concept SumsTerms = requires(Job job) { job.terms; };

/// No job is empty.
class JobRunner {
 public:
  virtual ~JobRunner() = default;

  virtual void run(const RowJob& job, const Context& context) const = 0;
  virtual void run(const ItemJob& job, const Context& context) const = 0;
};

/// For a back end that this build has.
const JobRunner& job_runner(Backend backend);

}  // namespace atrous::training

namespace atrous::cpu {
const training::JobRunner& job_runner(Backend backend);
}
namespace atrous::cuda {
const training::JobRunner& job_runner(Backend backend);
}
