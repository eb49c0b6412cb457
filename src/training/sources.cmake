# Adds networks' training to the `atrous` target, and its jobs to each back end that it has.
target_sources(atrous PRIVATE
  src/cpu/training/job_runner.cpp
  src/training/backward.cpp
  src/training/backward_layers.cpp
  src/training/backward_steps.cpp
  src/training/chained.cpp
  src/training/chained_plan.cpp
  src/training/dropout.cpp
  src/training/forward.cpp
  src/training/gradients.cpp
  src/training/jobs.cpp
  src/training/narrow.cpp
  src/training/packing.cpp
  src/training/plan.cpp
  src/training/program.cpp
  src/training/run.cpp
  src/training/signs.cpp
  src/training/training.cpp)

add_simd_sources(src/cpu/training)

if(TARGET atrous_sm80)
  add_cuda_library(atrous_training src/cuda/training/job_runner.cu
                   -gencode=arch=compute_90,code=sm_90 ${mma_code})
  target_sources(atrous_sm90 PRIVATE src/cuda/sm90/narrow.cu)
endif()
