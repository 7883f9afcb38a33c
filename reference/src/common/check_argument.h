#pragma once

#include <format>
#include <stdexcept>
#include <utility>

namespace shardcheck::detail {

/// Throws std::invalid_argument unless `condition` holds. `message` has the form "<parameter> must
/// <constraint>, got <value>".
template <typename... Args>
void check_argument(bool condition, std::format_string<Args...> message, Args&&... args) {
  if (!condition) [[unlikely]] {
    throw std::invalid_argument(std::format(message, std::forward<Args>(args)...));
  }
}

}  // namespace shardcheck::detail
