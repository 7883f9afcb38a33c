#include <shardcheck/strategies/hybrid.h>

#include <ranges>
#include <string>
#include <utility>

namespace shardcheck::strategies {
namespace {

bool should_use_ring(const Shard& x) {
  const std::string& name = x.case_.mesh.axes.front().name;
  const bool is_named = x.case_.mesh.axes.size() == 1 && (name == "ring" || name == "ulysses");
  return is_named ? name == "ring" : x.case_.heads % x.group->getSize() != 0;
}

std::vector<IndexMap> select_index_maps(const std::vector<IndexMap>& maps,
                                        const std::vector<int>& ranks) {
  return ranks | std::views::transform([&](int rank) { return maps[rank]; }) |
         std::ranges::to<std::vector>();
}

}  // namespace

Partial Hybrid::attend(const Shard& x, const ShardedQkv& qkv) {
  const Mesh& mesh = x.case_.mesh;
  ring_layout_ = {};
  if (mesh.axes.size() != 2) {
    return should_use_ring(x) ? ring_.attend(x, qkv) : Ulysses::attend(x, qkv);
  }
  std::string ring_axis = mesh.axes[0].name;
  std::string ulysses_axis = mesh.axes[1].name;
  if (ring_axis == "ulysses" || ulysses_axis == "ring") {
    std::swap(ring_axis, ulysses_axis);
  }

  // After the all-to-all, each ring rank has all tokens of its Ulysses group.
  ring_layout_.group = x.axes.at(ring_axis);
  for (const int peer : mesh.get_axis_ranks(ring_axis, qkv.get_rank())) {
    const std::vector<int> ulysses_ranks = mesh.get_axis_ranks(ulysses_axis, peer);
    ring_layout_.q_indices.push_back(
        concatenate_index_maps(select_index_maps(qkv.q_indices, ulysses_ranks)));
    ring_layout_.kv_indices.push_back(
        concatenate_index_maps(select_index_maps(qkv.kv_indices, ulysses_ranks)));
  }
  const std::vector<int> ulysses_ranks = mesh.get_axis_ranks(ulysses_axis, qkv.get_rank());
  return Ulysses::attend(x, {Qkv(qkv), x.axes.at(ulysses_axis), qkv.problem,
                             select_index_maps(qkv.q_indices, ulysses_ranks),
                             select_index_maps(qkv.kv_indices, ulysses_ranks)});
}

at::Tensor Hybrid::attend_heads(const Shard& x, const AttentionBlock& block) {
  if (!ring_layout_.group) {
    return Ulysses::attend_heads(x, block);
  }
  ShardedQkv ring_qkv = ring_layout_;
  static_cast<Qkv&>(ring_qkv) = block;
  ring_qkv.problem = block.problem;
  ring_qkv.first_head = block.first_head;
  return ring_.attend(x, ring_qkv).out;
}

}  // namespace shardcheck::strategies
