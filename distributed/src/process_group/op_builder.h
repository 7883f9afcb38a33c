#pragma once

#include "process_group/endpoint.h"

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include <cstdint>
#include <vector>

namespace shardcheck::comm {

using Tensors = std::vector<at::Tensor>;

/// Converts the arguments of c10d operations to BoundOps, for one rank of a group. Accepts what
/// ProcessGroupNCCL accepts, and throws std::invalid_argument otherwise.
struct OpBuilder {
  int rank = 0;
  int group_size = 1;

  /// Builds a send or a receive, as selected by `kind`.
  BoundOp point_to_point(OpKind kind, const at::Tensor& tensor, int peer, int tag) const;
  BoundOp barrier() const;
  BoundOp broadcast(const at::Tensor& tensor, int root) const;
  BoundOp all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const;
  BoundOp reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, int root) const;
  BoundOp all_gather(const Tensors& outputs, const at::Tensor& input) const;
  BoundOp all_gather(const at::Tensor& output, const at::Tensor& input) const;
  /// Only the root reads `outputs`.
  BoundOp gather(const Tensors& outputs, const at::Tensor& input, int root) const;
  BoundOp gather(const at::Tensor& output, const at::Tensor& input, int root) const;
  /// Only the root reads `inputs`.
  BoundOp scatter(const at::Tensor& output, const Tensors& inputs, int root) const;
  BoundOp reduce_scatter(const at::Tensor& output, const Tensors& inputs,
                         const c10d::ReduceOp& op) const;
  BoundOp reduce_scatter(const at::Tensor& output, const at::Tensor& input,
                         const c10d::ReduceOp& op) const;
  BoundOp all_to_all(const Tensors& outputs, const Tensors& inputs) const;
  /// The split sizes partition dimension 0. An empty list selects equal splits.
  BoundOp all_to_all(const at::Tensor& output, const at::Tensor& input,
                     const std::vector<int64_t>& output_splits,
                     const std::vector<int64_t>& input_splits) const;

 private:
  using Counts = std::vector<int64_t>;

  /// The input or output of an operation: its tensors, and the element count for each peer.
  struct Operand {
    TensorBuffers buffers;
    Counts counts;
  };

  Operand make_empty_operand() const { return {.counts = Counts(group_size)}; }
  Operand make_uniform_operand(const at::Tensor& tensor, int64_t count) const {
    return {{{tensor}}, Counts(group_size, count)};
  }
  /// Exchanges all of `tensor` with every rank.
  Operand make_full_operand(const at::Tensor& tensor) const {
    return make_uniform_operand(tensor, tensor.numel());
  }
  Operand make_root_operand(OpKind kind, const at::Tensor& tensor, int root) const;
  Operand make_list_operand(OpKind kind, const Tensors& tensors) const;
  Operand make_flattened_operand(OpKind kind, const Tensors& tensors) const;
  Operand make_concatenated_operand(OpKind kind, const at::Tensor& concatenated,
                                    const at::Tensor& chunk) const;
  Operand make_split_operand(const at::Tensor& tensor, const Counts& splits,
                             const char* operand_name) const;
  BoundOp make_op(OpKind kind, Operand sent, Operand received, int peer = 0) const;
};

}  // namespace shardcheck::comm
