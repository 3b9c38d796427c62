// Lets the emulator call a kernel of any signature. msl/compiler.py includes this header before the
// kernel's source.
#pragma once

#include "tests/gpu/metal/emulator/kernel.h"

// The linker defines these symbols at the start and the end of the kernel's library.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], _end[];

extern "C" void __emulator_check_alignment(emulator::Word address, emulator::Word alignment);

namespace emulator {

template <class T>
struct Argument {
  using Pointee = T;
  static T from(Word word) { return static_cast<T>(word); }
};

template <class T>
struct Argument<T*> {
  using Pointee = T;
  static T* from(Word word) { return reinterpret_cast<T*>(word); }
};

template <class T>
struct Argument<T&> {
  using Pointee = T;
  static T& from(Word word) { return *reinterpret_cast<T*>(word); }
};

template <class Signature, Signature* function>
struct Entry;

template <class... Parameters, void (*function)(Parameters...)>
struct Entry<void(Parameters...), function> {
  template <unsigned position>
  static constexpr Parameter parameter(const char* name, const char* attribute, unsigned index,
                                       const char* space) {
    using T = typename Argument<__type_pack_element<position, Parameters...>>::Pointee;
    return {name, attribute, index, space, sizeof(T), alignof(T), !__is_const(T)};
  }

  static constexpr Kernel describe(const char* name, unsigned max_threads,
                                   const Parameter* parameters) {
    constexpr unsigned count = sizeof...(Parameters);
    return {name,
            max_threads,
            parameters,
            count,
            __make_integer_seq<Call, unsigned, count>::run,
            __ehdr_start,
            _end};
  }

  template <class, unsigned... positions>
  struct Call {
    static void run(const Word* arguments) {
      function(Argument<Parameters>::from(arguments[positions])...);
    }
  };
};

template <class To, class From>
To aligned_cast(From pointer) {
  __emulator_check_alignment(Word(pointer), alignof(typename Argument<To>::Pointee));
  return reinterpret_cast<To>(pointer);
}

}  // namespace emulator

// Clang's alignment sanitizer misses copies of whole structs, which is how kernels load several
// elements at once. So alignment is checked at each reinterpret_cast instead. msl/check.py rejects
// every other way to change a pointer's type.
#define reinterpret_cast ::emulator::aligned_cast
