# Writes every file of kernels/ into a C++ header.
#
#   cmake -DOUTPUT=<header> -P embed_kernels.cmake

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
file(GLOB_RECURSE paths RELATIVE "${root}" "${root}/kernels/*.h" "${root}/kernels/*.metal")
foreach(path IN LISTS paths)
  file(READ "${root}/${path}" text)
  string(APPEND files "{\"${path}\", R\"msl(${text})msl\"},\n")
endforeach()

file(WRITE "${OUTPUT}" "#pragma once
namespace jmo::embedded {
struct File { const char* path; const char* text; };
inline constexpr File kFiles[] = {\n${files}};
}\n")
