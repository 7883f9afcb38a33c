#pragma once

#include <nccl.h>

#include <format>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

namespace shardcheck::nccl_sim {

struct Error : std::runtime_error {
  Error(ncclResult_t code, const std::string& message) : std::runtime_error(message), code(code) {}
  ncclResult_t code;
};

/// Throws Error with ncclInvalidArgument and the formatted `message` unless `condition` is true.
template <typename... Args>
void check_argument(bool condition, std::format_string<Args...> message, Args&&... args) {
  if (!condition) {
    throw Error(ncclInvalidArgument, std::format(message, std::forward<Args>(args)...));
  }
}

/// Throws Error with ncclInvalidUsage and the formatted `message` unless `condition` is true.
template <typename... Args>
void check_usage(bool condition, std::format_string<Args...> message, Args&&... args) {
  if (!condition) {
    throw Error(ncclInvalidUsage, std::format(message, std::forward<Args>(args)...));
  }
}

/// Runs `body` for the API function `name`, and converts an exception to a result code and a
/// message for ncclGetLastError.
ncclResult_t translate_exceptions(const char* name, const std::function<void()>& body);

}  // namespace shardcheck::nccl_sim
