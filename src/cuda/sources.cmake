# Adds the CUDA back ends to the `atrous` target, as ATROUS_CUDA asks.

# Their planner needs no toolkit, so every build can test it.
target_sources(atrous PRIVATE src/plan/planner.cpp)

include(${CMAKE_CURRENT_LIST_DIR}/find_toolkit.cmake)
if(cuda_obstacle)
  set_property(SOURCE src/backends.cpp APPEND PROPERTY COMPILE_DEFINITIONS
               "ATROUS_CUDA_OBSTACLE=\"${cuda_obstacle}\"")
  return()
endif()

# A driver that is older than the toolkit cannot load its PTX, so Blackwell gets machine code.
# There the statistics kernel spills 8 bytes, which ATROUS_WERROR would refuse.
set(default_code sm_80 compute_80)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8 AND NOT ATROUS_WERROR)
  list(APPEND default_code sm_100 sm_120)
endif()
set(ATROUS_MMA_CODE "${default_code}" CACHE STRING
    "Machine code and PTX to embed for the mma.sync back end")
find_package(CUDAToolkit REQUIRED)

target_sources(atrous PRIVATE src/cuda/find_kernels.cpp src/cuda/launch_graph.cpp)
target_link_libraries(atrous PRIVATE CUDA::cudart_static)
# The Makefile generator asks for this of any target that holds CUDA objects.
set_target_properties(atrous PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_definitions(atrous PRIVATE
  ATROUS_CUDA_VERSION="${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR}")

# CMake knows this flag only from 3.25.2.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

function(add_cuda_library target sources)
  add_library(${target} OBJECT ${sources})
  target_include_directories(${target} PRIVATE include src)
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr ${ARGN})
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20)
  if(ATROUS_WERROR)
    target_compile_options(${target} PRIVATE
      -Werror=all-warnings -Xptxas=--warn-on-spills,--warning-as-error)
    set_target_properties(${target} PROPERTIES
      CUDA_COMPILER_LAUNCHER ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fail-on-ptxas-notes)
  endif()
  target_sources(atrous PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

function(add_cuda_backend folder)
  add_cuda_library(atrous_${folder} "src/cuda/${folder}/forward.cu;src/cuda/${folder}/kernels.cu"
                   ${ARGN})
endfunction()

list(TRANSFORM ATROUS_MMA_CODE PREPEND -gencode=arch=compute_80,code= OUTPUT_VARIABLE mma_code)
add_cuda_backend(sm90 -gencode=arch=compute_90a,code=sm_90a)
target_sources(atrous_sm90 PRIVATE src/cuda/sm90/measuring_forward.cu)
add_cuda_backend(sm80 ${mma_code})
add_cuda_library(atrous_short_rows src/cuda/short_rows/kernels.cu
                 -gencode=arch=compute_90,code=sm_90 ${mma_code})

add_subdirectory(src/tuner EXCLUDE_FROM_ALL)
