// Runs msl/cache.py, and loads what it builds.

#include <dlfcn.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "tests/gpu/metal/mock/library.h"

namespace metal_mock {
namespace {

// Unlike a pipe, it never fills up.
class MemoryFile {
 public:
  explicit MemoryFile(const std::string& text = "") : fd_(memfd_create("msl", MFD_CLOEXEC)) {
    if (pwrite(fd_, text.data(), text.size(), 0) != static_cast<ssize_t>(text.size())) {
      throw std::system_error(errno, std::generic_category());
    }
  }
  ~MemoryFile() { close(fd_); }

  int fd() const { return fd_; }

  std::string text() const {
    std::string text(lseek(fd_, 0, SEEK_END), '\0');
    text.resize(pread(fd_, text.data(), text.size(), 0));
    return text;
  }

 private:
  int fd_;
};

std::string run_compiler(const std::string& text) {
  const MemoryFile streams[] = {MemoryFile(text), MemoryFile(), MemoryFile()};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int i = 0; i < 3; ++i) posix_spawn_file_actions_adddup2(&actions, streams[i].fd(), i);
  posix_spawn_file_actions_addchdir_np(&actions, PROJECT_ROOT);
  const char* command[] = {PYTHON_EXECUTABLE, "-m", "tests.gpu.metal.msl.cache", nullptr};
  pid_t child;
  const int error =
      posix_spawn(&child, command[0], &actions, nullptr, const_cast<char**>(command), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error) throw std::system_error(error, std::generic_category(), command[0]);

  int status = -1;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (status != 0) throw std::runtime_error(streams[STDERR_FILENO].text());
  return streams[STDOUT_FILENO].text();
}

// Python loads libraries privately, but kernels must find emulator/hooks.cc in this one.
void publish_hooks() {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&publish_hooks), &self);
  dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
}

}  // namespace

const emulator::Kernel& compile(const std::string& text) {
  publish_hooks();
  void* library = dlopen(run_compiler(text).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  return *static_cast<const emulator::Kernel*>(dlsym(library, "emulator_kernel"));
}

}  // namespace metal_mock
