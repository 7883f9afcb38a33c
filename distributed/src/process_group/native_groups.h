#pragma once

#include "engine/state.h"

#include <shardcheck/distributed/job_ranks.h>

#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

namespace shardcheck::comm {

using NativeBackend = c10::intrusive_ptr<c10d::Backend>;
using NativeWork = c10::intrusive_ptr<c10d::Work>;
/// Issues one operation on a native backend.
using NativeCall = std::function<NativeWork(c10d::Backend&)>;

/// Issues `calls`, coalesced if there are several and `backend` supports coalescing.
std::vector<NativeWork> issue_native_calls(c10d::Backend& backend,
                                           std::span<const NativeCall> calls);

/// Caches one process's native backends, one per group, until a run fails.
class NativeGroupCache {
 public:
  /// `job.store` must not be used for any other keys.
  explicit NativeGroupCache(RunningJob job) : job_(std::move(job)) {}
  /// Shuts the backends down. Must not run after `abort()`.
  ~NativeGroupCache();

  c10::Device get_device() const { return job_.device; }

  /// Returns the backend of group `key`. The first call for a key blocks until all members call.
  NativeBackend get_backend(const GroupKey& key, int member);

  /// Retains `work`, which was never waited for in its run.
  void retain_work(NativeWork work);
  /// Waits for all retained work. Its run has completed, so all of it has been matched.
  void wait_pending_work();

  /// Aborts all backends and their pending operations. Thread-safe.
  void abort();

 private:
  RunningJob job_;
  std::mutex mutex_;
  std::map<GroupKey, NativeBackend> groups_;
  std::vector<NativeWork> pending_works_;
  bool aborted_ = false;
};

}  // namespace shardcheck::comm
