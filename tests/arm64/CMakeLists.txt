# Builds the extension for arm64 Linux, and the CPU kernels' test driver from the same objects.
cmake_minimum_required(VERSION 3.26)
project(arm64 LANGUAGES CXX)

cmake_path(SET root NORMALIZE "${PROJECT_SOURCE_DIR}/../..")
add_subdirectory("${root}" package)

set(CMAKE_CXX_STANDARD 17)
add_executable(driver ../cpu/driver.cc)
target_include_directories(driver PRIVATE "${root}")
target_link_libraries(driver PRIVATE jmo_cpu jmo_core)
