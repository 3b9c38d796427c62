# Writes the kernels' text into a C++ header. Metal cannot include local files from a source
# string, so the headers are joined here, in dependency order.
#
#   cmake -DKERNELS=<folder> -DOUTPUT=<header> -P embed_kernels.cmake

set(header "#pragma once\n\nnamespace jmo::embedded {\n")

function(embed name)
  set(text "")
  foreach(file IN LISTS ARGN)
    file(READ "${KERNELS}/${file}" content)
    string(REPLACE "#pragma once\n" "\n" content "${content}")
    string(APPEND text "#line 1 \"${file}\"\n${content}")
  endforeach()
  if(name STREQUAL kCudaEntry)
    # MSL's attributes mean nothing to NVRTC.
    string(REGEX REPLACE "\\[\\[[a-z_0-9()]+\\]\\]" "" text "${text}")
  endif()
  set(header "${header}inline constexpr char ${name}[] = R\"msl(${text})msl\";\n" PARENT_SCOPE)
endfunction()

embed(kMetalPrelude prelude/metal.h)
embed(kCudaPrelude prelude/cuda.h)
embed(kLibrary params.h fields.h elements.h collectives.h task.h tile.h rows.h columns.h stream.h
      reduce_operators.h exponential_operators.h reduce.h softmax_operators.h softmax.h
      settings.h fill.h fill_operators.h random_operators.h histogram.h sample.h)
embed(kMetalEntry entry.metal)
embed(kCudaEntry entry.metal prelude/cuda_entry.h)

file(WRITE "${OUTPUT}" "${header}}  // namespace jmo::embedded\n")
