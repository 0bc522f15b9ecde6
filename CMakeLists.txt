cmake_minimum_required(VERSION 3.25)
project(isobit VERSION 0.1.0 LANGUAGES CXX)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(has_nvcc ON)
endif()
option(ISOBIT_CUDA "Build the CUDA back end" ${has_nvcc})
option(ISOBIT_TESTS "Build the C++ tests" ON)
option(ISOBIT_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${ISOBIT_WERROR})
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# A multiply-add that the compiler fuses in one instantiation and not in another would break the same-bits promise.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")
# The environment's libraries need the newer C++ runtime beside them, which is found at run time.
add_link_options(LINKER:--allow-shlib-undefined)

if(ISOBIT_CUDA)
  # The local GPU if there is one; otherwise Hopper, and portable code for every other GPU.
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE local ERROR_QUIET)
  set(architectures "80;90a-real")
  if(local MATCHES "^([89]|1[0-9])\\.([0-9])")
    string(REPLACE "90" "90a" architectures "${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "The GPUs to build for")
  enable_language(CUDA)
  set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")
endif()

include(cmake/layers.cmake)
find_package(Threads REQUIRED)

foreach(layer base formats ops backend/reference backend/cpu backend/gpu checkpoint text models scheduler engine server
        server/page cli)
  if(EXISTS ${PROJECT_SOURCE_DIR}/src/${layer}/CMakeLists.txt)
    add_subdirectory(src/${layer})
  endif()
endforeach()

if(ISOBIT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
