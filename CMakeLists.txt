cmake_minimum_required(VERSION 3.24)
project(atrous VERSION 0.1.0 LANGUAGES CXX)

set(ATROUS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (when nvcc is found)")
option(ATROUS_TESTS "Build the C++ tests" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

add_library(atrous STATIC src/backends.cpp src/backward.cpp src/forward.cpp src/validate.cpp)
add_library(atrous::atrous ALIAS atrous)
target_compile_features(atrous PUBLIC cxx_std_20)
target_include_directories(atrous PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)

include(src/cpu/sources.cmake)
include(src/cuda/sources.cmake OPTIONAL)

if(ATROUS_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
