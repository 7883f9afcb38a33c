#include "nccl_api_backend.h"

#include "helpers.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <future>

namespace shardcheck::test {
namespace {

using TensorLists = std::vector<Tensors>;

/// On host memory, an NCCL call has completed when it, or its ncclGroupEnd, returns.
struct CompletedWork final : c10d::Work {
  CompletedWork() { finish(); }
};

ncclDataType_t get_nccl_dtype(const at::Tensor& x) {
  static const std::map<at::ScalarType, ncclDataType_t> types = {
      {at::kChar, ncclInt8},   {at::kByte, ncclUint8},    {at::kBool, ncclUint8},
      {at::kInt, ncclInt32},   {at::kLong, ncclInt64},    {at::kHalf, ncclHalf},
      {at::kFloat, ncclFloat}, {at::kDouble, ncclDouble}, {at::kBFloat16, ncclBfloat16}};
  return types.at(c10::toRealValueType(x.scalar_type()));
}

ncclRedOp_t to_nccl_op(const c10d::ReduceOp& op, const at::Tensor& x) {
  using Op = c10d::ReduceOp;
  static const std::map<Op::RedOpType, ncclRedOp_t> ops = {{Op::SUM, ncclSum},
                                                           {Op::PRODUCT, ncclProd},
                                                           {Op::MIN, ncclMin},
                                                           {Op::MAX, ncclMax},
                                                           {Op::AVG, ncclAvg}};
  return op.op_ == Op::SUM && x.scalar_type() == at::kBool ? ncclMax : ops.at(op.op_);
}

class NcclApiBackend final : public c10d::Backend {
 public:
  NcclApiBackend(ncclComm_t comm, int rank, int world_size)
      : c10d::Backend(rank, world_size), comm_(comm) {}

  void startCoalescing() override { check_nccl(ncclGroupStart()); }
  Work endCoalescing() override { return make_completed_work(ncclGroupEnd()); }

  Work send(Tensors& x, int peer, int) override { return call_with_peer(ncclSend, x[0], peer); }
  Work recv(Tensors& x, int peer, int) override { return call_with_peer(ncclRecv, x[0], peer); }
  Work barrier(const c10d::BarrierOptions&) override {
    Tensors x = {at::zeros({1})};
    return allreduce(x, {});
  }
  Work broadcast(Tensors& x, const c10d::BroadcastOptions& options) override {
    return call_with_peer(ncclBcast, x[0], options.rootRank);
  }
  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return run_in_group(tensors.size(), [&](int i) {
      const at::Tensor& x = tensors[i];
      call_collective(ncclAllReduce, x, x, x.numel(), to_nccl_op(options.reduceOp, x));
    });
  }
  Work allreduce_coalesced(Tensors& tensors,
                           const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }
  Work reduce(Tensors& x, const c10d::ReduceOptions& options) override {
    return reduce_to_root(options.rootRank, x[0], x[0], options.reduceOp);
  }
  Work _allgather_base(at::Tensor& out, at::Tensor& in, const c10d::AllgatherOptions&) override {
    return call_collective(ncclAllGather, in, out, in.numel());
  }
  Work allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                       const c10d::AllgatherOptions&) override {
    return run_in_group(inputs.size(), [&](int i) { _allgather_base(outputs[i], inputs[i], {}); });
  }
  Work allgather(TensorLists& outputs, Tensors& in, const c10d::AllgatherOptions&) override {
    const auto flat =
        make_per_rank_tensors(size_, [&](int r) { return outputs[0][r].contiguous(); });
    const Work work = run_in_group(
        size_, [&](int r) { call_collective(ncclBroadcast, in[0], flat[r], flat[r].numel(), r); });
    at::_foreach_copy_(outputs[0], flat);
    return work;
  }
  Work allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions&) override {
    for (size_t i = 0; i < inputs.size(); ++i) {
      TensorLists out = {make_per_rank_tensors(size_, [&](int r) { return outputs[r][i]; })};
      Tensors in = {inputs[i]};
      allgather(out, in, {});
    }
    return make_completed_work(ncclSuccess);
  }
  Work gather(TensorLists& outputs, Tensors& in, const c10d::GatherOptions& options) override {
    const at::Tensor flat = outputs.empty() ? in[0].new_empty({0}) : at::stack(outputs[0]);
    call_collective(ncclGather, in[0], flat, in[0].numel(), options.rootRank);
    if (!outputs.empty()) {
      at::_foreach_copy_(outputs[0], flat.unbind());
    }
    return make_completed_work(ncclSuccess);
  }
  Work scatter(Tensors& out, TensorLists& inputs, const c10d::ScatterOptions& options) override {
    const at::Tensor flat = inputs.empty() ? out[0].new_empty({0}) : at::stack(inputs[0]);
    return call_collective(ncclScatter, flat, out[0], out[0].numel(), options.rootRank);
  }
  Work _reduce_scatter_base(at::Tensor& out, at::Tensor& in,
                            const c10d::ReduceScatterOptions& options) override {
    return call_collective(ncclReduceScatter, in, out, out.numel(),
                           to_nccl_op(options.reduceOp, in));
  }
  Work reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                       const c10d::ReduceScatterOptions& options) override {
    return run_in_group(inputs.size(),
                        [&](int i) { _reduce_scatter_base(outputs[i], inputs[i], options); });
  }
  Work reduce_scatter(Tensors& out, TensorLists& inputs,
                      const c10d::ReduceScatterOptions& options) override {
    return run_in_group(size_,
                        [&](int r) { reduce_to_root(r, inputs[0][r], out[0], options.reduceOp); });
  }
  Work alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions&) override {
    return run_in_group(size_, [&](int r) {
      call_with_peer(ncclSend, inputs[r], r);
      call_with_peer(ncclRecv, outputs[r], r);
    });
  }
  Work alltoall_base(at::Tensor& out, at::Tensor& in, std::vector<int64_t>& out_splits,
                     std::vector<int64_t>& in_splits, const c10d::AllToAllOptions&) override {
    if (in_splits.empty()) {
      return call_collective(ncclAlltoAll, in, out, in.numel() / size_);
    }
    Tensors outputs = out.split_with_sizes(out_splits);
    Tensors inputs = in.split_with_sizes(in_splits);
    return alltoall(outputs, inputs, {});
  }

 private:
  static Work make_completed_work(ncclResult_t result) {
    check_nccl(result);
    return c10::make_intrusive<CompletedWork>();
  }

  Work run_in_group(int call_count, const std::function<void(int)>& call) {
    startCoalescing();
    for (int i = 0; i < call_count; ++i) {
      call(i);
    }
    return endCoalescing();
  }

  Work reduce_to_root(int root, const at::Tensor& in, const at::Tensor& out,
                      const c10d::ReduceOp& op) {
    return call_collective(ncclReduce, in, out, in.numel(), to_nccl_op(op, in), root);
  }

  /// Calls a single-buffer NCCL `function`, and keeps `x` alive past the end of its NCCL group.
  Work call_with_peer(auto function, const at::Tensor& x, int peer) {
    retained_buffers_.push_back(x);
    return make_completed_work(function(x.data_ptr(), x.numel() * (x.is_complex() ? 2 : 1),
                                        get_nccl_dtype(x), peer, comm_, nullptr));
  }

  /// Calls a two-buffer NCCL `function`. `args` are its reduction and root, if it takes them.
  Work call_collective(auto function, const at::Tensor& in, const at::Tensor& out, int64_t count,
                       auto... args) {
    return make_completed_work(function(in.data_ptr(), out.data_ptr(),
                                        count * (in.is_complex() ? 2 : 1), get_nccl_dtype(in),
                                        args..., comm_, nullptr));
  }

  ncclComm_t comm_;
  Tensors retained_buffers_;
};

}  // namespace

void check_nccl(ncclResult_t result) {
  TORCH_CHECK(result == ncclSuccess, ncclGetErrorString(result), ": ", ncclGetLastError(nullptr));
}

ProcessGroupPtr make_nccl_api_group(ncclComm_t comm) {
  int rank = 0;
  int world_size = 0;
  check_nccl(ncclCommUserRank(comm, &rank));
  check_nccl(ncclCommCount(comm, &world_size));
  constexpr auto backend_type = c10d::ProcessGroup::BackendType::CUSTOM;
  auto group = c10::make_intrusive<c10d::ProcessGroup>(c10::make_intrusive<c10d::HashStore>(), rank,
                                                       world_size);
  group->setDefaultBackend(backend_type);
  group->setBackend(at::kCPU, backend_type,
                    c10::make_intrusive<NcclApiBackend>(comm, rank, world_size));
  return group;
}

void run_on_nccl_threads(int world_size, const std::function<void(ncclComm_t, int)>& function) {
  ncclUniqueId id;
  check_nccl(ncclGetUniqueId(&id));
  std::vector<std::future<void>> threads(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    threads[rank] = std::async(std::launch::async, [&, rank] {
      ncclComm_t comm = nullptr;
      check_nccl(ncclCommInitRank(&comm, world_size, id, rank));
      const auto destroy_guard = c10::make_scope_exit([&] { ncclCommDestroy(comm); });
      function(comm, rank);
    });
  }
  std::ranges::for_each(threads, &std::future<void>::get);
}

}  // namespace shardcheck::test
