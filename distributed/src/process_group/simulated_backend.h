#pragma once

#include "process_group/endpoint.h"
#include "process_group/op_builder.h"

#include <torch/headeronly/version.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

namespace shardcheck::comm {

/// One rank's c10d backend for one group. Where LibTorch has two names for an operation, this
/// overrides the older one: every supported version has it, and the newer one forwards to it.
class SimulatedBackend final : public c10d::Backend {
 public:
  using Work = c10::intrusive_ptr<c10d::Work>;
  using TensorLists = std::vector<Tensors>;

  SimulatedBackend(std::shared_ptr<Endpoint> endpoint, GroupHandle group);
  ~SimulatedBackend() override;

  /// Creates a backend for the mesh ranks `members`. Returns null if this rank is not a member.
  c10::intrusive_ptr<SimulatedBackend> create_subgroup(const std::vector<int>& members);
  const std::shared_ptr<Endpoint>& get_endpoint() const { return endpoint_; }
  const GroupHandle& get_group() const { return group_; }
  /// Registers `group`, which uses this backend, under a unique name for functional collectives.
  void register_group(const c10::intrusive_ptr<c10d::ProcessGroup>& group);

  const std::string getBackendName() const override { return "shardcheck"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return op_count_; }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { endpoint_->open_batch(group_); }
  Work endCoalescing() override;

  Work send(Tensors& tensors, int destination, int tag) override {
    return submit_point_to_point(
        op_builder_.point_to_point(OpKind::send, get_single(tensors), destination, tag), tensors,
        make_native_call(&Backend::send, tensors, destination, tag));
  }

  Work recv(Tensors& tensors, int source, int tag) override {
    return submit_point_to_point(
        op_builder_.point_to_point(OpKind::recv, get_single(tensors), source, tag), tensors,
        make_native_call(&Backend::recv, tensors, source, tag));
  }

  Work recvAnysource(Tensors& tensors, int tag) override {
    BoundOp bound_op =
        op_builder_.point_to_point(OpKind::recv, get_single(tensors), getRank(), tag);
    bound_op.op.peer = any_source;
    return submit_point_to_point(std::move(bound_op), tensors,
                                 make_native_call(&Backend::recvAnysource, tensors, tag));
  }

  Work barrier(const c10d::BarrierOptions& options) override {
    return submit_ops({op_builder_.barrier()}, options.asyncOp, {},
                      make_native_call(&Backend::barrier, options));
  }

  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return submit_ops({op_builder_.broadcast(get_single(tensors), options.rootRank)},
                      options.asyncOp, tensors,
                      make_native_call(&Backend::broadcast, tensors, options));
  }

  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return submit_ops({op_builder_.all_reduce(get_single(tensors), options.reduceOp)},
                      options.asyncOp, tensors,
                      make_native_call(&Backend::allreduce, tensors, options));
  }

  Work allreduce_coalesced(Tensors& tensors,
                           const c10d::AllreduceCoalescedOptions& options) override {
    const auto build_op = [&](const at::Tensor& tensor, const at::Tensor&) {
      return op_builder_.all_reduce(tensor, options.reduceOp);
    };
    return submit_ops(build_coalesced_ops(tensors, tensors, build_op), options.asyncOp, tensors,
                      make_native_call(&Backend::allreduce_coalesced, tensors, options));
  }

  Work reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return submit_ops({op_builder_.reduce(get_single(tensors), options.reduceOp, options.rootRank)},
                      options.asyncOp, tensors,
                      make_native_call(&Backend::reduce, tensors, options));
  }

  Work allgather(TensorLists& outputs, Tensors& inputs,
                 const c10d::AllgatherOptions& options) override {
    return submit_ops({op_builder_.all_gather(get_single(outputs), get_single(inputs))},
                      options.asyncOp, get_single(outputs),
                      make_native_call(&Backend::allgather, outputs, inputs, options));
  }

  Work _allgather_base(at::Tensor& output, at::Tensor& input,
                       const c10d::AllgatherOptions& options) override {
    return submit_ops({op_builder_.all_gather(output, input)}, options.asyncOp, {output},
                      make_native_call(&Backend::_allgather_base, output, input, options));
  }

  Work allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& options) override;

  Work allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                       const c10d::AllgatherOptions& options) override {
    const auto build_op = [&](const at::Tensor& output, const at::Tensor& input) {
      return op_builder_.all_gather(output, input);
    };
    return submit_ops(
        build_coalesced_ops(outputs, inputs, build_op), options.asyncOp, outputs,
        make_native_call(&Backend::allgather_into_tensor_coalesced, outputs, inputs, options));
  }

  Work gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    const Tensors list = get_single_or_empty(outputs);
    return submit_ops({op_builder_.gather(list, get_single(inputs), options.rootRank)},
                      options.asyncOp, list,
                      make_native_call(&Backend::gather, outputs, inputs, options));
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  Work gather_into_tensor(at::Tensor& output, at::Tensor& input,
                          const c10d::GatherOptions& options) override {
    return submit_ops({op_builder_.gather(output, input, options.rootRank)}, options.asyncOp,
                      {output},
                      make_native_call(&Backend::gather_into_tensor, output, input, options));
  }
#endif

  Work scatter(Tensors& outputs, TensorLists& inputs,
               const c10d::ScatterOptions& options) override {
    return submit_ops(
        {op_builder_.scatter(get_single(outputs), get_single_or_empty(inputs), options.rootRank)},
        options.asyncOp, outputs, make_native_call(&Backend::scatter, outputs, inputs, options));
  }

  Work reduce_scatter(Tensors& outputs, TensorLists& inputs,
                      const c10d::ReduceScatterOptions& options) override {
    return submit_ops(
        {op_builder_.reduce_scatter(get_single(outputs), get_single(inputs), options.reduceOp)},
        options.asyncOp, outputs,
        make_native_call(&Backend::reduce_scatter, outputs, inputs, options));
  }

  Work _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                            const c10d::ReduceScatterOptions& options) override {
    return submit_ops({op_builder_.reduce_scatter(output, input, options.reduceOp)},
                      options.asyncOp, {output},
                      make_native_call(&Backend::_reduce_scatter_base, output, input, options));
  }

  Work reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                       const c10d::ReduceScatterOptions& options) override {
    const auto build_op = [&](const at::Tensor& output, const at::Tensor& input) {
      return op_builder_.reduce_scatter(output, input, options.reduceOp);
    };
    return submit_ops(
        build_coalesced_ops(outputs, inputs, build_op), options.asyncOp, outputs,
        make_native_call(&Backend::reduce_scatter_tensor_coalesced, outputs, inputs, options));
  }

  Work alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                     std::vector<int64_t>& input_splits,
                     const c10d::AllToAllOptions& options) override {
    return submit_ops({op_builder_.all_to_all(output, input, output_splits, input_splits)},
                      options.asyncOp, {output},
                      make_native_call(&Backend::alltoall_base, output, input, output_splits,
                                       input_splits, options));
  }

  Work alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return submit_ops({op_builder_.all_to_all(outputs, inputs)}, options.asyncOp, outputs,
                      make_native_call(&Backend::alltoall, outputs, inputs, options));
  }

  /// The communicator that nccl_sim caches for this group.
  std::shared_ptr<void> nccl_communicator;

 private:
  /// Returns the only element of `list`. c10d's lists are a remnant of multi-device ranks.
  template <typename T>
  static const T& get_single(const std::vector<T>& list) {
    TORCH_CHECK_VALUE(list.size() == 1, "Expected one tensor or list per rank, got ", list.size());
    return list[0];
  }

  /// Returns the only element of `lists`, or an empty list on a rank that is not the root.
  static Tensors get_single_or_empty(const std::vector<Tensors>& lists) {
    return lists.empty() ? Tensors() : get_single(lists);
  }

  /// Builds one operation for each pair of an output and an input.
  template <typename BuildOp>
  static std::vector<BoundOp> build_coalesced_ops(const Tensors& outputs, const Tensors& inputs,
                                                  const BuildOp& build_op) {
    TORCH_CHECK_VALUE(outputs.size() == inputs.size(),
                      "A coalesced operation must have one output per input, got ", outputs.size(),
                      " outputs for ", inputs.size(), " inputs");
    std::vector<BoundOp> bound_ops(inputs.size());
    std::ranges::transform(outputs, inputs, bound_ops.begin(), build_op);
    return bound_ops;
  }

  /// Enqueues `bound_ops` as one work item, or appends them to the open batch. `result` becomes the
  /// result() of the returned work.
  Work submit_ops(std::vector<BoundOp> bound_ops, bool async, Tensors result,
                  NativeCall native_call);
  Work submit_point_to_point(BoundOp bound_op, const Tensors& tensors, NativeCall native_call);

  /// Binds `arguments` to `method` of the native backend. Returns an empty function without one.
  template <typename Method, typename... Arguments>
  NativeCall make_native_call(Method method, const Arguments&... arguments) const {
    if (endpoint_->get_native_groups() == nullptr) {
      return {};
    }
    return [method,
            saved_arguments = std::tuple<Arguments...>(arguments...)](Backend& backend) mutable {
      return std::apply([&](auto&... values) { return std::invoke(method, backend, values...); },
                        saved_arguments);
    };
  }

  std::shared_ptr<Endpoint> endpoint_;
  GroupHandle group_;
  OpBuilder op_builder_;
  uint64_t op_count_ = 0;
  std::string registered_name_;
};

}  // namespace shardcheck::comm
