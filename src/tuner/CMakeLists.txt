# The tuner of src/plan/costs.hpp. It is built only on request: see docs/kernels.md.
add_executable(atrous_time_plans time_plans.cpp)
target_include_directories(atrous_time_plans PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(atrous_time_plans PRIVATE atrous::atrous CUDA::cudart_static)

add_executable(atrous_fit_costs fit_costs.cpp)
target_include_directories(atrous_fit_costs PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)

add_custom_target(atrous_tuner DEPENDS atrous_time_plans atrous_fit_costs)
