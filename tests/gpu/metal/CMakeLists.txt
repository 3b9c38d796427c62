# Builds the extension as a Mac would, but links the mock in place of Apple's frameworks. build.py
# configures this project with clang, because metal-cpp uses clang's blocks.
cmake_minimum_required(VERSION 3.26)
project(metal_mock LANGUAGES CXX ASM)

cmake_path(SET root NORMALIZE "${PROJECT_SOURCE_DIR}/../../..")
set(JMO_METAL_LIBRARY jmo_metal CACHE STRING "")
set(JMO_UNOPTIMIZED_KERNELS ON CACHE BOOL "")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
add_subdirectory("${root}" package)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories("${root}")
add_compile_options(-Wall -Wextra -Werror)

file(GLOB sources CONFIGURE_DEPENDS mock/*.cc mock/*.S emulator/*.cc emulator/*.S)
list(FILTER sources EXCLUDE REGEX "watch.cc$")
add_library(metal_mock SHARED ${sources})
target_compile_definitions(metal_mock PRIVATE
  "PROJECT_ROOT=\"${root}\"" "PYTHON_EXECUTABLE=\"${Python_EXECUTABLE}\"")
# The emulator tells one barrier from another by walking the frame pointers.
target_compile_options(metal_mock PRIVATE -fno-omit-frame-pointer)
target_link_options(metal_mock PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined)
target_link_libraries(metal_mock PRIVATE ${CMAKE_DL_LIBS})

file(GLOB runtime CONFIGURE_DEPENDS "${root}/csrc/gpu/metal/*.cc")
list(FILTER runtime EXCLUDE REGEX "unavailable.cc$")
add_library(jmo_metal STATIC ${runtime})
target_include_directories(jmo_metal SYSTEM PRIVATE
  "${JMO_METAL_CPP_DIR}" sdk/frameworks sdk/system)
target_compile_definitions(jmo_metal PRIVATE METALCPP_SYMBOL_VISIBILITY_HIDDEN)
# Dropping unused sections also drops metal-cpp's references to functions that the mock lacks.
target_compile_options(jmo_metal PRIVATE
  -O0 -fblocks -fvisibility=hidden -ffunction-sections -fdata-sections)
target_link_options(jmo_metal INTERFACE LINKER:--gc-sections)
target_link_libraries(jmo_metal PUBLIC jmo_core metal_mock)

# The FFI handlers call the wrapper in watch.cc in place of run_on_host.
target_sources(_jax_metal_ops PRIVATE mock/watch.cc)
set_source_files_properties("${root}/csrc/ffi/handlers.cc" TARGET_DIRECTORY _jax_metal_ops
  PROPERTIES COMPILE_DEFINITIONS run_on_host=watched_run_on_host)

# Most of this build's time would go on parsing the same headers for every file. So the mock and
# nanobind are each compiled as one file, and the package's own code gets precompiled headers.
set_target_properties(metal_mock nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set(standard_headers <algorithm> <cmath> <functional> <map> <memory> <mutex> <optional> <sstream>
                     <string> <variant> <vector>)
target_precompile_headers(jmo_core PRIVATE ${standard_headers})
target_precompile_headers(_jax_metal_ops REUSE_FROM jmo_core)
if(TARGET jmo_cpu_baseline)
  target_precompile_headers(jmo_cpu REUSE_FROM jmo_core)
  target_precompile_headers(jmo_cpu_baseline REUSE_FROM jmo_core)
endif()
target_precompile_headers(jmo_metal PRIVATE <Metal/Metal.hpp> ${standard_headers})
set_source_files_properties("${root}/csrc/gpu/metal/metal_cpp.cc"
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
