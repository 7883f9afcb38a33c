#include "registry.h"

#include <algorithm>

namespace shardcheck::faults {
namespace {

/// The gathered order is text 0, image 0, text 1, image 1, but the mask order is text, image.
struct MaskNotInterleaved : Ulysses {
  ShardedQkv load(const Shard& x) override {
    ShardedQkv qkv = Ulysses::load(x);
    qkv.kv_indices = make_contiguous_maps(qkv.kv_indices, qkv.problem->get_shape().kv_rows);
    return qkv;
  }
};

void align_top_left(AttentionOptions& options) {
  options.mask.align = MaskAlignment::top_left;
}

/// A left window of -1 requires key > query and causality key <= query, so all keys are masked.
struct UnlimitedWindowAsBound : AllGather {
  Partial forward(const AttentionBlock& block) override {
    const Mask& mask = block.problem->get_options().mask;
    return mask.causal && mask.window[0] == -1 ? make_empty_partial(block)
                                               : AllGather::forward(block);
  }
};

void decrement_left_window(AttentionOptions& options) {
  int64_t& left = options.mask.window[0];
  left -= left > 0 ? 1 : 0;
}

struct CausalInEveryBlock : Ring {
  Partial forward(const AttentionBlock& block) override {
    return compute_attention_forward(block, {.scale = block.problem->get_scale(), .causal = true});
  }
};

/// The index of rank 0's last query is too large by 1.
struct CausalMaskOffByOne : AllGather {
  ShardedQkv load(const Shard& x) override {
    ShardedQkv qkv = AllGather::load(x);
    if (IndexMap& indices = qkv.q_indices[0]; !indices.empty()) {
      indices.back() = std::min(indices.back() + 1, qkv.problem->get_shape().q_rows - 1);
    }
    return qkv;
  }
};

/// Passes the last key's index as an exclusive end.
struct DropsLastKey : Ulysses {
  ShardedQkv load(const Shard& x) override {
    ShardedQkv qkv = Ulysses::load(x);
    for (IndexMap& map : qkv.kv_indices) {
      std::ranges::replace(map, qkv.problem->get_shape().kv_rows - 1, padding_index);
    }
    return qkv;
  }
};

void drop_softcap(AttentionOptions& options) {
  options.softcap.reset();
}

struct MaskDisablesPacking : Ulysses {
  ShardedQkv load(const Shard& x) override {
    const AttentionOptions& options = x.plan->problem.get_options();
    const bool has_mask = options.key_mask.defined() || !options.mask.hidden_keys.empty();
    return has_mask ? with_mutated_options(Ulysses::load(x), drop_lengths) : Ulysses::load(x);
  }
};

void extend_first_document(AttentionOptions& options) {
  std::vector<int64_t>& documents = options.mask.documents;
  if (documents.size() == 1) {
    ++documents[0];
  } else if (documents.size() > 1 && documents[1] > 1) {
    ++documents[0];
    --documents[1];
  }
}

/// Flattens multi-axis position IDs, as code does that finds packed sequence starts in them.
struct PositionAxesAsSequences : Ulysses {
  Positions positions(const Shard& x) override {
    const auto flatten_ids = [](const at::Tensor& ids) { return ids.reshape({1, ids.numel(), 1}); };
    const Positions ids = Ulysses::positions(x);
    return {flatten_ids(ids.q), flatten_ids(ids.kv)};
  }
};

}  // namespace

void add_mask_faults(FaultRegistry& registry) {
  const Contract causal = {.masks = {MaskKind::causal}};
  const Contract windowed = {.masks = {MaskKind::causal, MaskKind::window}};
  registry.set_kind("Mask misaligned, dropped or misread");
  registry.add<MaskNotInterleaved>(
      "mask-not-interleaved",
      "does not reorder the text mask after gathering text and image shards",
      {.cause = "token-order"},
      {.masks = {MaskKind::none, MaskKind::key_padding}, .streams = true});
  registry.add<WithMutatedOptions<Decode, align_top_left>>(
      "always-top-left", "aligns the causal mask top-left when decoding",
      {.cause = "mask-alignment"}, {.masks = {MaskKind::causal}, .cross = true});
  registry.add<UnlimitedWindowAsBound>("unlimited-window-as-bound",
                                       "treats a window of -1 (unlimited) as a bound",
                                       {.cause = "zero-rows"}, windowed);
  registry.add<WithMutatedOptions<Ring, decrement_left_window>>(
      "window-one-short", "counts the query itself in its left window", {.cause = "misses-keys"},
      windowed);
  registry.add<CausalInEveryBlock>("causal-in-every-block",
                                   "applies a local causal mask to earlier ranks' blocks too",
                                   {.cause = "misses-keys"}, causal);
  registry.add<CausalMaskOffByOne>("sees-one-key-ahead",
                                   "rank 0's last query attends to the next key",
                                   {.cause = "sees-future"}, causal);
  registry.add<DropsLastKey>("drops-last-key", "masks the last key for every query",
                             {.cause = "misses-keys"});
  registry.add<WithMutatedOptions<Ring, drop_softcap>>(
      "ignores-softcap", "does not pass the softcap to its kernel", {.cause = "ignored-option"},
      {.softcap = true});

  registry.set_kind("Document boundaries in packed input");
  registry.add<WithMutatedOptions<Ring, drop_lengths>>(
      "pack-as-one-document", "treats a packed batch as one sequence",
      {.cause = "sees-other-document"}, {.layouts = {Layout::thd}, .masks = {MaskKind::causal}});
  registry.add<MaskDisablesPacking>(
      "mask-disables-packing", "ignores cu_seqlens when there is a key mask",
      {.cause = "sees-other-document"},
      {.layouts = {Layout::thd}, .masks = {MaskKind::none, MaskKind::key_padding}});
  registry.add<WithMutatedOptions<AllGather, extend_first_document>>(
      "document-ends-one-late", "extends the first document by one token",
      {.cause = "sees-other-document"}, {.masks = {MaskKind::documents}});
  registry.add<PositionAxesAsSequences>(
      "position-axes-as-sequences",
      "treats three-axis position IDs as a packed batch three times as long",
      {.verdict = Verdict::crashed},
      {.layouts = {Layout::thd}, .rope = true, .rope_variants = true});
}

}  // namespace shardcheck::faults
