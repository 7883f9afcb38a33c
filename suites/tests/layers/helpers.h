#pragma once

#include <gmock/gmock.h>

#include <stdexcept>
#include <string>

namespace shardcheck {

/// Matches a callable that throws std::invalid_argument with `substring` in its message.
inline auto throws_with_message(const std::string& substring) {
  return testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(substring));
}

}  // namespace shardcheck
