#include "os/dynamic_library.h"

#include <dlfcn.h>

#include <format>
#include <stdexcept>

namespace shardcheck::comm {

std::filesystem::path get_sibling_library_path(const void* address, const std::string& name) {
  Dl_info info = {};
  dladdr(address, &info);
  return std::filesystem::path(info.dli_fname).replace_filename(name);
}

void* load_library(const std::filesystem::path& path) {
  // RTLD_GLOBAL, because MPI's plugins resolve its symbols in the global scope.
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_GLOBAL);
  if (library == nullptr) {
    throw std::invalid_argument(std::format("Cannot load {}: {}", path.string(), dlerror()));
  }
  return library;
}

void* load_module_function(const std::string& backend, const char* symbol,
                           const char* install_hint) {
  static const char local_symbol = 0;
  const auto path =
      get_sibling_library_path(&local_symbol, std::format("libshardcheck_{}.so", backend));
  if (!std::filesystem::exists(path)) {
    throw std::invalid_argument(
        std::format("This build of shardcheck has no {} backend. {}", backend, install_hint));
  }
  return dlsym(load_library(path), symbol);
}

}  // namespace shardcheck::comm
