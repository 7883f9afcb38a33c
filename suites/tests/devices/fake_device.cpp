#include "fake_device.h"

#include "../cuda_driver/fake_driver.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <cstring>

namespace shardcheck::test {
namespace {

using c10::Device;
using c10::Stream;
using fake_driver::toggle_address_space;

thread_local c10::DeviceIndex current_device_index = 0;
thread_local std::array<c10::StreamId, 2> current_stream_ids = {};
thread_local std::vector<Stream> copy_streams;

struct FakeDeviceGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return fake_device_type; }
  c10::DeviceIndex deviceCount() const noexcept override { return current_stream_ids.size(); }
  Device getDevice() const override { return {fake_device_type, current_device_index}; }
  void setDevice(Device device) const override { current_device_index = device.index(); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {fake_device_type, std::exchange(current_device_index, device.index())};
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, device, current_stream_ids.at(device.index()));
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> stream_count = 0;
    return Stream(Stream::UNSAFE, device, ++stream_count);
  }
  Stream exchangeStream(Stream s) const override {
    return Stream(Stream::UNSAFE, s.device(),
                  std::exchange(current_stream_ids.at(s.device_index()), s.id()));
  }
  // Operations are synchronous, so streams and events need no waits.
  void synchronizeStream(const Stream&) const override {}
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

struct FakeAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t byte_count) override {
    void* host = std::malloc(byte_count + 1);
    return {toggle_address_space(host), host, std::free, {fake_device_type, current_device_index}};
  }
  void copy_data(void* to, const void* from, size_t byte_count) const override {
    std::memcpy(toggle_address_space(to), toggle_address_space(from), byte_count);
  }
} allocator;

struct FakeHooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    static const at::Generator generator = at::detail::createCPUGenerator();
    return generator;
  }
};

at::Tensor allocate_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                            std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                            std::optional<Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device && device->has_index() ? device : std::nullopt);
  return at::detail::empty_strided_generic(sizes, strides, &allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

at::Tensor allocate_empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                          std::optional<at::Layout> layout, std::optional<Device> device,
                          std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  const at::Tensor meta = at::empty(sizes, at::kMeta, format);
  return allocate_strided(sizes, meta.strides(), dtype, layout, device, pinned);
}

at::Tensor view_on_host(const at::Tensor& x) {
  return x.is_cpu() ? x
                    : at::from_blob(toggle_address_space(x.data_ptr()), x.sizes(), x.strides(),
                                    x.scalar_type());
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool) {
  if (from.is_cpu() != to.is_cpu()) {
    copy_streams.push_back(get_current_stream());
  }
  if (to.numel() > 0) {
    view_on_host(to).copy_(view_on_host(from));
  }
  return to;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) {
    const at::Tensor resized = at::empty(from.sizes(), to.options());
    to.unsafeGetTensorImpl()->set_storage_keep_dtype(resized.storage());
    to.unsafeGetTensorImpl()->set_sizes_and_strides(resized.sizes(), resized.strides(), 0);
  }
  return copy_from(from, to, false);
}

const at::Tensor& resize_tensor(const at::Tensor& x, at::IntArrayRef sizes,
                                std::optional<at::MemoryFormat>) {
  if (x.sizes() != sizes) {
    TORCH_CHECK(x.numel() == 0, "The fake device resizes only empty tensors.");
    copy_from_and_resize(at::empty(sizes, x.scalar_type()), x);
  }
  return x;  // NOLINT(bugprone-return-const-ref-from-parameter): the signature is LibTorch's.
}

void run_cpu_fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<Device> device;
  const auto check_device = [&](const at::Tensor& x) {
    if (x.defined() && (!x.is_cpu() || x.dim() != 0)) {
      TORCH_CHECK(device.value_or(x.device()) == x.device(), op.schema().name(), " got tensors on ",
                  *device, " and ", x.device());
      device = x.device();
    }
  };
  for (const c10::IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (value.isTensor()) {
      check_device(value.toTensor());
    } else if (value.isTensorList()) {
      std::ranges::for_each(value.toTensorVector(), check_device);
    }
  }
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

const bool is_registered = [] {
  c10::register_privateuse1_backend("fake");
  at::RegisterPrivateUse1HooksInterface(new FakeHooks);
  c10::SetAllocator(fake_device_type, &allocator);
  return true;
}();

C10_REGISTER_GUARD_IMPL(PrivateUse1, FakeDeviceGuard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", allocate_empty);
  m.impl("empty_strided", allocate_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("resize_", resize_tensor);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<run_cpu_fallback>());
}

}  // namespace

Stream get_current_stream() {
  return FakeDeviceGuard().getStream({fake_device_type, current_device_index});
}

std::vector<Stream> drain_copy_streams() {
  return std::exchange(copy_streams, {});
}

}  // namespace shardcheck::test
