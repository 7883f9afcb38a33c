#include "cpu/query_block.h"

#include <algorithm>

namespace shardcheck::cpu {
namespace {

using simd::panel_width;

/// Returns each query's final softmax weight for its entry of `scores`.
simd::PerQuery compute_final_weights(const Panel& panel, const simd::PerQuery& scores) {
  simd::PerQuery weights = scores;
  const simd::Tile row{weights.data(), 1, panel.column_count};
  simd::exponentiate_tile(row, panel.softmax.max);
  simd::scale_columns(row, panel.normalizer.data());
  return weights;
}

void store_sink_gradients(const KernelContext& context, const Panel& panel) {
  const simd::RowSelection& rows = panel.queries.output_rows;
  simd::PerQuery sinks;
  sinks.fill(context.inputs.sinks[rows.head]);
  const simd::PerQuery weights = compute_final_weights(panel, sinks);
  for (int64_t n = 0; n < rows.count; ++n) {
    *context.sink_gradients.at<double>(0, rows.batch, rows.head, rows[n]) =
        -weights[n] * panel.delta[n];
  }
}

void add_bias_gradients(const KernelContext& context, const Panel& panel, KeyRange keys,
                        const simd::Tile& gradients) {
  const simd::RowSelection& rows = panel.queries.input_rows;
  const int64_t column =
      context.problem.get_kv_layout().spans[panel.queries.sequence].start + keys.begin;
  for (int64_t n = 0; n < rows.count; ++n) {
    auto* dbias = context.outputs.dbias.at<double>(rows.batch, rows.head, rows[n], column);
    for (int64_t key = 0; key < gradients.row_count; ++key) {
      dbias[key] += gradients.get_row(key)[n];
    }
  }
}

/// Computes sums += weights x, for `weights` [keys, query_count] and `x` [query_count, channels].
void accumulate_key_gradients(const simd::Tile& weights, int64_t query_count, simd::Matrix x,
                              int64_t channel_count, simd::Matrix sums,
                              std::span<const double> prefetch) {
  simd::run_gemm({.a = weights.data,
                  .a_row_stride = panel_width,
                  .a_depth_stride = 1,
                  .b = x,
                  .c = sums,
                  .row_count = weights.row_count,
                  .column_count = simd::round_up_to_simd_width(channel_count),
                  .depth = query_count,
                  .accumulate_mode = simd::AccumulateMode::add,
                  .prefetch = prefetch});
}

}  // namespace

void QueryBlock::run_backward(const AccumulationOrder& order) {
  for (Panel& panel : get_panels()) {
    start_backward(panel);
  }
  for_each_step(order, [this](const TileStep& step) { step_backward(step); });
  for (const Panel& panel : get_panels()) {
    panel.store_tile(panel.dq, context_.problem.get_scale(), context_.q_rotation, staging_,
                     context_.outputs.dq);
  }
}

void QueryBlock::start_backward(Panel& panel) {
  panel.dq = scratch_.allocate_tile(context_.get_head_dim(), panel.column_count);
  panel.dout = scratch_.allocate_tile(context_.get_v_head_dim(), panel.column_count);
  panel.dout_rows =
      scratch_.allocate_matrix(panel_width, get_scratch_stride(context_.get_v_head_dim()));
  panel.load_tile(context_.inputs.dout, 1, std::nullopt, panel.dout_rows, panel.dout);
  simd::dot_columns(panel.out, panel.dout.data, panel.delta);
  if (count_keys(panel.key_union) == 0) {
    std::fill(panel.dq.data, panel.dq.get_row(panel.dq.row_count), 0.0);
  }
  if (context_.sink_gradients) {
    store_sink_gradients(context_, panel);
  }
}

/// Returns the gradient of the step's scores, and writes its normalized weights to `weights_`.
simd::Tile QueryBlock::compute_score_gradients(const TileStep& step) {
  const Panel& panel = step.panel;
  const double* unscaled = weights_;
  simd::PerQuery factors = panel.normalizer;
  if (step.cached_weights != nullptr) {
    // Cached weights are relative to the running max at their step.
    std::copy_n(step.cached_weights, panel_width, factors.begin());
    factors = compute_final_weights(panel, factors);
    unscaled = step.cached_weights + panel_width;
  } else {
    simd::exponentiate_tile(
        panel.compute_scores(context_, step.keys, step.kv.k, weights_, softcap_derivatives_),
        panel.softmax.max);
  }
  const simd::Tile gradients =
      multiply_tile(step.kv.v, panel.dout, {gradients_, count_keys(step.keys), panel.column_count},
                    {unscaled, unscaled + count_keys(step.keys) * panel_width});
  simd::softmax_backward(gradients, unscaled, factors.data(), panel.delta, weights_);
  return gradients;
}

void QueryBlock::step_backward(const TileStep& step) {
  const Panel& panel = step.panel;
  const simd::Tile gradients = compute_score_gradients(step);
  if (context_.outputs.dbias.sizes[3] > 1) {
    add_bias_gradients(context_, panel, step.keys, gradients);
  }
  if (context_.problem.get_options().softcap) {
    for (int64_t key = 0; key < gradients.row_count; ++key) {
      simd::scale_columns({gradients.get_row(key), 1, panel.column_count},
                          softcap_derivatives_ + key * panel_width);
    }
  }
  accumulate_weighted_rows(
      step.kv.k, gradients, panel.dq,
      step.is_first_step() ? simd::AccumulateMode::overwrite : simd::AccumulateMode::add, nullptr,
      task_.preloaded.get_memory(step.prefetch));
  if (task_.gradients) {
    const KvRows sums = task_.gradients.slice_rows(step.keys.begin);
    const std::span<const double> prefetch = task_.gradients.get_memory(step.prefetch);
    const int64_t query_count = panel.queries.input_rows.count;
    accumulate_key_gradients(gradients, query_count, panel.q_rows, context_.get_head_dim(), sums.k,
                             prefetch.first(prefetch.size() / 2));
    accumulate_key_gradients({weights_, gradients.row_count}, query_count, panel.dout_rows,
                             context_.get_v_head_dim(), sums.v, prefetch.last(prefetch.size() / 2));
  }
}

}  // namespace shardcheck::cpu
