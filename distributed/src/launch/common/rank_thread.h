#pragma once

#include "engine/protocol.h"
#include "process_group/native_groups.h"

#include <shardcheck/distributed/ranks.h>

#include <sched.h>

#include <functional>
#include <memory>
#include <thread>

namespace shardcheck::comm {

/// A rank on a dedicated thread, which persists across runs.
class RankThread {
 public:
  /// `on_request` is called on the rank's thread. It must keep alive whatever it uses, since an
  /// abandoned rank outlives this object.
  RankThread(std::shared_ptr<const RankFunction> function,
             std::function<void(RankRequest)> on_request,
             std::shared_ptr<NativeGroupCache> native_groups = nullptr);
  /// The rank must be idle or abandoned.
  ~RankThread();
  RankThread(const RankThread&) = delete;
  RankThread& operator=(const RankThread&) = delete;

  /// Wakes the rank on destruction. A caller that holds a lock which the rank needs keeps this
  /// object until it has released the lock.
  using DeferredNotify = std::shared_ptr<void>;
  DeferredNotify start_task(RankTask task);
  DeferredNotify send_reply(EngineReply reply);
  /// Cancels the current wait and every later wait of this run.
  void cancel();

  /// Pins the rank to `core`. `any_core` restores the affinity of the thread that created it.
  void set_cpu_affinity(int core);
  static constexpr int any_core = -1;

  /// Detaches the thread and gives it the lowest priority, because a thread cannot be killed
  /// safely. It unwinds and exits at its next communication call, if it makes one.
  void abandon();
  /// Returns whether the rank is permanently blocked because it ignored a cancellation.
  bool is_unresponsive() const;

 private:
  class Mailbox;
  std::shared_ptr<Mailbox> mailbox_;
  std::thread thread_;
  cpu_set_t initial_affinity_ = {};
  int core_ = any_core;
};

}  // namespace shardcheck::comm
