# Adds networks to the `atrous` target, and their kernels to each back end that it has.
target_sources(atrous PRIVATE
  src/cpu/network_kernels.cpp
  src/graph/chain.cpp
  src/graph/chain_launch.cpp
  src/graph/chain_option.cpp
  src/graph/cost_model.cpp
  src/graph/cut.cpp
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
  src/network.cpp
  src/network_kernels.cpp)

foreach(folder sm80 sm90)
  if(TARGET atrous_${folder})
    target_sources(atrous_${folder} PRIVATE src/cuda/${folder}/network.cu)
  endif()
endforeach()
