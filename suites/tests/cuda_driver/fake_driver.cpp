#include "fake_driver.h"

#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <map>
#include <utility>

namespace {

constexpr int success = 0;
constexpr int not_initialized = 3;
constexpr int invalid_context = 201;

bool initialized = false;
std::array devices = {0, 1};
thread_local std::vector<int*> contexts;
thread_local std::vector<fake_driver::CopyRecord> copies;
/// As on a CUDA stream, a copy may be deferred until the stream is synchronized.
thread_local std::multimap<void*, std::function<void()>> queued_copies;

void* to_host_address(unsigned long long address) {
  void* pointer = std::bit_cast<void*>(address);
  return address >> 62 != 0 ? fake_driver::toggle_address_space(pointer) : pointer;
}

int write_result(int* result, int value) {
  *result = value;
  return initialized ? success : not_initialized;
}

}  // namespace

void fake_driver::set_initialized(bool initialized) {
  ::initialized = initialized;
}

std::vector<fake_driver::CopyRecord> fake_driver::take_copies() {
  return std::exchange(copies, {});
}

struct CUstream_st;

extern "C" {

int cuDriverGetVersion(int* version) {
  *version = 13000;
  return success;
}

int cuInit(unsigned /*flags*/) {
  initialized = true;
  return success;
}

int cuDeviceGetCount(int* count) {
  return write_result(count, devices.size());
}

int cuDeviceGet(int* device, int ordinal) {
  return write_result(device, ordinal);
}

int cuDeviceGetUuid_v2(unsigned char* uuid, int device) {
  uuid[15] = 0xa0 + device;
  return success;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  constexpr int major_attribute = 75;
  return write_result(value, (attribute == major_attribute ? 8 : 6) - device);
}

int cuCtxGetDevice(int* device) {
  return contexts.empty() ? invalid_context : write_result(device, *contexts.back());
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &devices.at(device);
  return success;
}

int cuDevicePrimaryCtxRelease_v2(int /*device*/) {
  return success;
}

int cuCtxPushCurrent_v2(void* context) {
  contexts.push_back(static_cast<int*>(context));
  return success;
}

int cuCtxPopCurrent_v2(void** context) {
  *context = contexts.back();
  contexts.pop_back();
  return success;
}

int cuMemcpyAsync(unsigned long long target, unsigned long long source, size_t byte_count,
                  CUstream_st* stream) {
  if (contexts.empty()) {
    return invalid_context;
  }
  queued_copies.emplace(stream, [=, device = *contexts.back()] {
    std::memcpy(to_host_address(target), to_host_address(source), byte_count);
    copies.push_back({device, stream});
  });
  return success;
}

int cuStreamSynchronize(CUstream_st* stream) {
  while (auto queued_copy = queued_copies.extract(stream)) {
    queued_copy.mapped()();
  }
  return success;
}

}  // extern "C"
