#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace shardcheck::detail {

/// Returns the thread count to use for `multiply_adds` of work: at most at::get_num_threads().
int64_t choose_thread_count(double multiply_adds);

/// Runs function(0) to function(count - 1) on up to `thread_count` threads, including the caller's,
/// and rethrows the first exception. Items start in order, so one may wait for an earlier one.
///
/// Thread-safe, and safe in a forked child. at::parallel_for is not: GNU OpenMP hangs in a child if
/// the parent has used it.
void parallel_for(int64_t count, int64_t thread_count, c10::function_ref<void(int64_t)> function);

/// Parallelizes memory-bound work: calls copy_chunk(begin, end) on ranges of `count` items, each of
/// `item_bytes` bytes.
void parallel_copy(int64_t count, int64_t item_bytes,
                   c10::function_ref<void(int64_t, int64_t)> copy_chunk);

}  // namespace shardcheck::detail
