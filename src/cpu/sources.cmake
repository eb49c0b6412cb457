target_sources(atrous PRIVATE
  src/cpu/conv_job.cpp
  src/cpu/convolution.cpp
  src/cpu/direct_form.cpp
  src/cpu/dot_form.cpp
  src/cpu/fma_peak.cpp
  src/cpu/forward.cpp
  src/cpu/fourier_tree.cpp
  src/cpu/input_gradient.cpp
  src/cpu/instruction_sets.cpp
  src/cpu/kernels.cpp
  src/cpu/parallel.cpp
  src/cpu/scratch.cpp
  src/cpu/spectral_form.cpp
  src/cpu/spectral_plan.cpp
  src/cpu/spectral_weight_gradient.cpp
  src/cpu/staging.cpp
  src/cpu/statistics.cpp
  src/cpu/weight_gradient.cpp)

function(atrous_add_instruction_set name)
  set(source src/cpu/simd/${name}.cpp)
  target_sources(atrous PRIVATE ${source})
  set_property(SOURCE ${source} APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=off ${ARGN})
endfunction()

atrous_add_instruction_set(portable)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" ATROUS_X86_64)
if(ATROUS_X86_64)
  atrous_add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  atrous_add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  atrous_add_instruction_set(bf16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16)
endif()
