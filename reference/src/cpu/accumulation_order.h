#pragma once

#include <shardcheck/reference/problem.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <limits>

namespace shardcheck::cpu {

/// A block has accumulated its gradients for all keys before `key`.
struct alignas(64) BlockProgress {
  std::atomic<int64_t> key = 0;
};

/// Orders the additions of concurrent blocks to each key's gradients, so that results are
/// independent of the thread count.
///
/// A block waits only for the previous block. That suffices because key ranges are monotonic in the
/// query index: a key that two blocks share is also in the range of every block between them.
class AccumulationOrder {
 public:
  /// Imposes no order, for blocks that run sequentially.
  AccumulationOrder() = default;

  /// `previous` is null for the first block.
  AccumulationOrder(BlockProgress* progress, const BlockProgress* previous, KeyRange previous_keys,
                    int64_t thread_count)
      : progress_(progress),
        previous_(previous),
        previous_keys_(previous_keys),
        lag_key_count_((previous_keys.end - previous_keys.begin) / (2 * thread_count)) {}

  AccumulationOrder(const AccumulationOrder&) = delete;
  AccumulationOrder& operator=(const AccumulationOrder&) = delete;

  /// Unblocks the next block, even if this one throws.
  ~AccumulationOrder() { publish_progress(std::numeric_limits<int64_t>::max()); }

  void wait_for_keys(KeyRange keys) const {
    const int64_t end = std::min(keys.end, previous_keys_.end);
    if (previous_ == nullptr || std::max(keys.begin, previous_keys_.begin) >= end ||
        previous_->key >= end) {
      return;
    }
    const int64_t resume_key = std::min(end + lag_key_count_, previous_keys_.end);
    for (int64_t key = previous_->key; key < resume_key; key = previous_->key) {
      previous_->key.wait(key);
    }
  }

  void publish_progress(int64_t key) const {
    if (progress_ != nullptr) {
      progress_->key = key;
      progress_->key.notify_one();
    }
  }

 private:
  BlockProgress* progress_ = nullptr;
  const BlockProgress* previous_ = nullptr;
  KeyRange previous_keys_;
  /// A block that has to wait resumes only when the previous block is this many keys ahead.
  /// Otherwise it would wait again at every tile.
  int64_t lag_key_count_ = 0;
};

}  // namespace shardcheck::cpu
