# Adds networks to the `atrous` target, and their kernels to each back end that it has.
target_sources(atrous PRIVATE
  src/graph/by_sample.cpp
  src/graph/chain.cpp
  src/graph/chain_launch.cpp
  src/graph/chain_option.cpp
  src/graph/cost_model.cpp
  src/graph/cut.cpp
  src/graph/layer_folding.cpp
  src/graph/lowering.cpp
  src/graph/nodes.cpp
  src/graph/passes.cpp
  src/graph/plan.cpp
  src/graph/program.cpp
  src/graph/ranges.cpp
  src/graph/rewrites.cpp
  src/graph/run.cpp
  src/graph/runner.cpp
  src/graph/weights.cpp
  src/graph/wide_launch.cpp
  src/graph/wide_program.cpp
  src/network.cpp
  src/network_kernels.cpp
  src/plan/wide_tiling.cpp)

if(TARGET atrous_sm90)
  target_sources(atrous_sm90 PRIVATE src/cuda/sm90/network.cu src/cuda/sm90/wide.cu)
endif()
