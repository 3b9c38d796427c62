#include "tests/gpu/metal/emulator/backtrace.h"

#include <dlfcn.h>

#include <cstdio>
#include <memory>
#include <sstream>

namespace emulator {

std::string name_calls(const Kernel& kernel, const std::vector<uintptr_t>& return_addresses) {
  Dl_info library;
  if (!dladdr(kernel.image_begin, &library)) return "";

  std::ostringstream command;
  command << "addr2line </dev/null --basenames -e '" << library.dli_fname << "'" << std::hex;
  const auto begin = reinterpret_cast<uintptr_t>(kernel.image_begin);
  const auto end = reinterpret_cast<uintptr_t>(kernel.image_end);
  for (uintptr_t address : return_addresses) {
    if (begin < address && address < end) command << ' ' << address - begin - 1;
  }
  const std::unique_ptr<FILE, int (*)(FILE*)> places(popen(command.str().c_str(), "r"), pclose);

  std::string names;
  for (char place[256]; places && std::fscanf(places.get(), " %255s%*[^\n]", place) == 1;) {
    names += (names.empty() ? " " : ", from ") + std::string(place);
  }
  return names;
}

}  // namespace emulator
