find_package(CLI11 CONFIG REQUIRED)
isobit_layer(cli PUBLIC isobit_server PRIVATE CLI11::CLI11)
# It runs once, and optimizing CLI11 would double the time to compile it.
set_source_files_properties(arguments.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(isobit main.cpp)
target_link_libraries(isobit PRIVATE isobit_cli)
