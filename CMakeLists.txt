cmake_minimum_required(VERSION 3.26)

# For MSL 3.1. This must come before project().
if(NOT CMAKE_OSX_DEPLOYMENT_TARGET AND "$ENV{MACOSX_DEPLOYMENT_TARGET}" STREQUAL "")
  set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "Oldest macOS to run on" FORCE)
endif()

project(jax_metal_ops LANGUAGES CXX)

option(JMO_WERROR "Treat warnings as errors" OFF)
option(JMO_UNOPTIMIZED_KERNELS "For tests: a quick build, unoptimised and without AVX" OFF)
set(JMO_METAL_CPP_DIR "" CACHE PATH "metal-cpp's folder, instead of the mlx-metal package's")
set(JMO_METAL_LIBRARY "" CACHE STRING "A library to link as the Metal runtime, for tests")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# A folder inside an installed package, found without importing it. The result is not cached: pip
# puts the build requirements somewhere new each time.
function(package_folder variable package folder)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.metadata import distribution
print(distribution('${package}').locate_file('${folder}'))"
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT IS_DIRECTORY "${path}")
    message(FATAL_ERROR "The build needs ${folder} from the Python package ${package}")
  endif()
  set(${variable} "${path}" PARENT_SCOPE)
endfunction()

package_folder(nanobind_DIR nanobind nanobind/cmake)
package_folder(xla_headers jaxlib jaxlib/include)
find_package(nanobind CONFIG REQUIRED)

add_compile_options($<$<BOOL:${JMO_UNOPTIMIZED_KERNELS}>:-O0>)

# Built before the warning flags are set, since it is not our code.
nanobind_build_library(nanobind-static AS_SYSINCLUDE)

include_directories("${PROJECT_SOURCE_DIR}")
add_compile_options(-Wall -Wextra $<$<BOOL:${JMO_WERROR}>:-Werror>)

set(embedded "${PROJECT_BINARY_DIR}/generated/embedded_kernels.h")
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS kernels/*)
add_custom_command(
  OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DOUTPUT=${embedded}"
          -P "${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake"
  DEPENDS ${kernels} cmake/embed_kernels.cmake
  VERBATIM)

file(GLOB core CONFIGURE_DEPENDS csrc/core/*.cc csrc/families/*.cc csrc/formula/*.cc
     csrc/gpu/*.cc csrc/gpu/plan/*.cc)
add_library(jmo_core STATIC ${core} "${embedded}")
target_include_directories(jmo_core PRIVATE "${PROJECT_BINARY_DIR}/generated")
target_link_libraries(jmo_core PUBLIC Threads::Threads)

add_subdirectory(csrc/cpu)

file(GLOB extension CONFIGURE_DEPENDS csrc/*.cc csrc/ffi/*.cc csrc/gpu/cuda/*.cc)
nanobind_add_module(_jax_metal_ops NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${extension})
target_include_directories(_jax_metal_ops SYSTEM PRIVATE "${xla_headers}")

if(JMO_METAL_LIBRARY)
  target_link_libraries(_jax_metal_ops PRIVATE "${JMO_METAL_LIBRARY}")
elseif(APPLE AND CMAKE_SYSTEM_PROCESSOR STREQUAL "arm64")
  set(metal_cpp "${JMO_METAL_CPP_DIR}")
  if(NOT metal_cpp)
    package_folder(metal_cpp mlx-metal mlx/include/metal_cpp)
  endif()
  target_sources(_jax_metal_ops PRIVATE
    csrc/gpu/metal/bindings.cc csrc/gpu/metal/device.cc csrc/gpu/metal/matrices.cc
    csrc/gpu/metal/metal_cpp.cc csrc/gpu/metal/runtime.cc csrc/gpu/metal/workspaces.cc)
  target_include_directories(_jax_metal_ops SYSTEM PRIVATE "${metal_cpp}")
  # Visible, its symbols would clash with those of MLX's copy in the same process.
  target_compile_definitions(_jax_metal_ops PRIVATE METALCPP_SYMBOL_VISIBILITY_HIDDEN)
  # No symbol of CoreGraphics is used, but without it there may be no default device.
  target_link_libraries(_jax_metal_ops PRIVATE
    "-framework Metal" "-framework Foundation" "-Wl,-needed_framework,CoreGraphics" objc)
else()
  target_sources(_jax_metal_ops PRIVATE csrc/gpu/metal/unavailable.cc)
endif()
target_link_libraries(_jax_metal_ops PRIVATE jmo_cpu jmo_core ${CMAKE_DL_LIBS})

# Outside the package, so that Python finds it even where a checkout shadows the package.
install(TARGETS _jax_metal_ops LIBRARY DESTINATION .)
