#pragma once

#include <dlfcn.h>
#include <link.h>

#include <cstring>

namespace shardcheck::comm {

/// The CUDA driver API, loaded with dlopen() so that nothing links against it.
class CudaDriverApi {
 public:
  enum LoadMode { if_loaded, if_installed };

  explicit CudaDriverApi(LoadMode mode)
      : library_(mode == if_installed || is_loaded() ? dlopen("libcuda.so.1", RTLD_LAZY)
                                                     : nullptr) {}

  /// Calls the driver function `name`, and returns whether it succeeded. The types of `arguments`
  /// must match its parameter types exactly.
  template <typename... Arguments>
  bool call_function(const char* name, Arguments... arguments) const {
    void* function = library_ == nullptr ? nullptr : dlsym(library_, name);
    return function != nullptr &&
           reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
  }

 private:
  /// Avoids RTLD_NOLOAD, which searches the file system if the library is not loaded.
  static bool is_loaded() {
    const auto is_driver = [](dl_phdr_info* library, size_t, void*) -> int {
      return std::strstr(library->dlpi_name, "/libcuda.so") != nullptr;
    };
    return dl_iterate_phdr(is_driver, nullptr) != 0;
  }

  void* library_;
};

}  // namespace shardcheck::comm
