// Asks msl/server.py to compile kernels and to locate their faults, and loads what it builds.

#include <dlfcn.h>
#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <map>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <system_error>

#include "tests/gpu/metal/emulator/emulator.h"
#include "tests/gpu/metal/mock/library.h"

namespace metal_mock {
namespace {

// The connection to the server, which exits when this process does.
class Server {
 public:
  static Server& get() {
    static auto* instance = new Server;
    return *instance;
  }

  std::string ask(const char* function, const std::string& request) {
    std::fprintf(requests_, "%s %zu\n%s", function, request.size(), request.c_str());
    std::fflush(requests_);
    char status[8];
    size_t size = 0;
    if (std::fscanf(replies_, "%7s %zu%*c", status, &size) != 2) {
      throw std::runtime_error("msl/server.py has exited");
    }
    std::string reply(size, '\0');
    reply.resize(std::fread(reply.data(), 1, size, replies_));
    if (std::string(status) != "ok") throw std::runtime_error(reply);
    return reply;
  }

  std::mutex mutex;  // A caller holds this while it uses the server.
  std::map<const emulator::Kernel*, std::string> sources;

 private:
  Server() {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
      throw std::system_error(errno, std::generic_category(), "socketpair");
    }
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_addchdir_np(&actions, PROJECT_ROOT);
    const char* command[] = {PYTHON_EXECUTABLE, "-m", "tests.gpu.metal.msl.server", nullptr};
    const int error =
        posix_spawn(nullptr, command[0], &actions, nullptr, const_cast<char**>(command), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (error) throw std::system_error(error, std::generic_category(), command[0]);
    requests_ = fdopen(ends[0], "w");
    replies_ = fdopen(ends[0], "r");
  }

  FILE* requests_;
  FILE* replies_;
};

// Python loads libraries with RTLD_LOCAL, but kernels must find emulator/hooks.cc in this one.
void publish_hooks() {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&publish_hooks), &self);
  dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
}

}  // namespace

const emulator::Kernel& compile(const std::string& text) {
  publish_hooks();
  Server& server = Server::get();
  const std::lock_guard lock(server.mutex);
  void* library = dlopen(server.ask("build", text).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  const auto* kernel = static_cast<const emulator::Kernel*>(dlsym(library, "emulator_kernel"));
  server.sources[kernel] = text;
  return *kernel;
}

}  // namespace metal_mock

std::string emulator::source_lines(const Kernel& kernel, const std::vector<uintptr_t>& offsets) {
  metal_mock::Server& server = metal_mock::Server::get();
  const std::lock_guard lock(server.mutex);
  std::ostringstream request;
  for (uintptr_t offset : offsets) request << std::hex << offset << ' ';
  request << '\n' << server.sources.at(&kernel);
  try {
    return server.ask("locate", request.str());
  } catch (const std::runtime_error& failure) {
    return std::string("an unknown line (") + failure.what() + ")";
  }
}
