// Loads a shared library and looks up its functions.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace jmo::gpu::cuda {

// A shared library that stays loaded for the life of the process. CUDA is bound in this way so that
// building the package needs no toolkit, and importing it needs no driver.
class Library {
 public:
  explicit Library(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW)) {
    if (!handle_) throw std::runtime_error(dlerror());
  }

  // A symbol converts to the type of whichever function pointer it initialises.
  struct Symbol {
    void* address;

    template <typename Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol operator[](const char* name) const {
    if (void* address = dlsym(handle_, name)) return {address};
    throw std::runtime_error(std::string("the CUDA libraries are too old: they lack ") + name);
  }

 private:
  void* handle_;
};

}  // namespace jmo::gpu::cuda
