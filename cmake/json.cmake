# Sets `json_headers` to a folder that holds nlohmann/json.hpp. Only the build needs it.

# The system's copy, or the one that pip installs for a build from pyproject.toml.
find_path(json_found nlohmann/json.hpp PATH_SUFFIXES nlohmann_json/include NO_CACHE)

if(NOT json_found)
  message(STATUS "atrous: fetching nlohmann/json. To build offline, install nlohmann-json3-dev")
  include(FetchContent)
  FetchContent_Declare(atrous_json
    URL https://github.com/nlohmann/json/releases/download/v3.12.0/json.tar.xz
    URL_HASH SHA256=42f6e95cad6ec532fd372391373363b62a14af6d771056dbfc86160e6dfff7aa
    DOWNLOAD_EXTRACT_TIMESTAMP TRUE
    SOURCE_SUBDIR headers-only)
  FetchContent_MakeAvailable(atrous_json)
  set(json_found ${atrous_json_SOURCE_DIR}/include)
endif()

# The folder's other headers stay out of sight: they may belong to another compiler's C library.
set(json_headers ${PROJECT_BINARY_DIR}/json)
file(MAKE_DIRECTORY ${json_headers})
file(CREATE_LINK ${json_found}/nlohmann ${json_headers}/nlohmann SYMBOLIC)
