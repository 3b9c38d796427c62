# Programs that run the CPU kernels and the GPU planner without Python. build.py configures this.
cmake_minimum_required(VERSION 3.26)
project(cpu_driver LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

cmake_path(SET root NORMALIZE "${PROJECT_SOURCE_DIR}/../..")
include_directories("${root}")
add_compile_options(-Wall -Wextra -Werror)
add_subdirectory("${root}/csrc/cpu" cpu)
if(WIDE_VECTORS)
  set_property(TARGET jmo_cpu_baseline PROPERTY COMPILE_DEFINITIONS JMO_ISA=baseline
                                                JMO_ISA_HEADER="tests/cpu/wide_vectors.h")
endif()

file(GLOB core CONFIGURE_DEPENDS "${root}/csrc/core/*.cc" "${root}/csrc/families/*.cc"
     "${root}/csrc/formula/*.cc")
add_library(core STATIC ${core})

add_executable(driver driver.cc)
target_link_libraries(driver PRIVATE jmo_cpu core)

# build.py configures before every build, so the embedded kernels are never stale.
execute_process(
  COMMAND "${CMAKE_COMMAND}" "-DOUTPUT=${PROJECT_BINARY_DIR}/generated/embedded_kernels.h"
          -P "${root}/cmake/embed_kernels.cmake"
  COMMAND_ERROR_IS_FATAL ANY)
file(GLOB planner CONFIGURE_DEPENDS "${root}/csrc/gpu/*.cc" "${root}/csrc/gpu/plan/*.cc")
add_executable(planner_load planner_load.cc ${planner})
target_include_directories(planner_load PRIVATE "${PROJECT_BINARY_DIR}/generated")
find_package(Threads REQUIRED)
target_link_libraries(planner_load PRIVATE core Threads::Threads)
