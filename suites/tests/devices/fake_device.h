#pragma once

#include <c10/core/Stream.h>

#include <vector>

// A two-device accelerator backed by LibTorch's CPU kernels. As with a GPU, host access to its
// memory segfaults, and an op throws if its tensors are on different devices.
namespace shardcheck::test {

inline constexpr c10::DeviceType fake_device_type = c10::kPrivateUse1;

c10::Stream get_current_stream();
/// Returns the stream of each host-device copy by this thread since the previous call.
std::vector<c10::Stream> drain_copy_streams();

}  // namespace shardcheck::test
