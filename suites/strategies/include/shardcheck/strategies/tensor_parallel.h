#pragma once

#include <shardcheck/eager_layer.h>
#include <shardcheck/strategies/ring.h>

#include <functional>
#include <memory>
#include <string>

namespace shardcheck::strategies {

/// How activations are sharded between the attention and MLP blocks of a tensor-parallel layer.
enum class ActivationSharding {
  replicated,  ///< Each block ends in an all-reduce.
  sequence,    ///< Sharded on the flattened batch and sequence: all-gather in, reduce-scatter out.
  context,     ///< Sharded over mesh axis "context" (ring attention), then over "tensor".
};

/// Shards the attention heads and the MLP's intermediate features; a shard may be empty. A block's
/// input projection is column-parallel and its output projection row-parallel, which gives a
/// partial sum. An instance belongs to one call on one rank and must outlive its backward pass.
class TensorParallel : public EagerLayer {
 public:
  TensorParallel(const RankCall& call, const LayerOptions& options, ActivationSharding activations);

 protected:
  at::Tensor get_weight(const std::string& name) override;
  at::Tensor apply_input_projection(const at::Tensor& x, const std::string& name) override;
  at::Tensor apply_output_projection(const at::Tensor& x, const std::string& name) override;
  at::Tensor split_heads(const at::Tensor& x, int64_t heads) override;
  at::Tensor attend(const QkvHeads& x, const AttentionOptions& attention) override;

  /// Gathers the activations `x` over the tensor-parallel group, at the start of a block.
  virtual at::Tensor gather_tokens(const at::Tensor& x);
  /// Reduces `partial_sum` over the tensor-parallel group, at the end of a block.
  virtual at::Tensor reduce_tokens(const at::Tensor& partial_sum);
  /// Returns whether weight `name` is replicated and its local gradient is a partial sum.
  virtual bool has_partial_gradient(const std::string& name) const;
  /// Propagates `flat`, a sharding of [heads * head_dim], through a reshape to [heads, head_dim].
  virtual Placement get_head_placement(const Sharding& flat, int64_t heads) const;

  const ProcessGroupPtr& get_group() const { return group_; }

 private:
  Rank rank_;
  Mesh mesh_;
  ActivationSharding activations_;
  /// The tensor-parallel mesh axis and its group.
  std::string axis_;
  ProcessGroupPtr group_;
  std::map<std::string, Sharding> shardings_;
  /// The global token indices of each rank of the context-parallel group.
  std::vector<IndexMap> context_indices_;
  /// The split of the tokens over `group_`, and the activation shape after `gather_tokens`.
  AxisSplit token_split_;
  std::vector<int64_t> gathered_shape_;
  Ring ring_;
};

using LayerFactory = std::function<std::shared_ptr<EagerLayer>(const RankCall&, const LayerOptions&,
                                                               ActivationSharding)>;

/// Creates one rank's `Layer`, which is `TensorParallel` or a subclass.
template <class Layer>
std::shared_ptr<EagerLayer> make_layer(const RankCall& call, const LayerOptions& options,
                                       ActivationSharding activations) {
  return std::make_shared<Layer>(call, options, activations);
}

/// Creates the check of the sharded layer from `factory` against the reference layer `kind`.
Equivalence make_tensor_parallel_layer(std::string name, LayerKind kind,
                                       ActivationSharding activations,
                                       const LayerFactory& factory = make_layer<TensorParallel>);

}  // namespace shardcheck::strategies
