isobit_test(ops isobit_reference isobit_cpu isobit_gpu)

add_executable(ops_benchmark EXCLUDE_FROM_ALL benchmark/ops_benchmark.cpp rig.cpp)
target_include_directories(ops_benchmark PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(ops_benchmark PRIVATE isobit_cpu isobit_gpu)
