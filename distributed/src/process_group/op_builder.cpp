#include "process_group/op_builder.h"

#include <algorithm>
#include <format>
#include <iterator>
#include <numeric>
#include <span>
#include <stdexcept>
#include <utility>

namespace shardcheck::comm {
namespace {

template <typename... Args>
void check_op_argument(bool condition, OpKind kind, std::format_string<Args...> message,
                       Args&&... args) {
  if (!condition) {
    throw std::invalid_argument(
        std::format("{}: {}", to_string(kind), std::format(message, std::forward<Args>(args)...)));
  }
}

void check_layout(OpKind kind, const at::Tensor& tensor, AccessMode access) {
  check_op_argument(tensor.layout() == at::kStrided && !tensor.is_meta(), kind,
                    "tensors must be dense and hold data");
  check_op_argument(tensor.numel() == 0 || has_memory(tensor), kind,
                    "a tensor's storage has been freed");
  if (is_point_to_point(kind)) {
    check_op_argument(tensor.is_non_overlapping_and_dense(), kind,
                      "tensors must be non-overlapping and dense, got sizes {} and strides {}",
                      std::span(tensor.sizes()), std::span(tensor.strides()));
  } else if (access == AccessMode::raw) {
    check_op_argument(
        tensor.is_contiguous() || tensor.is_contiguous(tensor.suggest_memory_format()), kind,
        "tensors must be contiguous, got sizes {} and strides {}", std::span(tensor.sizes()),
        std::span(tensor.strides()));
  }
}

/// Validates the tensors and replaces each with an alias, because user code may later resize its
/// tensor or replace the storage.
void capture_tensors(TensorBuffers& buffers, const Op& op) {
  for (at::Tensor& tensor : buffers.tensors) {
    check_layout(op.kind, tensor, buffers.access);
    check_op_argument(tensor.scalar_type() == op.dtype, op.kind,
                      "all tensors must have one dtype, got {} and {}", c10::toString(op.dtype),
                      c10::toString(tensor.scalar_type()));
    tensor = tensor.tensor_data();
  }
}

Reduction to_reduction(const c10d::ReduceOp& op) {
  using enum c10d::ReduceOp::RedOpType;
  static constexpr std::pair<c10d::ReduceOp::RedOpType, Reduction> reductions[] = {
      {SUM, Reduction::sum},         {PREMUL_SUM, Reduction::sum}, {AVG, Reduction::avg},
      {PRODUCT, Reduction::product}, {MIN, Reduction::min},        {MAX, Reduction::max},
      {BAND, Reduction::band},       {BOR, Reduction::bor},        {BXOR, Reduction::bxor}};
  for (const auto& [type, reduction] : reductions) {
    if (type == op.op_) {
      return reduction;
    }
  }
  throw std::invalid_argument(
      std::format("reduceOp must be a c10d reduction, got {}", static_cast<int>(op.op_)));
}

BoundOp add_reduction(BoundOp bound_op, const c10d::ReduceOp& reduce_op) {
  Op& op = bound_op.op;
  op.reduction = to_reduction(reduce_op);
  check_op_argument(can_reduce(op.reduction, op.dtype), op.kind, "{} is not defined for {}",
                    to_string(op.reduction), c10::toString(op.dtype));
  if (reduce_op.op_ == c10d::ReduceOp::PREMUL_SUM) {
    const auto* supplement =
        dynamic_cast<c10d::NCCLPreMulSumSupplement*>(reduce_op.supplement_.get());
    check_op_argument(supplement != nullptr && c10::isFloatingType(op.dtype), op.kind,
                      "PREMUL_SUM needs a factor and floating-point tensors");
    bound_op.premul_factor = supplement->tensor_factor.defined()
                                 ? supplement->tensor_factor.item<double>()
                                 : supplement->double_factor;
  }
  return bound_op;
}

}  // namespace

OpBuilder::Operand OpBuilder::make_root_operand(OpKind kind, const at::Tensor& tensor,
                                                int root) const {
  check_op_argument(root >= 0 && root < group_size, kind, "root must be in [0, {}], got {}",
                    group_size - 1, root);
  Operand operand = make_uniform_operand(tensor, 0);
  operand.counts[root] = tensor.numel();
  return operand;
}

OpBuilder::Operand OpBuilder::make_list_operand(OpKind kind, const Tensors& tensors) const {
  check_op_argument(std::ssize(tensors) == group_size, kind,
                    "the tensor list must have {} tensors, got {}", group_size, tensors.size());
  Operand operand = {{tensors}, Counts(group_size)};
  std::ranges::transform(tensors, operand.counts.begin(),
                         [](auto& tensor) { return tensor.numel(); });
  return operand;
}

/// Like ProcessGroupNCCL, copies `tensors` through one flat buffer if all have the same shape.
OpBuilder::Operand OpBuilder::make_flattened_operand(OpKind kind, const Tensors& tensors) const {
  Operand operand = make_list_operand(kind, tensors);
  if (std::ranges::all_of(tensors, [&](auto& t) { return t.sizes() == tensors[0].sizes(); })) {
    operand.buffers.access = AccessMode::strided;
  }
  return operand;
}

OpBuilder::Operand OpBuilder::make_concatenated_operand(OpKind kind, const at::Tensor& concatenated,
                                                        const at::Tensor& chunk) const {
  check_op_argument(concatenated.numel() == chunk.numel() * group_size, kind,
                    "the concatenated tensor must have {} x {} elements, got {}", group_size,
                    chunk.numel(), concatenated.numel());
  return make_uniform_operand(concatenated, chunk.numel());
}

OpBuilder::Operand OpBuilder::make_split_operand(const at::Tensor& tensor, const Counts& splits,
                                                 const char* operand_name) const {
  constexpr OpKind kind = OpKind::all_to_all;
  check_op_argument(tensor.dim() > 0, kind, "the {} must have at least 1 dimension, got 0",
                    operand_name);
  const int64_t row_count = tensor.size(0);
  if (splits.empty()) {
    check_op_argument(row_count % group_size == 0, kind,
                      "{}.size(0) must be divisible by the group size {}, got {}", operand_name,
                      group_size, row_count);
    return make_uniform_operand(tensor, tensor.numel() / group_size);
  }
  check_op_argument(std::ssize(splits) == group_size, kind,
                    "{} split sizes must have {} entries, got {}", operand_name, group_size,
                    splits.size());
  check_op_argument(std::ranges::min(splits) >= 0 && std::ranges::max(splits) <= row_count &&
                        std::reduce(splits.begin(), splits.end()) == row_count,
                    kind, "{} split sizes must be non-negative and sum to {}, got {}", operand_name,
                    row_count, splits);
  Operand operand = {{{tensor}}, splits};
  for (int64_t& count : operand.counts) {
    count *= row_count == 0 ? 0 : tensor.numel() / row_count;
  }
  return operand;
}

BoundOp OpBuilder::make_op(OpKind kind, Operand sent, Operand received, int peer) const {
  BoundOp bound_op = {.op = {.kind = kind,
                             .peer = peer,
                             .send_counts = std::move(sent.counts),
                             .recv_counts = std::move(received.counts)},
                      .inputs = std::move(sent.buffers),
                      .outputs = std::move(received.buffers)};
  Op& op = bound_op.op;
  const Tensors& dtype_source =
      (bound_op.inputs.tensors.empty() ? bound_op.outputs : bound_op.inputs).tensors;
  if (!dtype_source.empty()) {
    op.dtype = dtype_source[0].scalar_type();
  }
  capture_tensors(bound_op.inputs, op);
  capture_tensors(bound_op.outputs, op);
  if (!is_point_to_point(kind)) {
    check_op_argument(
        op.send_counts[rank] == op.recv_counts[rank], kind,
        "the local chunk must have the same size in the input and the output, got {} and {}",
        op.send_counts[rank], op.recv_counts[rank]);
  }
  return bound_op;
}

BoundOp OpBuilder::point_to_point(OpKind kind, const at::Tensor& tensor, int peer, int tag) const {
  check_op_argument(peer >= 0 && peer < group_size, kind, "peer must be in [0, {}], got {}",
                    group_size - 1, peer);
  const Operand data_operand = {{{tensor}}, {tensor.numel()}};
  const Operand empty_operand = {.counts = {0}};
  BoundOp bound_op = kind == OpKind::send ? make_op(kind, data_operand, empty_operand, peer)
                                          : make_op(kind, empty_operand, data_operand, peer);
  bound_op.op.tag = tag;
  return bound_op;
}

BoundOp OpBuilder::barrier() const {
  return make_op(OpKind::barrier, make_empty_operand(), make_empty_operand());
}

BoundOp OpBuilder::broadcast(const at::Tensor& tensor, int root) const {
  constexpr OpKind kind = OpKind::broadcast;
  BoundOp bound_op = make_op(kind, rank == root ? make_full_operand(tensor) : make_empty_operand(),
                             make_root_operand(kind, tensor, root), root);
  if (rank == root) {
    bound_op.outputs = {};
  }
  return bound_op;
}

BoundOp OpBuilder::all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
  const Operand operand = make_full_operand(tensor);
  return add_reduction(make_op(OpKind::all_reduce, operand, operand), op);
}

BoundOp OpBuilder::reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, int root) const {
  constexpr OpKind kind = OpKind::reduce;
  const Operand received = rank == root ? make_full_operand(tensor) : make_empty_operand();
  return add_reduction(make_op(kind, make_root_operand(kind, tensor, root), received, root), op);
}

BoundOp OpBuilder::all_gather(const Tensors& outputs, const at::Tensor& input) const {
  constexpr OpKind kind = OpKind::all_gather;
  BoundOp bound_op = make_op(kind, make_full_operand(input), make_flattened_operand(kind, outputs));
  // ProcessGroupNCCL also reorders a channels-last input when it flattens the outputs.
  bound_op.inputs.access = bound_op.outputs.access;
  return bound_op;
}

BoundOp OpBuilder::all_gather(const at::Tensor& output, const at::Tensor& input) const {
  constexpr OpKind kind = OpKind::all_gather;
  return make_op(kind, make_full_operand(input), make_concatenated_operand(kind, output, input));
}

BoundOp OpBuilder::gather(const Tensors& outputs, const at::Tensor& input, int root) const {
  constexpr OpKind kind = OpKind::gather;
  const Operand received = rank == root ? make_list_operand(kind, outputs) : make_empty_operand();
  check_op_argument(
      rank != root || std::ranges::count(received.counts, input.numel()) == group_size, kind,
      "every output must have the input's {} elements, got {}", input.numel(), received.counts);
  return make_op(kind, make_root_operand(kind, input, root), received, root);
}

BoundOp OpBuilder::gather(const at::Tensor& output, const at::Tensor& input, int root) const {
  constexpr OpKind kind = OpKind::gather;
  return make_op(
      kind, make_root_operand(kind, input, root),
      rank == root ? make_concatenated_operand(kind, output, input) : make_empty_operand(), root);
}

BoundOp OpBuilder::scatter(const at::Tensor& output, const Tensors& inputs, int root) const {
  constexpr OpKind kind = OpKind::scatter;
  const Operand sent = rank == root ? make_list_operand(kind, inputs) : make_empty_operand();
  check_op_argument(rank != root || std::ranges::count(sent.counts, output.numel()) == group_size,
                    kind, "every input must have the output's {} elements, got {}", output.numel(),
                    sent.counts);
  return make_op(kind, sent, make_root_operand(kind, output, root), root);
}

BoundOp OpBuilder::reduce_scatter(const at::Tensor& output, const Tensors& inputs,
                                  const c10d::ReduceOp& op) const {
  constexpr OpKind kind = OpKind::reduce_scatter;
  return add_reduction(
      make_op(kind, make_flattened_operand(kind, inputs), make_full_operand(output)), op);
}

BoundOp OpBuilder::reduce_scatter(const at::Tensor& output, const at::Tensor& input,
                                  const c10d::ReduceOp& op) const {
  constexpr OpKind kind = OpKind::reduce_scatter;
  return add_reduction(
      make_op(kind, make_concatenated_operand(kind, input, output), make_full_operand(output)), op);
}

BoundOp OpBuilder::all_to_all(const Tensors& outputs, const Tensors& inputs) const {
  constexpr OpKind kind = OpKind::all_to_all;
  return make_op(kind, make_list_operand(kind, inputs), make_list_operand(kind, outputs));
}

BoundOp OpBuilder::all_to_all(const at::Tensor& output, const at::Tensor& input,
                              const Counts& output_splits, const Counts& input_splits) const {
  return make_op(OpKind::all_to_all, make_split_operand(input, input_splits, "input"),
                 make_split_operand(output, output_splits, "output"));
}

}  // namespace shardcheck::comm
