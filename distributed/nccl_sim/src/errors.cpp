#include "errors.h"

#include "unsupported.h"

#include <array>
#include <format>
#include <new>
#include <print>

namespace shardcheck::nccl_sim {
namespace {

thread_local std::string last_error;

}  // namespace

ncclResult_t translate_exceptions(const char* name, const std::function<void()>& body) {
  const auto report_error = [&](ncclResult_t code, const char* message) {
    last_error = std::format("{}: {}", name, message);
    // Most programs print only ncclGetErrorString(), which omits the cause.
    std::print(stderr, "shardcheck: {}\n", last_error);
    return code;
  };
  try {
    body();
    return ncclSuccess;
  } catch (const Error& error) {
    return report_error(error.code, error.what());
  } catch (const std::invalid_argument& error) {
    return report_error(ncclInvalidArgument, error.what());
  } catch (const std::bad_alloc&) {
    return report_error(ncclSystemError, "out of host memory");
  } catch (const std::exception& error) {
    // The mesh's run has failed, and its report contains the cause.
    last_error = std::format("{}: {}", name, error.what());
    return ncclInvalidUsage;
  }
}

int reject_unsupported(const char* name) {
  return translate_exceptions(
      name, [] { throw Error(ncclInvalidUsage, "nccl_sim does not support this call"); });
}

}  // namespace shardcheck::nccl_sim

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  return shardcheck::nccl_sim::last_error.c_str();
}

const char* ncclGetErrorString(ncclResult_t result) {
  static constexpr std::array error_strings = {"no error",
                                               "unhandled cuda error",
                                               "unhandled system error",
                                               "internal error",
                                               "invalid argument",
                                               "invalid usage",
                                               "remote process exited or there was a network error",
                                               "NCCL operation in progress"};
  const auto index = static_cast<size_t>(result);
  return index < error_strings.size() ? error_strings[index] : "unknown result code";
}
