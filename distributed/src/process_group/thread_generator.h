#pragma once

#include <ATen/core/Generator.h>

namespace shardcheck::comm {

/// Enables `set_thread_generator` in this process and in its later forks. Threads that never call
/// `set_thread_generator` are unaffected.
void enable_thread_generators();

/// Substitutes `generator` for LibTorch's default CPU generator on this thread: in random ops,
/// `manual_seed`, and saving and restoring the state. Null restores the default.
void set_thread_generator(at::Generator* generator);

}  // namespace shardcheck::comm
