# Adds frozen networks to the `atrous` target, and their kernels to each back end that it has.
target_sources(atrous PRIVATE
  src/cpu/engine_kernels.cpp
  src/engine.cpp
  src/engine/batch.cpp
  src/engine/cover.cpp
  src/engine/disk.cpp
  src/engine/file.cpp
  src/engine/frozen.cpp
  src/engine/geometry.cpp
  src/engine/header.cpp
  src/engine/model.cpp
  src/engine/progress.cpp
  src/engine/segments.cpp
  src/engine/streamer.cpp
  src/engine/substitute.cpp
  src/engine_kernels.cpp)

include(cmake/json.cmake)
# The JSON library takes far longer to optimise than to read a header.
set_source_files_properties(src/engine/header.cpp PROPERTIES
  COMPILE_OPTIONS "-Og;-isystem;${json_headers}")

foreach(folder sm80 sm90)
  if(TARGET atrous_${folder})
    target_sources(atrous_${folder} PRIVATE src/cuda/${folder}/engine.cu)
  endif()
endforeach()
