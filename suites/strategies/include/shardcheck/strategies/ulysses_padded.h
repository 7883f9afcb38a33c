#pragma once

#include <shardcheck/strategies/padding_hook.h>
#include <shardcheck/strategies/ulysses.h>

namespace shardcheck::strategies {

/// Ulysses on equal shards: `call_padded` pads every shard to the largest, the padding is masked,
/// and the output is trimmed.
class UlyssesPadded : public Ulysses {
 public:
  Partial attend(const Shard& x, const ShardedQkv& qkv) override;

  /// Returns the plan for "q", "k", "v" and "out", and for "q_indices" and "kv_indices": the token
  /// indices of all ranks, from which the mask is derived.
  virtual PaddingPlan make_padding_plan(const ShardSizes& token_counts);
};

}  // namespace shardcheck::strategies
