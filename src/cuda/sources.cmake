# Adds the CUDA back ends to the `atrous` target, as ATROUS_CUDA asks.
if(NOT ATROUS_CUDA)
  return()
endif()

set(ATROUS_MMA_CODE "sm_80;compute_80" CACHE STRING
    "Machine code and PTX to embed for the mma.sync back end")
set(oldest_toolkit 12.3)

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(ATROUS_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
  if(ATROUS_NVCC)
    set(CMAKE_CUDA_COMPILER ${ATROUS_NVCC})
  elseif(ATROUS_CUDA STREQUAL "AUTO")
    message(STATUS "atrous: no nvcc found, building for the CPU only")
    return()
  else()
    message(FATAL_ERROR "ATROUS_CUDA is ON, but nvcc is not on PATH or under CUDA_HOME")
  endif()
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS oldest_toolkit)
  set(problem "atrous needs CUDA ${oldest_toolkit} or later, not ${CMAKE_CUDA_COMPILER_VERSION}")
  if(NOT ATROUS_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "${problem}")
  endif()
  message(WARNING "${problem}: building for the CPU only")
  return()
endif()
find_package(CUDAToolkit REQUIRED)

set(hopper_sources src/cuda/sm90/forward.cu src/cuda/sm90/kernels.cu)
set(mma_sources src/cuda/sm80/forward.cu src/cuda/sm80/kernels.cu)
target_sources(atrous PRIVATE src/cuda/find_kernels.cpp ${hopper_sources} ${mma_sources})
target_link_libraries(atrous PRIVATE CUDA::cudart_static)
target_compile_definitions(atrous PRIVATE
  ATROUS_CUDA_VERSION="${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR}")
set_target_properties(atrous PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None)

set(options --expt-relaxed-constexpr)
if(ATROUS_WERROR)
  list(APPEND options -Werror=all-warnings -Xptxas=--warn-on-spills,--warning-as-error)
  set_target_properties(atrous PROPERTIES
    CUDA_COMPILER_LAUNCHER ${CMAKE_CURRENT_LIST_DIR}/fail-on-ptxas-notes)
endif()
list(TRANSFORM ATROUS_MMA_CODE PREPEND -gencode=arch=compute_80,code= OUTPUT_VARIABLE mma_code)
set_source_files_properties(${mma_sources} PROPERTIES COMPILE_OPTIONS "${options};${mma_code}")
set_source_files_properties(${hopper_sources} PROPERTIES
  COMPILE_OPTIONS "${options};-gencode=arch=compute_90a,code=sm_90a")
