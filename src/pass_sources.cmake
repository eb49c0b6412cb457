# Adds the passes' kernels to each back end that the `atrous` target has.
target_sources(atrous PRIVATE
  src/cpu/pass/derive.cpp
  src/cpu/pass/evaluator.cpp
  src/cpu/pass/kernels.cpp
  src/cpu/pass/measure.cpp
  src/pass_kernels.cpp)

foreach(name portable avx2 avx512)
  get_property(flags SOURCE src/cpu/simd/${name}.cpp PROPERTY COMPILE_OPTIONS)
  if(flags)
    target_sources(atrous PRIVATE src/cpu/pass/${name}.cpp)
    set_property(SOURCE src/cpu/pass/${name}.cpp PROPERTY COMPILE_OPTIONS ${flags})
  endif()
endforeach()

# One unit serves both GPU back ends.
if(TARGET atrous_sm80)
  add_cuda_library(atrous_passes src/cuda/pass/kernels.cu
                   -gencode=arch=compute_90,code=sm_90 ${mma_code})
endif()
