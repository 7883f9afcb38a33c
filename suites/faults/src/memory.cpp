#include "registry.h"

#include <c10/util/strides.h>

#include <map>
#include <memory>
#include <optional>
#include <utility>

namespace shardcheck::faults {
namespace {

/// Models a kernel that takes only a data pointer and sizes.
struct IgnoresStrides : Ring {
  ShardedQkv load(const Shard& x) override {
    Shard contiguous = x;
    for (at::Tensor* tensor : {&contiguous.k, &contiguous.v}) {
      *tensor = tensor->as_strided(tensor->sizes(), c10::contiguous_strides(tensor->sizes()));
    }
    return Ring::load(contiguous);
  }
};

/// Multiplies Q by the scale in place, to avoid a copy.
struct ScalesQInPlace : AllGather {
  Partial forward(const AttentionBlock& block) override {
    ScoreOptions options = make_score_options(block);
    block.q.detach().mul_(std::exchange(options.scale, 1));
    return compute_attention_forward(block, options);
  }
};

struct StaleShardSizes : Ulysses {
  ShardSizes exchange_shard_sizes(const Shard& x, const ShardedQkv& qkv) override {
    if (!cached_sizes) {
      cached_sizes = Ulysses::exchange_shard_sizes(x, qkv);
    }
    return *cached_sizes;
  }

  std::optional<ShardSizes> cached_sizes;
};

/// From 9 to 10 tokens on 2 ranks, rank 0 hits and rank 1 misses.
struct CacheKeyedOnLocalShape : Ulysses {
  ShardSizes exchange_shard_sizes(const Shard& x, const ShardedQkv& qkv) override {
    const int64_t q_len = qkv.q.size(sequence_axis);
    if (!sizes_by_length.contains(q_len)) {
      sizes_by_length[q_len] = Ulysses::exchange_shard_sizes(x, qkv);
    }
    return sizes_by_length[q_len];
  }

  std::map<int64_t, ShardSizes> sizes_by_length;
};

/// Caches the sequence lengths with the tensor shape as the key.
struct StaleLengths : AllGather {
  ShardedQkv load(const Shard& x) override {
    ShardedQkv qkv = AllGather::load(x);
    const AttentionShape& shape = qkv.problem->get_shape();
    const std::vector<int64_t> key = {shape.batch, shape.q_rows, shape.heads, shape.head_dim};
    qkv.problem = problems_by_shape.try_emplace(key, qkv.problem).first->second;
    return qkv;
  }

  std::map<std::vector<int64_t>, std::shared_ptr<const Problem>> problems_by_shape;
};

}  // namespace

void add_memory_faults(FaultRegistry& registry) {
  registry.set_kind("Non-contiguous or shared tensors");
  registry.add<IgnoresStrides>("ignores-strides",
                               "reads strided K and V as if they were contiguous",
                               {.cause = "stray-nan"}, {.strided = true});
  registry.add<ScalesQInPlace>("scales-q-in-place", "overwrites the caller's Q with the scaled Q",
                               {.cause = "changed-input"});

  registry.set_kind("Stale state across calls");
  registry.add<StaleShardSizes>("stale-shard-sizes",
                                "reuses the first request's shard sizes in later requests",
                                {.verdict = Verdict::crashed});
  registry.add<CacheKeyedOnLocalShape>(
      "cache-keyed-on-local-shape",
      "keys its shard size cache on the local length, so only some ranks hit",
      {.verdict = Verdict::misuse});
  registry.add<StaleLengths>(
      "stale-lengths", "reuses the sequence lengths of an earlier packed batch of the same shape",
      {.cause = "stale-state"}, {.layouts = {Layout::thd}});
}

}  // namespace shardcheck::faults
