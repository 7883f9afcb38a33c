#include "cpu/query_block.h"

#include <algorithm>
#include <cmath>

namespace shardcheck::cpu {

using simd::panel_width;

void QueryBlock::run_forward() {
  for (Panel& panel : get_panels()) {
    start_forward(panel);
  }
  for_each_step({}, [this](const TileStep& step) { step_forward(step); });
  for (Panel& panel : get_panels()) {
    finish_forward(panel);
  }
}

void QueryBlock::start_forward(Panel& panel) {
  panel.q = scratch_.allocate_tile(context_.get_head_dim(), panel.column_count);
  panel.out = scratch_.allocate_tile(context_.get_v_head_dim(), panel.column_count);
  panel.q_rows = task_.gradients ? scratch_.allocate_matrix(
                                       panel_width, get_scratch_stride(context_.get_head_dim()))
                                 : staging_;
  panel.load_tile(context_.inputs.q, context_.problem.get_scale(), context_.q_rotation,
                  panel.q_rows, panel.q);
  if (count_keys(panel.key_union) == 0) {
    std::fill(panel.out.data, panel.out.get_row(panel.out.row_count), 0.0);
  }
  // The sink is the first score. Without sinks it is -inf, and the first key zeroes its weight.
  panel.softmax.max.fill(context_.inputs.sinks[panel.queries.input_rows.head]);
  panel.softmax.sum.fill(1);
}

void QueryBlock::step_forward(const TileStep& step) {
  Panel& panel = step.panel;
  double* dst = step.cached_weights != nullptr ? step.cached_weights + panel_width : weights_;
  const simd::Tile weights = panel.compute_scores(context_, step.keys, step.kv.k, dst);
  simd::accumulate_weights(weights, panel.softmax);
  if (step.cached_weights != nullptr) {
    std::ranges::copy(panel.softmax.max, step.cached_weights);
  }
  accumulate_weighted_rows(step.kv.v, weights, panel.out,
                           step.is_first_step() ? simd::AccumulateMode::overwrite
                                                : simd::AccumulateMode::rescale_and_add,
                           panel.softmax.rescale.data(), task_.preloaded.get_memory(step.prefetch));
}

void QueryBlock::finish_forward(Panel& panel) {
  const simd::OnlineSoftmaxState& softmax = panel.softmax;
  const simd::RowSelection& rows = panel.queries.output_rows;
  panel.normalizer.fill(0);
  for (int64_t n = 0; n < rows.count; ++n) {
    panel.normalizer[n] = softmax.sum[n] == 0 ? 0 : 1 / softmax.sum[n];
    *context_.outputs.lse.at<double>(0, rows.batch, rows.head, rows[n]) =
        softmax.max[n] + std::log(softmax.sum[n]);
  }
  simd::scale_columns(panel.out, panel.normalizer.data());
  panel.store_tile(panel.out, 1, std::nullopt, staging_, context_.outputs.out);
}

}  // namespace shardcheck::cpu
