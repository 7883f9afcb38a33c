// NCCL's collectives, ncclSend and ncclRecv.
#include "errors.h"
#include "group.h"

#include <array>

namespace shardcheck::nccl_sim {
namespace {

using comm::BoundOp;
using comm::OpBuilder;
using comm::OpKind;

at::ScalarType to_scalar_type(ncclDataType_t type) {
  static constexpr std::array dtypes = {
      at::kChar, at::kByte,  at::kInt,    at::kUInt32,   at::kLong,          at::kUInt64,
      at::kHalf, at::kFloat, at::kDouble, at::kBFloat16, at::kFloat8_e4m3fn, at::kFloat8_e5m2};
  check_argument(static_cast<size_t>(type) < dtypes.size(),
                 "datatype must be an ncclDataType_t value, got {}", static_cast<int>(type));
  return dtypes[type];
}

c10d::ReduceOp to_reduce_op(ncclRedOp_t op) {
  using Op = c10d::ReduceOp;
  static constexpr std::array ops = {Op::SUM, Op::PRODUCT, Op::MAX, Op::MIN, Op::AVG};
  check_argument(static_cast<size_t>(op) < ops.size(),
                 "op must be a built-in ncclRedOp_t value, got {}", static_cast<int>(op));
  return ops[op];
}

/// The union of the arguments of all NCCL communication calls.
struct CallArguments {
  OpKind kind = OpKind::send;
  const void* send_buffer = nullptr;
  void* recv_buffer = nullptr;
  size_t count = 0;
  ncclDataType_t type = ncclInt8;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  /// The root of a collective, or the peer of a send or receive.
  int peer = 0;
  ncclRedOp_t op = ncclSum;
};

/// Returns the sizes of a rank's send and receive buffers, as multiples of `count`.
std::pair<int, int> get_count_multipliers(OpKind kind, bool is_root, int group_size) {
  const int root_multiplier = is_root ? 1 : 0;
  switch (kind) {
    case OpKind::send:
      return {1, 0};
    case OpKind::recv:
      return {0, 1};
    case OpKind::broadcast:
      return {root_multiplier, 1};
    case OpKind::reduce:
      return {1, root_multiplier};
    case OpKind::all_gather:
      return {1, group_size};
    case OpKind::gather:
      return {1, root_multiplier * group_size};
    case OpKind::scatter:
      return {root_multiplier * group_size, 1};
    case OpKind::reduce_scatter:
      return {group_size, 1};
    case OpKind::all_to_all:
      return {group_size, group_size};
    default:
      return {1, 1};
  }
}

/// Redirects the output of an operation that c10d offers only in place to `out`.
BoundOp with_output(const at::Tensor& out, BoundOp bound_op) {
  bound_op.outputs.tensors = {out};
  return bound_op;
}

BoundOp build_op(const CallArguments& args, const OpBuilder& builder, const at::Tensor& in,
                 const at::Tensor& out) {
  switch (args.kind) {
    case OpKind::send:
    case OpKind::recv:
      return builder.point_to_point(args.kind, args.kind == OpKind::send ? in : out, args.peer,
                                    /*tag=*/0);
    case OpKind::broadcast:
      return with_output(out, builder.broadcast(builder.rank == args.peer ? in : out, args.peer));
    case OpKind::reduce:
      return with_output(out, builder.reduce(in, to_reduce_op(args.op), args.peer));
    case OpKind::all_gather:
      return builder.all_gather(out, in);
    case OpKind::gather:
      return builder.gather(out, in, args.peer);
    case OpKind::scatter:
      return builder.scatter(out, in.tensor_split(builder.group_size), args.peer);
    case OpKind::reduce_scatter:
      return builder.reduce_scatter(out, in, to_reduce_op(args.op));
    case OpKind::all_to_all:
      return builder.all_to_all(out, in, {}, {});
    default:
      return with_output(out, builder.all_reduce(in, to_reduce_op(args.op)));
  }
}

ncclResult_t submit_call(const char* name, const CallArguments& args) {
  return enqueue_call(name, [&]() -> PendingCall {
    const std::shared_ptr<Communicator>& comm = check_usable(args.comm);
    check_argument(args.peer >= 0 && args.peer < comm->size(),
                   "root or peer must be in [0, {}], got {}", comm->size() - 1, args.peer);
    check_argument(args.count < (size_t{1} << 40), "count must be < 2^40, got {}", args.count);
    to_reduce_op(args.op);  // Rejects an invalid op before the call is deferred.
    const auto [send_multiplier, recv_multiplier] =
        get_count_multipliers(args.kind, comm->get_rank() == args.peer, comm->size());
    const int64_t send_count = send_multiplier * args.count;
    const int64_t recv_count = recv_multiplier * args.count;
    check_argument(args.send_buffer != nullptr || send_count == 0, "sendbuff must not be null");
    check_argument(args.recv_buffer != nullptr || recv_count == 0, "recvbuff must not be null");
    return {
        comm, StagingBuffers(to_scalar_type(args.type), comm->device, args.stream),
        [args, send_count, recv_count, builder = comm->make_op_builder()](StagingBuffers& buffers) {
          return build_op(args, builder, buffers.stage_input(args.send_buffer, send_count),
                          buffers.stage_output(args.recv_buffer, recv_count));
        }};
  });
}

}  // namespace
}  // namespace shardcheck::nccl_sim

using namespace shardcheck::nccl_sim;

// An older <nccl.h> does not declare all of these.
extern "C" {

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return submit_call(__func__,
                     {OpKind::send, sendbuff, nullptr, count, datatype, comm, stream, peer});
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return submit_call(__func__,
                     {OpKind::recv, nullptr, recvbuff, count, datatype, comm, stream, peer});
}

ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return submit_call(__func__,
                     {OpKind::broadcast, buff, buff, count, datatype, comm, stream, root});
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return submit_call(__func__,
                     {OpKind::broadcast, sendbuff, recvbuff, count, datatype, comm, stream, root});
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return submit_call(__func__,
                     {OpKind::reduce, sendbuff, recvbuff, count, datatype, comm, stream, root, op});
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return submit_call(
      __func__, {OpKind::all_reduce, sendbuff, recvbuff, count, datatype, comm, stream, 0, op});
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return submit_call(__func__, {OpKind::reduce_scatter, sendbuff, recvbuff, recvcount, datatype,
                                comm, stream, 0, op});
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return submit_call(__func__,
                     {OpKind::all_gather, sendbuff, recvbuff, sendcount, datatype, comm, stream});
}

ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return submit_call(__func__,
                     {OpKind::all_to_all, sendbuff, recvbuff, count, datatype, comm, stream});
}

ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return submit_call(__func__,
                     {OpKind::gather, sendbuff, recvbuff, count, datatype, comm, stream, root});
}

ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream) {
  return submit_call(__func__,
                     {OpKind::scatter, sendbuff, recvbuff, count, datatype, comm, stream, root});
}

}  // extern "C"
