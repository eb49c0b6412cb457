cmake_minimum_required(VERSION 3.24)
project(atrous_example LANGUAGES CXX)

find_package(atrous REQUIRED)
add_executable(atrous_example main.cpp)
target_link_libraries(atrous_example PRIVATE atrous::atrous)
add_executable(atrous_network_example network.cpp)
target_link_libraries(atrous_network_example PRIVATE atrous::atrous)
