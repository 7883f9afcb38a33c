#include "process_group/simulated_backend.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <format>
#include <thread>
#include <utility>

namespace shardcheck::comm {
namespace {

class SimulatedWork final : public c10d::Work {
 public:
  SimulatedWork(std::shared_ptr<Endpoint> endpoint, std::shared_ptr<PendingWork> work,
                Tensors result)
      : endpoint_(std::move(endpoint)), work_(std::move(work)), result_(std::move(result)) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    endpoint_->wait_work(*work_);
    return true;
  }
  void synchronize() override { endpoint_->wait_work(*work_); }
  void blockCurrentStream() override { endpoint_->wait_work(*work_); }
  bool isCompleted() override { return endpoint_->poll_work(*work_); }
  int sourceRank() const override { return work_->source; }
  Tensors result() override { return result_; }
  /// Breaks the reference cycle through PendingWork::on_never_waited.
  void release_resources() override {
    work_.reset();
    endpoint_.reset();
    result_.clear();
  }

  /// Blocks until completion: results arrive only on request, so nothing could complete the future
  /// later.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    endpoint_->wait_work(*work_);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(result_);
    return future;
  }

 private:
  std::shared_ptr<Endpoint> endpoint_;
  std::shared_ptr<PendingWork> work_;
  Tensors result_;
};

// A rank abandoned after a timeout may destroy its groups during process exit, after LibTorch's
// group registry has been destroyed.
std::atomic<bool> is_exiting = false;
std::atomic<int> unregistering_count = 0;

void stop_unregistering() {
  is_exiting = true;
  while (unregistering_count > 0) {
    std::this_thread::yield();
  }
}

}  // namespace

SimulatedBackend::SimulatedBackend(std::shared_ptr<Endpoint> endpoint, GroupHandle group)
    : c10d::Backend(group->member, group->key.members.size()),
      endpoint_(std::move(endpoint)),
      group_(std::move(group)),
      op_builder_{getRank(), getSize()} {
  if (NativeGroupCache* native_groups = endpoint_->get_native_groups()) {
    native_groups->get_backend(group_->key, group_->member);
  }
}

SimulatedBackend::~SimulatedBackend() {
  ++unregistering_count;
  if (!registered_name_.empty() && !is_exiting) {
    c10d::unregister_process_group(registered_name_);
  }
  --unregistering_count;
}

void SimulatedBackend::register_group(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  // LibTorch has one registry per process, which thread ranks and concurrent meshes share.
  static std::atomic<int64_t> registered_count = 0;
  registered_name_ = std::format("shardcheck_{}", registered_count++);
  group->setGroupName(registered_name_);
  group->setGroupDesc(group_->key.name);
  c10d::register_process_group(registered_name_, group);
  // Exit handlers run in reverse order, so this one runs before the registry's destructor.
  [[maybe_unused]] static const int installed = std::atexit(stop_unregistering);
}

c10::intrusive_ptr<SimulatedBackend> SimulatedBackend::create_subgroup(
    const std::vector<int>& members) {
  GroupHandle group = endpoint_->create_subgroup(members);
  if (!group) {
    return nullptr;
  }
  if (endpoint_->get_native_groups() != nullptr) {
    // Creating a native group blocks on all members. The barrier reports a missing member as a
    // deadlock instead of hanging.
    const OpBuilder builder = {group->member, static_cast<int>(members.size())};
    endpoint_->submit_ops(group, {builder.barrier()}, /*blocking=*/true);
  }
  return c10::make_intrusive<SimulatedBackend>(endpoint_, std::move(group));
}

c10::intrusive_ptr<c10d::Backend> SimulatedBackend::split(const c10::intrusive_ptr<c10d::Store>&,
                                                          const std::vector<int>& ranks,
                                                          const c10::intrusive_ptr<Options>&) {
  std::vector<int> members;
  for (const int rank : ranks) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < getSize(), "split: ranks must be in [0, ", getSize() - 1,
                      "], got ", rank);
    members.push_back(group_->key.members[rank]);
  }
  return create_subgroup(members);
}

c10::intrusive_ptr<c10d::Backend::Options> SimulatedBackend::getBackendOptions() {
  auto options = c10::make_intrusive<Options>(getBackendName());
  options->group_name = getGroupUid();
  for (const int member : group_->key.members) {
    options->global_ranks_in_group.push_back(member + endpoint_->get_first_rank());
  }
  return options;
}

SimulatedBackend::Work SimulatedBackend::submit_ops(std::vector<BoundOp> bound_ops, bool async,
                                                    Tensors result, NativeCall native_call) {
  ++op_count_;
  if (endpoint_->get_device_type() != c10::kCPU &&
      std::ranges::any_of(result, [](const at::Tensor& tensor) { return tensor.is_cpu(); })) {
    endpoint_->add_warning("NCCL would reject a CPU tensor.");
  }
  std::shared_ptr<PendingWork> pending_work =
      endpoint_->submit_ops(group_, std::move(bound_ops), !async, std::move(native_call));
  Work work = c10::make_intrusive<SimulatedWork>(endpoint_, pending_work, std::move(result));
  // A functional collective leaves its work in a registry until it is waited for.
  pending_work->on_never_waited = [weak_work = c10::weak_intrusive_ptr<c10d::Work>(work)] {
    if (const Work locked_work = weak_work.lock()) {
      c10d::unregister_work(locked_work);
    }
  };
  return work;
}

SimulatedBackend::Work SimulatedBackend::endCoalescing() {
  return c10::make_intrusive<SimulatedWork>(endpoint_, endpoint_->close_batch(group_), Tensors());
}

SimulatedBackend::Work SimulatedBackend::submit_point_to_point(BoundOp bound_op,
                                                               const Tensors& tensors,
                                                               NativeCall native_call) {
  if (!tensors[0].is_contiguous()) {
    endpoint_->add_warning(
        "A send or receive has a non-contiguous tensor. NCCL and the simulator transfer it in "
        "memory order, and Gloo would reject it.");
  }
  return submit_ops({std::move(bound_op)}, /*async=*/true, tensors, std::move(native_call));
}

SimulatedBackend::Work SimulatedBackend::allgather_coalesced(
    TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  endpoint_->add_warning("NCCL would reject allgather_coalesced.");
  std::vector<BoundOp> bound_ops;
  Tensors result;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Tensors gathered;
    for (const Tensors& rank_outputs : outputs) {
      TORCH_CHECK_VALUE(rank_outputs.size() == inputs.size(),
                        "allgather_coalesced needs an output from each rank for each input");
      gathered.push_back(rank_outputs[i]);
      result.push_back(rank_outputs[i]);
    }
    bound_ops.push_back(op_builder_.all_gather(gathered, inputs[i]));
  }
  return submit_ops(std::move(bound_ops), options.asyncOp, std::move(result),
                    make_native_call(&Backend::allgather_coalesced, outputs, inputs, options));
}

}  // namespace shardcheck::comm
