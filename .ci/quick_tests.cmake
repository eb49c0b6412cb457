# For the sanitizers' build. The tests' own files are slow to optimise, and do little of the work.
file(GLOB test_files ${PROJECT_SOURCE_DIR}/tests/cpp/*_test.cpp)
cmake_language(DEFER CALL set_property SOURCE ${test_files} TARGET_DIRECTORY atrous_tests
               APPEND PROPERTY COMPILE_OPTIONS -Og)
