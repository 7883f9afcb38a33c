#include "process_group/endpoint.h"

#include <algorithm>
#include <exception>
#include <format>
#include <iterator>
#include <numeric>
#include <set>
#include <stdexcept>
#include <utility>

namespace shardcheck::comm {
namespace {

// After a failure every operation throws. The first throws are std::runtime_error, which passes
// safely through autograd and Python. Code that keeps calling gets ForcedUnwind, and is finally
// abandoned.
constexpr int max_standard_throws = 50;
constexpr int max_total_throws = 100;

std::string format_op(const BoundOp& bound_op, const PendingWork& work) {
  return format_op(bound_op.op, work.group->key.members);
}

/// Poisons the outputs of `bound_op`, and records a snapshot of its inputs after that.
void poison_and_snapshot(BoundOp& bound_op) {
  poison_buffers(bound_op.outputs);
  bound_op.input_snapshot = bound_op.op.input;
  if (!has_overlap(bound_op.inputs, bound_op.outputs)) {
    return;
  }
  if (bound_op.op.reduction == Reduction::none) {
    // An in-place operation never writes the rank's local chunk, so restore it: it may be read.
    write_buffers(bound_op.inputs, bound_op.op.input);
  } else {
    bound_op.input_snapshot = read_buffers(bound_op.inputs);
  }
}

/// Returns whether the output of an all-to-all overlaps the input that `member` sends to other
/// ranks. Its local chunk may be in place.
bool overwrites_input(const BoundOp& bound_op, int member) {
  const auto count_remote_elements = [&](const std::vector<int64_t>& counts) {
    return std::reduce(counts.begin(), counts.end()) - counts[member];
  };
  if (count_remote_elements(bound_op.op.send_counts) == 0 ||
      count_remote_elements(bound_op.op.recv_counts) == 0) {
    return false;
  }
  TensorBuffers remote_inputs = bound_op.inputs;
  if (remote_inputs.tensors.size() > 1) {
    remote_inputs.tensors.erase(remote_inputs.tensors.begin() + member);
  }
  return has_overlap(remote_inputs, bound_op.outputs);
}

bool writes_to_buffers(const PendingWork& work, const TensorBuffers& buffers) {
  return std::ranges::any_of(work.bound_ops, [&](const BoundOp& bound_op) {
    return has_overlap(bound_op.outputs, buffers);
  });
}

}  // namespace

void Endpoint::begin_run(const RankTask& task) {
  const std::lock_guard lock(mutex_);
  running_ = true;
  rank_ = task.rank;
  world_size_ = task.mesh.size();
  options_ = task.options;
  next_work_id_ = 0;
  cancelled_ = false;
  cancelled_call_count_ = 0;
}

void Endpoint::end_run(FinishRequest request) {
  const std::lock_guard lock(mutex_);
  std::optional<std::string> open_batch_location =
      run_end_callback_ ? std::exchange(run_end_callback_, nullptr)() : std::nullopt;
  if (request.status == RunStatus::completed && !cancelled_) {
    check_pending_work(std::move(open_batch_location));
  }
  if (misuse_) {
    request = {.status = RunStatus::misuse,
               .message = misuse_->message,
               .failure_kind = misuse_->failure_kind};
    misuse_.reset();
  }
  request.warnings = std::exchange(warnings_, {});
  for (const auto& [id, work] : std::exchange(pending_work_, {})) {
    for (NativeWork& native_work : std::exchange(work->native_works, {})) {
      native_groups_->retain_work(std::move(native_work));
    }
    work->bound_ops.clear();
    work->result.reset();
    work->is_completed = true;
    if (work->on_never_waited) {
      work->on_never_waited();
    }
  }
  open_batches_.clear();
  groups_.clear();
  subgroup_counts_.clear();
  running_ = false;
  connection_->send(std::move(request));
}

void Endpoint::check_pending_work(std::optional<std::string> open_batch_location) {
  if (!open_batches_.empty()) {
    open_batch_location = "between startCoalescing() and endCoalescing()";
  }
  if (open_batch_location) {
    misuse_ = MisuseReport{std::format("Rank {} returned {}.", rank_, *open_batch_location),
                           "open-batch:" + *open_batch_location};
  }
  for (const auto& [id, work] : pending_work_) {
    if (!misuse_) {
      misuse_ = find_modified_input(*work);
    }
    for (const BoundOp& bound_op : work->bound_ops) {
      add_warning(
          std::format("An asynchronous {} is never waited for{}.", to_string(bound_op.op.kind),
                      bound_op.outputs.tensors.empty() ? "" : ", so its output is never written"));
    }
  }
}

/// Throws if the run was cancelled. Returns false instead during stack unwinding, where a throw
/// from a destructor would terminate the process.
bool Endpoint::check_usable() {
  TORCH_CHECK(running_, "A process group of the mesh was used after its run had ended.");
  if (!cancelled_) {
    return true;
  }
  if (std::uncaught_exceptions() > 0) {
    return false;
  }
  if (++cancelled_call_count_ > max_total_throws) {
    connection_->abandon();
  }
  if (cancelled_call_count_ > max_standard_throws) {
    throw ForcedUnwind();
  }
  throw std::runtime_error(misuse_ ? misuse_->message : "The run has failed on another rank.");
}

int Endpoint::get_group_id(const GroupHandle& group) {
  const size_t group_id = std::ranges::find(groups_, group) - groups_.begin();
  if (group_id == groups_.size()) {
    const std::vector<int>& members = group->key.members;
    TORCH_CHECK(members[group->member] == rank_ && std::ranges::max(members) < world_size_,
                "This process group was created for a different mesh, in an earlier run.");
    groups_.push_back(group);
    connection_->send(*group);
  }
  return group_id;
}

std::shared_ptr<PendingWork> Endpoint::submit_ops(const GroupHandle& group,
                                                  std::vector<BoundOp> bound_ops, bool blocking,
                                                  NativeCall native_call) {
  const std::lock_guard lock(mutex_);
  const auto batch_entry = open_batches_.find(group);
  const bool is_batched = batch_entry != open_batches_.end();
  auto work = is_batched
                  ? batch_entry->second
                  : std::make_shared<PendingWork>(PendingWork{group, {}, bound_ops.size() > 1});
  std::ranges::move(bound_ops, std::back_inserter(work->bound_ops));
  if (native_call) {
    work->native_calls.push_back(std::move(native_call));
  }
  if (!is_batched) {
    enqueue_work(work, blocking);
  }
  return work;
}

GroupHandle Endpoint::create_subgroup(const std::vector<int>& members) {
  const std::lock_guard lock(mutex_);
  const std::set distinct_members(members.begin(), members.end());
  if (members.empty() || distinct_members.size() != members.size() ||
      *distinct_members.begin() < 0 || *distinct_members.rbegin() >= world_size_) {
    throw std::invalid_argument(
        std::format("A group's ranks must be distinct mesh ranks in [0, {}], got {}.",
                    world_size_ - 1, members));
  }
  const int member = std::ranges::find(members, rank_) - members.begin();
  if (member == std::ssize(members)) {
    return nullptr;
  }
  const std::string name = std::format("subgroup {}", ++subgroup_counts_[members]);
  return std::make_shared<const JoinGroupRequest>(JoinGroupRequest{{name, members}, member});
}

void Endpoint::open_batch(const GroupHandle& group) {
  const std::lock_guard lock(mutex_);
  auto batch = std::make_shared<PendingWork>(PendingWork{.group = group, .batched = true});
  const bool inserted = open_batches_.emplace(group, std::move(batch)).second;
  TORCH_CHECK(inserted, "startCoalescing() was called twice without endCoalescing().");
}

std::shared_ptr<PendingWork> Endpoint::close_batch(const GroupHandle& group) {
  const std::lock_guard lock(mutex_);
  const auto batch_entry = open_batches_.extract(group);
  TORCH_CHECK(!batch_entry.empty(), "endCoalescing() was called without startCoalescing().");
  enqueue_work(batch_entry.mapped(), /*blocking=*/false);
  return batch_entry.mapped();
}

void Endpoint::enqueue_work(const std::shared_ptr<PendingWork>& work, bool blocking) {
  // Remains true for an empty batch, and if the run has failed before the work is enqueued.
  work->is_completed = true;
  if (!check_usable() || work->bound_ops.empty()) {
    return;
  }
  check_races(*work);
  wait_for_dependencies(*work);
  if (cancelled_) {
    return;
  }
  EnqueueRequest request = {.group = get_group_id(work->group), .batched = work->batched};
  for (BoundOp& bound_op : work->bound_ops) {
    bound_op.op.input = native_groups_ ? SharedBuffer() : read_buffers(bound_op.inputs);
    request.ops.push_back(bound_op.op);
    if (bound_op.premul_factor && !native_groups_) {
      request.ops.back().input =
          scale_elements(bound_op.op.input, bound_op.op.dtype, *bound_op.premul_factor);
    }
  }
  for (BoundOp& bound_op : work->bound_ops) {
    if (!blocking && !native_groups_) {
      poison_and_snapshot(bound_op);
    }
    bound_op.op.input = {};
  }
  connection_->send(std::move(request));
  work->is_completed = false;
  work->id = next_work_id_++;
  pending_work_.emplace(work->id, work);
  launch_native_calls(*work);
  if (blocking) {
    wait_work(*work);
  }
}

void Endpoint::launch_native_calls(PendingWork& work) {
  if (work.native_calls.empty()) {
    return;
  }
  fetch_result(work, WaitMode::validation);
  if (!cancelled_) {
    work.native_works =
        issue_native_calls(*native_groups_->get_backend(work.group->key, work.group->member),
                           std::exchange(work.native_calls, {}));
  }
}

/// Returns whether `later` starts only after `earlier` has completed.
bool Endpoint::is_ordered_after(const PendingWork& later, const PendingWork& earlier) const {
  return options_.ordering == Ordering::strict && later.group == earlier.group;
}

/// Waits for the last earlier work that writes an input of `work`. Operations on one queue may
/// reuse each other's buffers without a wait between them.
void Endpoint::wait_for_dependencies(PendingWork& work) {
  std::shared_ptr<PendingWork> producer;
  for (const auto& [id, earlier] : pending_work_) {
    if (!is_ordered_after(work, *earlier)) {
      continue;
    }
    for (BoundOp& bound_op : earlier->bound_ops) {
      if (writes_to_buffers(work, bound_op.inputs)) {
        bound_op.input_snapshot.reset();
      }
    }
    if (std::ranges::any_of(work.bound_ops, [&](const BoundOp& bound_op) {
          return writes_to_buffers(*earlier, bound_op.inputs);
        })) {
      producer = earlier;
    }
  }
  if (producer) {
    wait_work(*producer);
  }
}

/// Fails the run if an operation writes a buffer that a concurrent one reads. The operations of a
/// batch are concurrent, as are the messages of an all-to-all.
void Endpoint::check_races(const PendingWork& work) {
  for (const BoundOp& reader : work.bound_ops) {
    if (reader.op.kind == OpKind::all_to_all && overwrites_input(reader, work.group->member)) {
      fail_run({std::format("Rank {} calls {} with an output that overlaps the input.", rank_,
                            format_op(reader, work)),
                make_failure_kind("input-overlap", reader.op)});
    }
    for (const BoundOp& writer : work.bound_ops) {
      if (&reader != &writer && has_overlap(reader.inputs, writer.outputs)) {
        fail_run({std::format("Rank {} receives into a buffer that the same batch sends.\n{}\n{}",
                              rank_, format_op(reader, work), format_op(writer, work)),
                  "batch-overlap"});
      }
    }
  }
}

void Endpoint::wait_work(PendingWork& work) {
  const std::lock_guard lock(mutex_);
  if (!work.is_completed && fetch_result(work, WaitMode::completion)) {
    complete_with_predecessors(work);
  }
}

bool Endpoint::poll_work(PendingWork& work) {
  const std::lock_guard lock(mutex_);
  if (!work.is_completed && fetch_result(work, WaitMode::quiescence)) {
    complete_with_predecessors(work);
  }
  return work.is_completed || cancelled_;
}

/// Requests the result of `work` from the scheduler, and returns whether it is available.
bool Endpoint::fetch_result(PendingWork& work, WaitMode mode) {
  TORCH_CHECK(work.id >= 0, "An operation in a batch was waited for before endCoalescing().");
  if (check_usable() && !work.result) {
    connection_->send(WaitRequest{work.id, mode});
    EngineReply reply = connection_->receive();
    cancelled_ = reply.cancelled;
    for (WorkResult& result : reply.results) {
      PendingWork& pending = *pending_work_.at(result.work_id);
      pending.result = std::move(result);
    }
  }
  return (!cancelled_ || check_usable()) && work.result.has_value();
}

/// Completes `work`, after the earlier work items whose completion it implies.
void Endpoint::complete_with_predecessors(PendingWork& work) {
  const int last_id = work.id;
  for (auto next = pending_work_.begin(); next != pending_work_.end() && next->first <= last_id;) {
    PendingWork& earlier = *next->second;
    if ((&earlier == &work || is_ordered_after(work, earlier)) &&
        fetch_result(earlier, WaitMode::completion)) {
      complete_work(earlier);
      next = pending_work_.erase(next);
    } else {
      ++next;
    }
  }
}

void Endpoint::complete_work(PendingWork& work) {
  if (std::optional<MisuseReport> report = find_modified_input(work)) {
    fail_run(std::move(*report));
  }
  for (const NativeWork& native_work : std::exchange(work.native_works, {})) {
    native_work->wait();
  }
  for (size_t i = 0; i < work.bound_ops.size() && !native_groups_; ++i) {
    write_buffers(work.bound_ops[i].outputs, work.result->outputs.at(i));
  }
  work.source = work.result->source;
  work.bound_ops.clear();
  work.result.reset();
  work.is_completed = true;
}

std::optional<MisuseReport> Endpoint::find_modified_input(const PendingWork& work) const {
  for (const BoundOp& bound_op : work.bound_ops) {
    if (bound_op.input_snapshot && !matches_bytes(bound_op.inputs, *bound_op.input_snapshot)) {
      return MisuseReport{
          std::format("Rank {} changed the send buffer of {} while it was in flight.\nWait for the "
                      "operation before writing to its input, or send a copy.",
                      rank_, format_op(bound_op, work)),
          make_failure_kind("input-modified", bound_op.op)};
    }
  }
  return std::nullopt;
}

void Endpoint::add_warning(std::string_view text) {
  const std::lock_guard lock(mutex_);
  if (!std::ranges::contains(warnings_, text)) {
    warnings_.emplace_back(text);
  }
}

void Endpoint::fail_run(MisuseReport report) {
  const std::lock_guard lock(mutex_);
  if (!cancelled_) {
    connection_->send(report);
    misuse_ = std::move(report);
    cancelled_ = true;
  }
  check_usable();
}

}  // namespace shardcheck::comm
