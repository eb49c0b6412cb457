find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# find_spec locates PyTorch without the seconds that importing it takes.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_package OUTPUT_STRIP_TRAILING_WHITESPACE
  RESULT_VARIABLE torch_missing ERROR_QUIET)
if(torch_missing)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no PyTorch. Install torch 2.10 or later first.")
endif()

# Wheels keep the headers in the package. Conda keeps them in the environment's prefix.
find_path(torch_headers torch/csrc/stable/c/shim.h
          PATHS "${torch_package}/include" "${torch_package}/../../../../include"
          NO_DEFAULT_PATH NO_CACHE)
if(NOT torch_headers)
  message(FATAL_ERROR "atrous needs PyTorch 2.10 or later, but ${torch_package} is older.")
endif()
find_library(torch_cpu torch_cpu PATHS "${torch_package}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)

add_library(atrous_torch MODULE
  backward_ops.cpp call.cpp dropout_ops.cpp engine_ops.cpp forward_ops.cpp network_arguments.cpp
  network_cache.cpp network_ops.cpp query_ops.cpp tensors.cpp training_ops.cpp weight_norm_ops.cpp)
target_include_directories(atrous_torch PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_include_directories(atrous_torch SYSTEM PRIVATE "${torch_headers}")
target_compile_definitions(atrous_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(atrous_torch PRIVATE atrous::atrous "${torch_cpu}" ${CMAKE_DL_LIBS})
# Operators register themselves on load, so nothing is exported: not even the static CUDA runtime,
# which must not meet PyTorch's.
target_link_options(atrous_torch PRIVATE
                    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
# No run path: the library binds to whichever libtorch_cpu.so `import torch` has loaded.
set_target_properties(atrous_torch PROPERTIES CXX_VISIBILITY_PRESET hidden SKIP_BUILD_RPATH ON)
