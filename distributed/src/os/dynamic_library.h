#pragma once

#include <filesystem>
#include <string>

// Loads shared libraries on demand. They are never unloaded.
namespace shardcheck::comm {

/// Returns the path of the file `name` in the directory of the library that contains `address`.
std::filesystem::path get_sibling_library_path(const void* address, const std::string& name);

/// Returns the dlopen() handle of `path`. Throws std::invalid_argument with dlerror() on failure.
void* load_library(const std::filesystem::path& path);

/// Returns the function `symbol` from the module of `backend`, "mpi" or "nccl". Throws
/// std::invalid_argument with `install_hint` if this build does not have the module.
void* load_module_function(const std::string& backend, const char* symbol,
                           const char* install_hint);

}  // namespace shardcheck::comm
