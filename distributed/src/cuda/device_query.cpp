#include "cuda/device_query.h"

#include "cuda/driver_api.h"
#include "os/child_process.h"
#include "os/dynamic_library.h"
#include "os/shared_memory.h"

#include <shardcheck/distributed/devices.h>

#include <ATen/Context.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <format>
#include <future>
#include <stdexcept>
#include <string_view>

namespace shardcheck {
namespace comm {
namespace {

struct DeviceList {
  int count = 0;
  std::array<int, 128> capabilities = {};
};

void query_devices(const CudaDriverApi& driver, DeviceList& devices) {
  constexpr int major_attribute = 75;
  constexpr int minor_attribute = 76;
  int count = 0;
  if (!driver.call_function("cuInit", 0U) || !driver.call_function("cuDeviceGetCount", &count)) {
    return;
  }
  devices.count = std::min<int>(count, devices.capabilities.size());
  for (int i = 0; i < devices.count; ++i) {
    int device = 0;
    int major = 0;
    int minor = 0;
    driver.call_function("cuDeviceGet", &device, i);
    driver.call_function("cuDeviceGetAttribute", &major, major_attribute, device);
    driver.call_function("cuDeviceGetAttribute", &minor, minor_attribute, device);
    devices.capabilities[i] = 10 * major + minor;
  }
}

std::vector<int> query_compute_capabilities() {
  const CudaDriverApi driver(CudaDriverApi::if_installed);
  const SharedObject<DeviceList> devices;
  if (int version = 0; is_cuda_initialized()) {
    query_devices(driver, *devices);
  } else if (driver.call_function("cuDriverGetVersion", &version)) {
    // The query initializes CUDA, after which forked ranks could not use it, so run it in a child.
    std::promise<void> child_exited;
    const ChildProcess child([&] { query_devices(driver, *devices); }, {},
                             [&] { child_exited.set_value(); });
    child_exited.get_future().wait();
  }
  return {devices->capabilities.begin(), devices->capabilities.begin() + devices->count};
}

std::optional<std::string> try_load_cuda_kernels() {
  const auto path = get_sibling_library_path(reinterpret_cast<const void*>(&at::globalContext),
                                             "libtorch_cuda.so");
  if (!std::filesystem::exists(path)) {
    return "needs a CUDA build of LibTorch";
  }
  load_library(path);
  if (!at::Context::hasCUDART()) {
    return "needs libtorch_cuda.so to be linked: LibTorch was already initialized without CUDA";
  }
  return std::nullopt;
}

std::optional<std::string> find_unmet_gpu_requirement(const GpuRequirements& requirements) {
  if (requirements.gpus <= 0) {
    return std::nullopt;
  }
  const std::vector<int>& capabilities = get_compute_capabilities();
  if (std::ssize(capabilities) < requirements.gpus) {
    return std::format("needs {}, and this machine has {}",
                       requirements.gpus == 1 ? "a GPU" : std::format("{} GPUs", requirements.gpus),
                       capabilities.empty() ? "none" : std::format("{}", capabilities.size()));
  }
  if (const int min_capability = std::ranges::min(capabilities);
      min_capability < std::round(10 * requirements.compute_capability)) {
    return std::format("needs compute capability {:.1f}, and a GPU here has {:.1f}",
                       requirements.compute_capability, min_capability / 10.0);
  }
  return load_cuda_kernels();
}

bool is_cuda_required() {
  const char* raw_value = std::getenv("SHARDCHECK_REQUIRE");
  const std::string_view value = raw_value == nullptr ? "" : raw_value;
  if (!value.empty() && value != "cuda") {
    throw std::invalid_argument(
        std::format("SHARDCHECK_REQUIRE must be empty or 'cuda', got '{}'", value));
  }
  return !value.empty();
}

}  // namespace

const std::vector<int>& get_compute_capabilities() {
  static const std::vector<int> capabilities = query_compute_capabilities();
  return capabilities;
}

const std::optional<std::string>& load_cuda_kernels() {
  static const std::optional<std::string> load_error = try_load_cuda_kernels();
  return load_error;
}

}  // namespace comm

std::optional<std::string> find_unmet_requirement(const GpuRequirements& requirements) {
  std::optional<std::string> reason = comm::find_unmet_gpu_requirement(requirements);
  if (comm::is_cuda_required() && reason) {
    throw std::invalid_argument("SHARDCHECK_REQUIRE=cuda forbids skipping this: it " + *reason);
  }
  return reason;
}

bool is_cuda_initialized() {
  int count = 0;
  return comm::CudaDriverApi(comm::CudaDriverApi::if_loaded)
      .call_function("cuDeviceGetCount", &count);
}

}  // namespace shardcheck
