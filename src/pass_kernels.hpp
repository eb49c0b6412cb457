#pragma once

#include <cstddef>
#include <span>

#include "atrous/context.hpp"
#include "pass.hpp"

namespace atrous {

/// What a back end implements for the passes of a network. Nothing is empty, and no result
/// overlaps what its pass reads.
class PassKernels {
 public:
  virtual ~PassKernels() = default;

  virtual void map(const pass::Map& map, const Context& context) const = 0;
  virtual void filter(const pass::Filter& filter, const Context& context) const = 0;
  virtual void softmax(const pass::Softmax& softmax, const Context& context) const = 0;
  virtual void derive(std::span<const pass::Derivation> derivations,
                      const Context& context) const = 0;

  /// Looks at no pointer and no step.
  [[nodiscard]] virtual std::size_t workspace_bytes(const pass::Measure& measure) const = 0;
  virtual void measure(const pass::Measure& measure, const Context& context) const = 0;
};

/// For a back end that this build has.
const PassKernels& pass_kernels(Backend backend);

namespace cpu {
const PassKernels& pass_kernels(Backend backend);
}
namespace cuda {
const PassKernels& pass_kernels(Backend backend);
}

}  // namespace atrous
