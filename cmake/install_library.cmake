include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/atrous)
get_target_property(links atrous LINK_LIBRARIES)
set(needs_cuda_runtime FALSE)
if(links MATCHES "CUDA::")
  set(needs_cuda_runtime TRUE)
endif()

install(TARGETS atrous EXPORT atrous-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/atrous TYPE INCLUDE)
install(EXPORT atrous-targets NAMESPACE atrous:: DESTINATION ${package_dir})

configure_file(cmake/atrous-config.cmake.in atrous-config.cmake @ONLY)
write_basic_package_version_file(atrous-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/atrous-config.cmake
  ${PROJECT_BINARY_DIR}/atrous-config-version.cmake DESTINATION ${package_dir})
