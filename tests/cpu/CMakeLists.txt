isobit_test(cpu isobit_cpu)

find_package(hwy CONFIG REQUIRED)
add_executable(cpu_limits EXCLUDE_FROM_ALL benchmark/cpu_limits.cpp)
target_compile_options(cpu_limits PRIVATE -march=native)
target_link_libraries(cpu_limits PRIVATE isobit_cpu hwy::hwy)
