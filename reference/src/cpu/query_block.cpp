#include "cpu/query_block.h"

#include <algorithm>
#include <utility>

namespace shardcheck::cpu {
namespace {

using simd::panel_width;

/// Above this key count, cached weights exceed the CPU cache and use too much memory per thread.
constexpr int64_t max_cached_keys = 8192;

thread_local ScratchBuffer block_buffer;

int64_t get_max_stride(const KernelContext& context) {
  return get_scratch_stride(std::max(context.get_head_dim(), context.get_v_head_dim()));
}

}  // namespace

QueryBlock::QueryBlock(const KernelContext& context, const KvHeadTask& task,
                       const QuerySelection& queries)
    : context_(context),
      task_(task),
      keys_(find_key_ranges(queries)),
      cached_row_count_(count_cached_rows()),
      scratch_(block_buffer, compute_scratch_size()) {
  staging_ = scratch_.allocate_matrix(panel_width, get_max_stride(context));
  tile_ = KvRows::allocate_rows(context, task.preloaded ? 0 : keys_per_tile, scratch_);
  weights_ = scratch_.allocate_matrix(keys_per_tile, panel_width).data;
  gradients_ = scratch_.allocate_matrix(keys_per_tile, panel_width).data;
  softcap_derivatives_ = scratch_.allocate_matrix(keys_per_tile, panel_width).data;
  if (cached_row_count_ > 0) {
    cached_weights_ = scratch_.allocate_matrix(cached_row_count_, panel_width).data;
  }
}

KeyRange QueryBlock::find_key_ranges(const QuerySelection& queries) {
  KeyRange keys;
  for (int64_t first = 0; first < queries.input_rows.count; first += panel_width) {
    Panel& panel = panels_[panel_count_++];
    panel.queries = queries.slice(first, panel_width);
    panel.find_key_ranges(context_.problem);
    keys = merge_ranges(keys, panel.key_union);
  }
  return keys;
}

int64_t QueryBlock::count_cached_rows() {
  // The softcap's derivative needs the scores, not the weights.
  if (!context_.inputs.dout || context_.problem.get_options().softcap ||
      count_keys(keys_) > max_cached_keys) {
    return 0;
  }
  const int64_t tile_count = simd::ceil_div(count_keys(keys_), keys_per_tile);
  return panel_count_ * (count_keys(keys_) + tile_count);
}

int64_t QueryBlock::compute_scratch_size() {
  // Each panel has six [channels, panel_width] arrays, and `staging_` is one more.
  const int64_t channel_count = (6 * panel_count_ + 1) * get_max_stride(context_);
  return (channel_count + 3 * keys_per_tile + cached_row_count_) * panel_width +
         KvRows::get_stride(context_) * keys_per_tile;
}

void QueryBlock::for_each_step(const AccumulationOrder& order,
                               c10::function_ref<void(const TileStep&)> f) {
  double* cached_weights = cached_weights_;
  const int64_t prefetch_key_count = keys_per_tile / panel_count_;
  for (int64_t first = keys_.begin; first < keys_.end; first += keys_per_tile) {
    const KeyRange tile = intersect_ranges({first, first + keys_per_tile}, keys_);
    bool is_loaded = static_cast<bool>(task_.preloaded);
    int64_t prefetch_begin = tile.end;
    order.wait_for_keys(tile);
    for (Panel& panel : get_panels()) {
      const KeyRange keys = intersect_ranges(tile, panel.key_union);
      if (!panel.has_key_in_range(keys)) {
        continue;
      }
      if (!std::exchange(is_loaded, true)) {
        load_keys(context_, task_, tile, tile_);
      }
      const KeyRange prefetch{prefetch_begin,
                              std::min(prefetch_begin + prefetch_key_count, keys_.end)};
      prefetch_begin = prefetch.end;
      f({panel, keys,
         task_.preloaded ? task_.preloaded.slice_rows(keys.begin)
                         : tile_.slice_rows(keys.begin - first),
         cached_weights, task_.preloaded ? prefetch : KeyRange{}});
      if (cached_weights != nullptr) {
        cached_weights += (1 + count_keys(keys)) * panel_width;
      }
    }
    order.publish_progress(tile.end);
  }
}

}  // namespace shardcheck::cpu
