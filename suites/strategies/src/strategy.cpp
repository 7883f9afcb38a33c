#include <shardcheck/internal/plan.h>
#include <shardcheck/reference/rope.h>
#include <shardcheck/strategies/gradient.h>
#include <shardcheck/strategies/strategy.h>

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <utility>

namespace shardcheck::strategies {
namespace {

/// RoPE for one rank's tokens. The angles come from global positions and the rotation precedes any
/// communication, so later steps do not depend on positions.
class RopeTable {
 public:
  /// `angles` is [batch, seq_len, pairs]. The tables get the device and accumulation dtype of `q`.
  /// Cosines and sines are computed before rounding, which preserves accuracy at large positions.
  RopeTable(const Rope& rope, const at::Tensor& angles, const at::Tensor& q)
      : pair_axis_(rope.pairing == RopePairing::half ? -2 : -1) {
    const double amplitude = compute_rope_amplitude(rope);
    const auto make_table = [&](const at::Tensor& values) {
      return (amplitude == 1 ? values : values * amplitude)
          .to(q.device(), get_accumulation_dtype(q));
    };
    const at::Tensor broadcast_angles = angles.unsqueeze(head_axis).unsqueeze(pair_axis_);
    const at::Tensor sin = make_table(broadcast_angles.sin());
    cos_ = make_table(broadcast_angles.cos());
    sin_ = at::cat({-sin, sin}, pair_axis_);
  }

  /// Rotates channels [0, 2 * pairs) of `x`, [batch, heads, seq_len, head_dim]. Differentiable.
  at::Tensor operator()(const at::Tensor& x) const {
    const at::IntArrayRef pair_shape = sin_.sizes().slice(3);
    const int64_t rotary_dim = pair_shape[0] * pair_shape[1];
    if (rotary_dim < x.size(-1)) {
      const auto chunks = x.split_with_sizes({rotary_dim, x.size(-1) - rotary_dim}, -1);
      return at::cat({(*this)(chunks[0]), chunks[1]}, -1);
    }
    const at::Tensor pairs = to_accumulation_dtype(x).unflatten(-1, pair_shape);
    return (pairs * cos_).addcmul(pairs.flip(pair_axis_), sin_).flatten(-2).to(x.scalar_type());
  }

 private:
  /// The axis of size 2 when the channels are viewed as [2, pairs] or [pairs, 2].
  int64_t pair_axis_;
  at::Tensor cos_;
  /// Negated for each pair's first channel.
  at::Tensor sin_;
};

void rotate_queries_and_keys(Strategy& strategy, const Shard& x, ShardedQkv& qkv) {
  const auto make_rope_table = [&](const at::Tensor& positions) {
    return RopeTable(*x.case_.rope, strategy.angles(x, positions), qkv.q);
  };
  const Positions positions = strategy.positions(x);
  const RopeTable q_table = make_rope_table(positions.q);
  qkv.q = q_table(qkv.q);
  qkv.k = positions.kv.equal(positions.q) ? q_table(qkv.k) : make_rope_table(positions.kv)(qkv.k);
}

/// Returns the rank that owns `token`, or nullopt if `token` is not replicated. Each rank owns an
/// even chunk of a replicated segment and drops the rest, so that every token is counted once.
std::optional<int> find_replica_owner(const SequencePartition& partition, int64_t token) {
  for (const Segment& segment : partition.segments) {
    const int64_t offset = token - segment.start;
    if (segment.replicated && 0 <= offset && offset < segment.length) {
      return offset * std::ssize(partition.ranks) / segment.length;
    }
  }
  return std::nullopt;
}

bool is_owner(const SequencePartition& partition, int rank, int64_t token) {
  return find_replica_owner(partition, token).value_or(rank) == rank;
}

at::Tensor select_tokens(const at::Tensor& x, const IndexMap& indices) {
  return x.index_select(sequence_axis, to_index_tensor(indices).to(x.device()));
}

bool has_replicated_tokens(const SequencePartition& partition) {
  return partition.ranks.size() > 1 &&
         std::ranges::any_of(partition.segments, &Segment::replicated);
}

/// Returns the global indices of the tokens that each rank owns.
std::vector<IndexMap> list_owned_tokens(const SequencePartition& partition) {
  std::vector<IndexMap> owned = partition.ranks;
  for (int rank = 0; rank < std::ssize(owned); ++rank) {
    std::erase_if(owned[rank], [&](int64_t token) { return !is_owner(partition, rank, token); });
  }
  return owned;
}

at::Tensor select_owned_tokens(const at::Tensor& x, const SequencePartition& partition, int rank) {
  IndexMap indices;
  for (int64_t local_index = 0; local_index < x.size(sequence_axis); ++local_index) {
    if (is_owner(partition, rank, partition.ranks[rank][local_index])) {
      indices.push_back(local_index);
    }
  }
  return select_tokens(x, indices);
}

/// Inverts `select_owned_tokens` by gathering the dropped tokens from their owners. Differentiable.
at::Tensor restore_replicated_tokens(const at::Tensor& x, const SequencePartition& partition,
                                     const ProcessGroupPtr& group) {
  const int rank = group->getRank();
  // The result indexes the concatenation of `x` and every rank's replicated tokens, in rank order.
  std::map<int64_t, int64_t> gathered_index;
  AxisSplit split = {sequence_axis, SplitSizes(group->getSize())};
  for (int peer = 0; peer < group->getSize(); ++peer) {
    for (const int64_t token : partition.ranks[peer]) {
      if (find_replica_owner(partition, token) == peer) {
        gathered_index.emplace(token, x.size(sequence_axis) + std::ssize(gathered_index));
        ++split.sizes[peer];
      }
    }
  }
  IndexMap send_indices;
  IndexMap result_indices;
  int64_t local_index = 0;
  for (const int64_t token : partition.ranks[rank]) {
    const std::optional<int> owner = find_replica_owner(partition, token);
    result_indices.push_back(owner ? gathered_index.at(token) : local_index);
    if (owner == rank) {
      send_indices.push_back(local_index);
    }
    local_index += is_owner(partition, rank, token) ? 1 : 0;
  }
  const at::Tensor gathered = all_gather(select_tokens(x, send_indices), group, split);
  return select_tokens(at::cat({x, gathered}, sequence_axis), result_indices);
}

}  // namespace

AttentionBlock ShardedQkv::make_block(const at::Tensor& k, const at::Tensor& v,
                                      IndexMap indices) const {
  return {{q, k, v}, problem, q_indices[get_rank()], std::move(indices), first_head};
}

IndexMap concatenate_index_maps(const std::vector<IndexMap>& maps) {
  IndexMap indices;
  for (const IndexMap& map : maps) {
    indices.append_range(map);
  }
  return indices;
}

SplitSizes get_shard_sizes(const std::vector<IndexMap>& maps) {
  return maps | std::views::transform(std::ranges::ssize) | std::ranges::to<SplitSizes>();
}

Output Strategy::operator()(const Shard& x) {
  ShardedQkv qkv = load(x);
  if (x.case_.rope) {
    rotate_queries_and_keys(*this, x, qkv);
  }
  share_queries(x, qkv);
  share_keys(x, qkv);
  return store(x, restore_queries(x, attend(x, qkv)));
}

ShardedQkv Strategy::load(const Shard& x) {
  const auto to_bhsd = [&](const at::Tensor& t) {
    return as_bshd(t, x.case_.layout).transpose(1, 2);
  };
  const Qkv local = {to_bhsd(x.q), to_bhsd(x.k), to_bhsd(x.v)};
  const std::shared_ptr<const Problem> problem(x.plan, &x.plan->problem);
  return {local, x.group, problem, x.plan->q.ranks, x.plan->kv.ranks};
}

Positions Strategy::positions(const Shard& x) {
  return {x.q_positions(), x.kv_positions()};
}

at::Tensor Strategy::angles(const Shard& x, const at::Tensor& positions) {
  return rope_angles(*x.case_.rope, positions, x.case_.head_dim);
}

void Strategy::share_queries(const Shard& x, ShardedQkv& qkv) {
  if (has_replicated_tokens(x.plan->q)) {
    qkv.q = select_owned_tokens(qkv.q, x.plan->q, qkv.get_rank());
    qkv.q_indices = list_owned_tokens(x.plan->q);
  }
}

void Strategy::share_keys(const Shard& x, ShardedQkv& qkv) {
  if (has_replicated_tokens(x.plan->kv)) {
    qkv.k = select_owned_tokens(qkv.k, x.plan->kv, qkv.get_rank());
    qkv.v = select_owned_tokens(qkv.v, x.plan->kv, qkv.get_rank());
    qkv.kv_indices = list_owned_tokens(x.plan->kv);
  }
}

Partial Strategy::restore_queries(const Shard& x, const Partial& result) {
  if (!has_replicated_tokens(x.plan->q)) {
    return result;
  }
  const auto restore_tensor = [&](const at::Tensor& t) {
    return t.defined() ? restore_replicated_tokens(t, x.plan->q, x.group) : t;
  };
  return {restore_tensor(result.out), restore_tensor(result.lse)};
}

Output Strategy::store(const Shard& x, const Partial& result) {
  const bool is_packed_lse = x.case_.layout == Layout::thd && result.lse.defined();
  return {from_bshd(result.out.transpose(1, 2), x.case_.layout),
          is_packed_lse ? result.lse.squeeze(0) : result.lse};
}

Partial Strategy::forward(const AttentionBlock& block) {
  return compute_block_forward(block);
}

Qkv Strategy::backward(const AttentionBlock& block, const Partial& merged, const at::Tensor& dout) {
  return compute_block_backward(block, merged, dout);
}

Partial Strategy::merge(const Partial& a, const Partial& b) {
  return merge_partials(a, b);
}

Partial Strategy::attend_locally(const AttentionBlock& block) {
  const Partial result = forward(block);
  return attach_attention_backward(result, block, [this, block, result](const at::Tensor& dout) {
    return backward(block, result, dout);
  });
}

}  // namespace shardcheck::strategies
