#pragma once

#include "transport/serialization.h"

#include <exception>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

namespace shardcheck::comm {

/// A function's return value or exception message, in a form that can be sent to another process.
struct CallResult {
  enum class Status { returned, invalid_argument, other_error };
  Status status = Status::returned;
  std::string text;
};

inline void serialize(Archive& archive, CallResult& result) {
  serialize_fields(archive, result.status, result.text);
}

inline CallResult capture_result(const std::function<std::string()>& function) {
  using enum CallResult::Status;
  try {
    return {returned, function()};
  } catch (const std::invalid_argument& error) {
    return {invalid_argument, error.what()};
  } catch (const std::exception& error) {
    return {other_error, error.what()};
  } catch (...) {
    return {other_error, "The driver threw an exception that is not a std::exception."};
  }
}

/// Returns the captured value, or throws the captured message.
inline std::string unwrap_result(CallResult result) {
  if (result.status == CallResult::Status::invalid_argument) {
    throw std::invalid_argument(result.text);
  }
  if (result.status == CallResult::Status::other_error) {
    throw std::runtime_error(result.text);
  }
  return std::move(result.text);
}

}  // namespace shardcheck::comm
