#pragma once

#include "engine/protocol.h"
#include "process_group/native_groups.h"
#include "process_group/tensor_buffers.h"

#include <shardcheck/distributed/run.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardcheck::comm {

using GroupHandle = std::shared_ptr<const JoinGroupRequest>;

/// An operation, with the tensors that it reads and writes.
struct BoundOp {
  Op op;
  TensorBuffers inputs;
  TensorBuffers outputs;
  /// The PREMUL_SUM factor, applied to the inputs when they are sent.
  std::optional<double> premul_factor;
  /// The bytes that the inputs must contain until the wait, or std::nullopt if they may change.
  std::optional<SharedBuffer> input_snapshot;
};

/// Rank-side state of one work item. It stays pending until the rank calls `wait_work()`, even if
/// the engine has already completed it.
struct PendingWork {
  GroupHandle group;
  std::vector<BoundOp> bound_ops;
  bool batched = false;
  /// The work id, or -1 until the item is enqueued.
  int id = -1;
  std::optional<WorkResult> result;
  bool is_completed = false;
  int source = any_source;
  /// Called if the run ends while the item is pending.
  std::function<void()> on_never_waited;
  /// On a native backend: the calls to issue, and their work handles once issued.
  std::vector<NativeCall> native_calls;
  std::vector<NativeWork> native_works;
};

/// One rank's interface to the engine. It makes data races deterministic: outputs contain poison
/// until they are waited for, and inputs are checked for modification.
///
/// With `native_groups`, the native backend moves the data. An operation is issued there after the
/// engine has validated it, and waited for after the engine has matched it, so a mismatched
/// operation never reaches the native backend.
class Endpoint {
 public:
  explicit Endpoint(RankConnection& connection,
                    std::shared_ptr<NativeGroupCache> native_groups = nullptr)
      : connection_(&connection), native_groups_(std::move(native_groups)) {}

  void begin_run(const RankTask& task);
  void end_run(FinishRequest request);

  /// Enqueues `bound_ops` as one work item, and waits for it if `blocking`. If `group` has an open
  /// batch, only appends them to that batch.
  std::shared_ptr<PendingWork> submit_ops(const GroupHandle& group, std::vector<BoundOp> bound_ops,
                                          bool blocking, NativeCall native_call = {});
  void open_batch(const GroupHandle& group);
  std::shared_ptr<PendingWork> close_batch(const GroupHandle& group);

  void wait_work(PendingWork& work);
  /// Yields to the other ranks, then returns whether `work` has completed.
  bool poll_work(PendingWork& work);

  /// Discards the open batch of a front end that does its own batching. Called once on the rank's
  /// thread when the run ends. Returns the location if a batch was open: "between start() and
  /// end()".
  using RunEndCallback = std::optional<std::string> (*)();
  void set_run_end_callback(RunEndCallback callback) { run_end_callback_ = callback; }

  void add_warning(std::string_view text);

  int get_rank() const { return rank_; }
  int get_first_rank() const { return options_.first_rank; }
  c10::DeviceType get_device_type() const { return options_.device; }
  /// Returns null on the simulated backends.
  NativeGroupCache* get_native_groups() const { return native_groups_.get(); }
  /// Creates a group of the mesh ranks `members`. Returns null if this rank is not a member.
  GroupHandle create_subgroup(const std::vector<int>& members);

 private:
  bool check_usable();
  void enqueue_work(const std::shared_ptr<PendingWork>& work, bool blocking);
  void launch_native_calls(PendingWork& work);
  int get_group_id(const GroupHandle& group);
  bool is_ordered_after(const PendingWork& later, const PendingWork& earlier) const;
  void wait_for_dependencies(PendingWork& work);
  void check_races(const PendingWork& work);
  bool fetch_result(PendingWork& work, WaitMode mode);
  void complete_with_predecessors(PendingWork& work);
  void complete_work(PendingWork& work);
  std::optional<MisuseReport> find_modified_input(const PendingWork& work) const;
  void check_pending_work(std::optional<std::string> open_batch_location);
  /// Fails the run with RunStatus::misuse and throws. Catching the exception does not undo it.
  void fail_run(MisuseReport report);

  RankConnection* connection_;
  std::shared_ptr<NativeGroupCache> native_groups_;
  /// User code may call a rank's groups from several threads.
  std::recursive_mutex mutex_;
  bool running_ = false;
  int rank_ = 0;
  int world_size_ = 0;
  RunOptions options_;
  std::vector<GroupHandle> groups_;
  /// The number of groups created in this run for each member list.
  std::map<std::vector<int>, int> subgroup_counts_;
  std::map<GroupHandle, std::shared_ptr<PendingWork>> open_batches_;
  RunEndCallback run_end_callback_ = nullptr;
  int next_work_id_ = 0;
  std::map<int, std::shared_ptr<PendingWork>> pending_work_;
  std::vector<std::string> warnings_;
  std::optional<MisuseReport> misuse_;
  bool cancelled_ = false;
  int cancelled_call_count_ = 0;
};

/// Unwinds a rank whose code catches every std::exception and keeps communicating.
struct ForcedUnwind {};

}  // namespace shardcheck::comm
