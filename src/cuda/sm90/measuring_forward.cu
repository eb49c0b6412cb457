#include "cuda/conv/measuring_finisher.cuh"
#include "cuda/entry_points.hpp"
#include "cuda/forward.cuh"
#include "cuda/sm90/arch.cuh"

namespace atrous::cuda::sm90 {

void measuring_forward(const Problem& problem, const ForwardArgs& args, const Context& context,
                       const ForwardLinks& links) {
  with_element_type(problem.type, [&]<class T>(T) {
    run_forward<Arch, T>(problem, args, links, shape_of(problem, args),
                         MeasuringFinisher<T>{args.y, {args.residual}, args.bias, links.y},
                         context);
  });
}

}  // namespace atrous::cuda::sm90
