#include <shardcheck/distributed/reshape.h>
#include <shardcheck/internal/layer_specs.h>
#include <shardcheck/strategies/reductions.h>
#include <shardcheck/strategies/tensor_parallel.h>

#include <ATen/TensorOperators.h>

#include <algorithm>

namespace shardcheck::strategies {

TensorParallel::TensorParallel(const RankCall& call, const LayerOptions& options,
                               ActivationSharding activations)
    : EagerLayer(get_weights(call), options),
      rank_(call),
      mesh_(call.case_.mesh),
      activations_(activations),
      axis_(activations == ActivationSharding::context ? "tensor" : ""),
      group_(axis_.empty() ? call.group : call.axes.at(axis_)),
      shardings_(call.shardings),
      gathered_shape_(call.shardings.at("x").shape()) {
  const int64_t token_axis = std::ssize(gathered_shape_) - 2;
  int64_t& token_count = gathered_shape_[token_axis];
  if (activations == ActivationSharding::context) {
    const ProcessGroupPtr& context_group = call.axes.at("context");
    context_indices_ = index_maps(*call.case_.partition, token_count, context_group->getSize());
    token_count = std::ssize(context_indices_[context_group->getRank()]);
  }
  token_split_ = {token_axis, make_balanced_sizes(token_count, group_->getSize())};
  if (const int64_t batch_size = std::ssize(call.case_.seq_lens);
      activations == ActivationSharding::sequence && batch_size > 0 &&
      call.case_.layout != Layout::thd) {
    gathered_shape_ = {batch_size, gathered_shape_[0] / batch_size, gathered_shape_[1]};
  }
}

at::Tensor TensorParallel::get_weight(const std::string& name) {
  at::Tensor weight = EagerLayer::get_weight(name);
  if (!weight.defined()) {
    return weight;
  }
  if (activations_ == ActivationSharding::context) {
    weight = sum_gradient(weight, rank_.axes.at("context"));
  }
  return has_partial_gradient(name) ? sum_gradient(weight, group_) : weight;
}

bool TensorParallel::has_partial_gradient(const std::string& name) const {
  // The QK norms process only the local heads, and the other weights only the local tokens.
  const bool is_qk_norm = name.starts_with("q_norm") || name.starts_with("k_norm");
  return shardings_.at(name).placement() == replicated() &&
         (is_qk_norm || activations_ != ActivationSharding::replicated);
}

at::Tensor TensorParallel::apply_input_projection(const at::Tensor& x, const std::string& name) {
  return EagerLayer::apply_input_projection(gather_tokens(x), name);
}

at::Tensor TensorParallel::apply_output_projection(const at::Tensor& x, const std::string& name) {
  const at::Tensor sum = reduce_tokens(linear(x, get_weight(name + ".weight"), {}));
  // Add the bias after the reduction, so that it is counted once.
  return sum + get_weight(name + ".bias");
}

at::Tensor TensorParallel::gather_tokens(const at::Tensor& x) {
  return activations_ == ActivationSharding::replicated
             ? sum_gradient(x, group_)
             : all_gather(x, group_, token_split_).reshape(gathered_shape_);
}

at::Tensor TensorParallel::reduce_tokens(const at::Tensor& partial_sum) {
  if (activations_ == ActivationSharding::replicated) {
    return all_reduce(partial_sum, group_);
  }
  return reduce_scatter(
      activations_ == ActivationSharding::sequence ? partial_sum.flatten(0, -2) : partial_sum,
      group_, token_split_);
}

at::Tensor TensorParallel::split_heads(const at::Tensor& x, int64_t heads) {
  // A GQA group is never split across ranks.
  const int64_t head_dim = get_options().head_dim;
  const Sharding flat({heads * head_dim},
                      sharded(axis_, 0, {.inner = heads / get_options().kv_heads * head_dim}),
                      mesh_);
  const Sharding split({heads, head_dim}, get_head_placement(flat, heads), mesh_);
  return x.unflatten(-1, split.local_shape(rank_.group->getRank()));
}

Placement TensorParallel::get_head_placement(const Sharding& flat, int64_t heads) const {
  return reshaped(flat, {heads, get_options().head_dim}).placement.value();
}

at::Tensor TensorParallel::attend(const QkvHeads& x, const AttentionOptions& attention) {
  if (activations_ != ActivationSharding::context) {
    return EagerLayer::attend(x, attention);
  }
  const ProcessGroupPtr& context_group = rank_.axes.at("context");
  const int64_t token_count = shardings_.at("x").shape()[token_split_.axis];
  const auto problem = std::make_shared<const Problem>(
      make_problem(x.q.size(0), token_count, token_count, attention));
  QkvHeads rotated = x;
  if (const std::optional<Rope>& rope = attention.rope) {
    const at::Tensor positions =
        take_rows(problem->compute_q_positions(), 1, context_indices_[context_group->getRank()]);
    const at::Tensor angles = rope_angles(*rope, positions, get_options().head_dim);
    rotated = {apply_rotation(x.q, *rope, angles), apply_rotation(x.k, *rope, angles), x.v};
  }
  const Qkv local = {rotated.q.transpose(1, 2), rotated.k.transpose(1, 2), x.v.transpose(1, 2)};
  return ring_.attend({rank_}, {local, context_group, problem, context_indices_, context_indices_})
      .out.transpose(1, 2);
}

}  // namespace shardcheck::strategies
