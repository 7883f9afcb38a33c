#include "launch/job/data_path.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>

namespace shardcheck::comm {
namespace {

OpSignature make_op_signature(const Op& op) {
  if (is_point_to_point(op.kind)) {
    return {.dtype = op.dtype};
  }
  return {op.kind, op.dtype, op.reduction, op.peer};
}

/// Splits the rank's operations into chunks for its peers, and assembles results from their chunks.
/// A chunk is used only if its signature and size match the operation that expects it.
class DirectExchange final : public DataPath {
 public:
  void begin_run() override { *this = DirectExchange(); }

  std::vector<DataChunk> handle_request(RankRequest& request) override {
    if (auto* enqueue = std::get_if<EnqueueRequest>(&request)) {
      return split_into_chunks(*enqueue);
    }
    if (const auto* join = std::get_if<JoinGroupRequest>(&request)) {
      groups_.push_back(*join);
    }
    pending_wait_count_ += std::holds_alternative<WaitRequest>(request) ? 1 : 0;
    return {};
  }

  void handle_chunk(DataChunk&& chunk) override {
    ChunkKey key = {chunk.channel, chunk.index};
    received_chunks_.emplace(std::move(key), std::move(chunk));
  }

  void handle_reply(EngineReply reply) override {
    --pending_wait_count_;
    for (const WorkResult& result : reply.results) {
      completed_work_ids_.insert(result.work_id);
    }
  }

  std::optional<EngineReply> try_complete_wait(const WaitRequest& wait) override {
    // A poll returns the scheduler's reply, so that the rank's control flow matches the trace.
    if (wait.mode == WaitMode::quiescence) {
      if (pending_wait_count_ > 0) {
        return std::nullopt;
      }
      if (!completed_work_ids_.contains(wait.work_id)) {
        return EngineReply();
      }
    }
    if (!std::ranges::all_of(work_items_.at(wait.work_id),
                             [&](const PendingReceive& receive) { return has_arrived(receive); })) {
      return std::nullopt;
    }
    return EngineReply{.results = {assemble_result(wait.work_id)}};
  }

 private:
  /// A channel, and a sequence number in it.
  using ChunkKey = std::pair<ChannelKey, int64_t>;

  struct PendingReceive {
    Op op;
    /// The chunks that `op` needs, in rank order.
    std::vector<ChunkKey> chunk_keys;
  };

  std::vector<DataChunk> split_into_chunks(EnqueueRequest& request) {
    const JoinGroupRequest& group = groups_.at(request.group);
    std::vector<DataChunk> chunks;
    std::vector<PendingReceive>& work_item = work_items_.emplace_back();
    for (Op& op : request.ops) {
      const bool is_collective = !is_point_to_point(op.kind);
      const std::vector<SharedBuffer> buffers = split_input(op);
      op.input = {};
      PendingReceive& receive = work_item.emplace_back(op);
      // A collective sends empty chunks too, so that it completes only after all ranks start it.
      for (int i = 0; i < std::ssize(buffers); ++i) {
        const int peer = is_collective ? i : op.peer;
        if (op.kind != OpKind::recv) {
          const ChannelKey channel = {group.key, group.member, peer, is_collective, op.tag};
          chunks.push_back({channel, send_counts_[channel]++, make_op_signature(op), buffers[i]});
        }
        if (op.kind != OpKind::send) {
          const ChannelKey channel = {group.key, peer, group.member, is_collective, op.tag};
          receive.chunk_keys.emplace_back(channel, receive_counts_[channel]++);
        }
      }
    }
    return chunks;
  }

  bool has_arrived(const PendingReceive& receive) const {
    const Op& op = receive.op;
    for (size_t i = 0; i < receive.chunk_keys.size(); ++i) {
      const auto chunk = received_chunks_.find(receive.chunk_keys[i]);
      if (chunk == received_chunks_.end() || chunk->second.signature != make_op_signature(op) ||
          chunk->second.bytes.size() != op.recv_counts[i] * c10::elementSize(op.dtype)) {
        return false;
      }
    }
    return true;
  }

  WorkResult assemble_result(int work_id) {
    WorkResult result = {.work_id = work_id};
    for (const PendingReceive& receive : std::exchange(work_items_[work_id], {})) {
      std::vector<SharedBuffer> buffers;
      buffers.reserve(receive.chunk_keys.size());
      for (const ChunkKey& key : receive.chunk_keys) {
        buffers.push_back(received_chunks_.extract(key).mapped().bytes);
      }
      result.outputs.push_back(combine_chunks(receive.op, buffers));
      if (receive.op.kind == OpKind::recv) {
        result.source = receive.op.peer;
      }
    }
    return result;
  }

  std::vector<JoinGroupRequest> groups_;
  std::vector<std::vector<PendingReceive>> work_items_;
  std::map<ChannelKey, int64_t> send_counts_;
  std::map<ChannelKey, int64_t> receive_counts_;
  std::map<ChunkKey, DataChunk> received_chunks_;
  /// The scheduler's view of this rank, which only polls use.
  int pending_wait_count_ = 0;
  std::set<int> completed_work_ids_;
};

/// The rank moves its data itself, so only the coordinator's replies pass through here.
class NativeDataPath final : public DataPath {
 public:
  explicit NativeDataPath(RunningJob job) : job_(std::move(job)) { recreate_groups(); }

  void begin_run() override { reply_.reset(); }
  void handle_reply(EngineReply reply) override { reply_ = std::move(reply); }
  std::optional<EngineReply> try_complete_wait(const WaitRequest& /*wait*/) override {
    return std::exchange(reply_, std::nullopt);
  }

  std::shared_ptr<NativeGroupCache> get_native_groups() const override { return groups_; }

  /// Leaks the groups, because Gloo's destructor would wait for their pending operations.
  void abort_groups() override {
    static std::mutex mutex;
    static auto* const leaked_groups = new std::vector<std::shared_ptr<NativeGroupCache>>;
    groups_->abort();
    const std::lock_guard lock(mutex);
    leaked_groups->push_back(groups_);
  }

  void recreate_groups() override {
    RunningJob job = job_;
    job.store = c10::make_intrusive<c10d::PrefixStore>(std::to_string(++generation_), job.store);
    groups_ = std::make_shared<NativeGroupCache>(std::move(job));
  }

 private:
  RunningJob job_;
  int generation_ = 0;
  std::shared_ptr<NativeGroupCache> groups_;
  std::optional<EngineReply> reply_;
};

}  // namespace

std::unique_ptr<DataPath> create_direct_exchange() {
  return std::make_unique<DirectExchange>();
}

std::unique_ptr<DataPath> create_native_data_path(RunningJob job) {
  return std::make_unique<NativeDataPath>(std::move(job));
}

}  // namespace shardcheck::comm
