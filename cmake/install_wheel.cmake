set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME wheel)
install(TARGETS atrous_torch LIBRARY DESTINATION atrous)

# `atrous export-model` assembles its file from these.
install(DIRECTORY include src DESTINATION atrous/_sources
  FILES_MATCHING PATTERN "*.hpp" PATTERN "*.cuh" PATTERN "*.cu"
  PATTERN validate.cpp PATTERN planner.cpp
  PATTERN cpu EXCLUDE PATTERN "engine*" EXCLUDE PATTERN reference EXCLUDE PATTERN tuner EXCLUDE)
