# Builds the CPU kernels. The plans and traversals are compiled once, and the families of kernels
# once for each instruction set.
add_library(
  jmo_cpu STATIC
  attention/bias_plan.cc attention/function_plan.cc attention/gradient_plan.cc
  attention/gradient_walks.cc attention/plan.cc attention/planning.cc formula/schedule.cc
  isa/dispatch.cc line_traversal.cc pairwise/plan.cc parallel.cc plan.cc rearrange.cc runtime.cc
  tiles.cc top_k/plan.cc traversal.cc)

find_package(Threads REQUIRED)
target_link_libraries(jmo_cpu PUBLIC Threads::Threads)

# Compiles the families into the namespace `isa`, with the remaining arguments as compiler flags.
# The kernels are optimised in every build type, because they are many times slower unless
# everything in them is inlined.
function(jmo_add_instruction_set isa)
  add_library(
    jmo_cpu_${isa} OBJECT
    attention/backward.cc attention/dropout.cc attention/forward.cc attention/functions.cc
    attention/matrix.cc attention/rows.cc families.cc
    fill/fill.cc fill/random.cc formula/calls.cc formula/interpreter.cc
    pairwise/pairwise.cc reduce/floats.cc reduce/integers.cc reduce/statistics.cc sample/sample.cc
    simd/convert.cc simd/transpose.cc softmax/select.cc top_k/top_k.cc)
  target_compile_definitions(jmo_cpu_${isa} PRIVATE JMO_ISA=${isa}
                                                    JMO_ISA_HEADER="csrc/cpu/isa/${isa}.h")
  target_compile_options(jmo_cpu_${isa} PRIVATE $<IF:$<BOOL:${JMO_UNOPTIMIZED_KERNELS}>,-O0,-O2>
                                                -ftree-vectorize -ffp-contract=fast ${ARGN})
  # Clang's `flatten` goes only one call deep, and the calls that remain would halve the speed.
  if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
    target_compile_options(jmo_cpu_${isa} PRIVATE "SHELL:-mllvm -inline-threshold=10000")
  endif()
  target_sources(jmo_cpu PRIVATE $<TARGET_OBJECTS:jmo_cpu_${isa}>)
endfunction()

# The compiler is asked for the target, because CMAKE_SYSTEM_PROCESSOR can name the host in a build
# for another machine.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ cstddef JMO_TARGETS_X86_64)
check_cxx_symbol_exists(__aarch64__ cstddef JMO_TARGETS_ARM64)

if(JMO_TARGETS_ARM64)
  jmo_add_instruction_set(neon)
else()
  jmo_add_instruction_set(baseline)
endif()
if(JMO_TARGETS_X86_64 AND NOT JMO_UNOPTIMIZED_KERNELS)
  target_compile_definitions(jmo_cpu PRIVATE JMO_HAS_AVX)
  # GCC otherwise copies a struct of vectors in half-width moves, which stall the next full load.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
    set(moves_of_256 -mmove-max=256 -mstore-max=256)
    set(moves_of_512 -mmove-max=512 -mstore-max=512)
  endif()
  jmo_add_instruction_set(avx2 -mavx2 -mfma -mf16c ${moves_of_256})
  jmo_add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
                          -mprefer-vector-width=512 ${moves_of_512})
endif()
