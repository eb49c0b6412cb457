# Adds the passes' kernels to each back end that the `atrous` target has.
target_sources(atrous PRIVATE
  src/cpu/pass/derive.cpp
  src/cpu/pass/evaluator.cpp
  src/cpu/pass/kernels.cpp
  src/cpu/pass/measure.cpp
  src/pass_kernels.cpp)

# Compiles a folder's unit for each instruction set that the layer kernels have, with their flags.
function(add_simd_sources folder)
  foreach(name portable avx2 avx512)
    get_property(flags SOURCE src/cpu/simd/${name}.cpp PROPERTY COMPILE_OPTIONS)
    if(flags)
      target_sources(atrous PRIVATE ${folder}/${name}.cpp)
      set_property(SOURCE ${folder}/${name}.cpp PROPERTY COMPILE_OPTIONS ${flags})
    endif()
  endforeach()
endfunction()
add_simd_sources(src/cpu/pass)

# One unit serves both GPU back ends.
if(TARGET atrous_sm80)
  add_cuda_library(atrous_passes src/cuda/pass/kernels.cu
                   -gencode=arch=compute_90,code=sm_90 ${mma_code})
endif()
