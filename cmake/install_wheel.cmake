if(TARGET atrous_torch)
  install(TARGETS atrous_torch LIBRARY DESTINATION atrous)
endif()

# `atrous export-model` assembles its file from these.
install(DIRECTORY include src DESTINATION atrous/_sources
  FILES_MATCHING PATTERN "*.hpp" PATTERN "*.cuh" PATTERN "*.cu" PATTERN validate.cpp
  PATTERN cpu EXCLUDE PATTERN reference EXCLUDE)
