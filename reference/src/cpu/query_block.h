#pragma once

#include "cpu/accumulation_order.h"
#include "cpu/kernel_context.h"
#include "cpu/kv_loader.h"
#include "cpu/panel.h"
#include "cpu/scratch_arena.h"

#include <c10/util/FunctionRef.h>

#include <array>
#include <cstdint>
#include <span>

namespace shardcheck::cpu {

/// Up to `queries_per_block` queries against the keys of their task. At most one exists per thread.
class QueryBlock {
 public:
  QueryBlock(const KernelContext& context, const KvHeadTask& task, const QuerySelection& queries);

  /// Writes `out` and `lse`.
  void run_forward();

  /// Writes `dq`, and accumulates into the task's gradients and `dbias`. Call after `run_forward`.
  void run_backward(const AccumulationOrder& order);

 private:
  /// One panel against the keys of one tile that are in its range.
  struct TileStep {
    Panel& panel;
    KeyRange keys;
    KvRows kv;
    /// The panel's running max after this step, then its weights. Null if weights are not cached.
    double* cached_weights;
    /// The keys of the next tile that this step prefetches. Empty without `task_.preloaded`.
    KeyRange prefetch;

    bool is_first_step() const { return keys.begin == panel.key_union.begin; }
  };

  std::span<Panel> get_panels() { return std::span(panels_).first(panel_count_); }
  KeyRange find_key_ranges(const QuerySelection& queries);
  int64_t count_cached_rows();
  int64_t compute_scratch_size();

  /// Calls `f` with each step in a fixed order, and synchronizes on `order` for each tile.
  void for_each_step(const AccumulationOrder& order, c10::function_ref<void(const TileStep&)> f);

  void start_forward(Panel& panel);
  void step_forward(const TileStep& step);
  void finish_forward(Panel& panel);

  void start_backward(Panel& panel);
  void step_backward(const TileStep& step);
  simd::Tile compute_score_gradients(const TileStep& step);

  const KernelContext& context_;
  const KvHeadTask& task_;
  std::array<Panel, queries_per_block / simd::panel_width> panels_;
  int64_t panel_count_ = 0;
  KeyRange keys_;
  int64_t cached_row_count_;

  ScratchArena scratch_;
  /// A panel's rows while they are loaded or stored.
  simd::Matrix staging_;
  /// The current tile, unless the task preloaded its keys.
  KvRows tile_;
  /// Each is [keys_per_tile, panel_width].
  double* weights_ = nullptr;
  double* gradients_ = nullptr;
  double* softcap_derivatives_ = nullptr;
  /// The forward pass's weights, which save the backward pass a GEMM and an exp. May be null.
  double* cached_weights_ = nullptr;
};

}  // namespace shardcheck::cpu
