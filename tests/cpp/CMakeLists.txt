find_package(GTest REQUIRED)
find_package(Threads REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_executable(atrous_tests ${test_sources} ${support_sources}
                            ${PROJECT_SOURCE_DIR}/src/reference/graph.cpp
                            ${PROJECT_SOURCE_DIR}/src/reference/passes.cpp
                            ${PROJECT_SOURCE_DIR}/src/reference/reference.cpp)
target_include_directories(atrous_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(atrous_tests PRIVATE atrous::atrous GTest::gtest_main Threads::Threads)
add_test(NAME atrous_tests COMMAND atrous_tests)

if(ATROUS_X86_64 AND CMAKE_NM)
  add_test(NAME instruction_sets_share_no_code
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:atrous>" -P
                   ${CMAKE_CURRENT_SOURCE_DIR}/check_shared_code.cmake)
endif()
