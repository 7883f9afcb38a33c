#include "workload.h"

#include <shardcheck/reference/dense_mask.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <optional>
#include <ranges>

namespace shardcheck::benchmarks {
namespace {

/// One call of the flash kernel, with tensors as [1, heads, seq_len, head_dim].
struct FlashCall {
  at::Tensor q, k, v, dout;
  bool causal = false;
  std::optional<at::Tensor> mask;

  at::Tensor run_kernel() const {
    const auto [out, lse] =
        at::_scaled_dot_product_flash_attention_for_cpu(q, k, v, 0, causal, mask);
    if (dout.defined()) {
      at::_scaled_dot_product_flash_attention_for_cpu_backward(dout, q, k, v, out, lse, 0, causal,
                                                               mask);
    }
    return out;
  }
};

/// Builds the call for the `queries` of `sequence`, with only the keys that they attend to.
FlashCall make_flash_call(const Workload& workload, const Problem& problem, int64_t sequence,
                          KeyRange queries, bool heads_first) {
  const int64_t start = problem.get_q_layout().spans[sequence].start;
  const KeyRange keys{start + problem.key_range(sequence, queries.begin - start).begin,
                      start + problem.key_range(sequence, queries.end - 1 - start).end};
  const auto slice_tokens = [&](const at::Tensor& x, KeyRange range) {
    const at::Tensor view = x.slice(0, range.begin, range.end).transpose(0, 1).unsqueeze(0);
    return heads_first ? view.contiguous() : view;
  };
  const Mask& mask = workload.options.mask;
  // With is_causal, the kernel skips the tiles above the diagonal even if a mask is passed.
  FlashCall call{slice_tokens(workload.q, queries), slice_tokens(workload.k, keys),
                 slice_tokens(workload.v, keys),
                 workload.dout.defined() ? slice_tokens(workload.dout, queries) : at::Tensor(),
                 mask.causal && mask.prefix == 0 && queries.begin == keys.begin};
  if (problem.has_score_bias() || mask.window[0] >= 0 || mask.causal != call.causal) {
    const int64_t mask_row_count =
        workload.config.pattern == MaskPattern::key_mask ? 1 : queries.end - queries.begin;
    call.mask = additive_mask(problem, at::arange(queries.begin, queries.begin + mask_row_count),
                              at::arange(keys.begin, keys.end));
  }
  return call;
}

/// Builds one kernel call for each `chunk_size` queries of each sequence.
BaselineFunction make_baseline(const Workload& workload, int64_t chunk_size, bool heads_first) {
  const Problem problem = workload.make_problem();
  std::vector<FlashCall> calls;
  for (int64_t sequence = 0; sequence < std::ssize(problem.get_q_layout().spans); ++sequence) {
    const auto [batch, start, length] = problem.get_q_layout().spans[sequence];
    for (int64_t first = start; first < start + length; first += chunk_size) {
      calls.push_back(make_flash_call(workload, problem, sequence,
                                      {first, std::min(first + chunk_size, start + length)},
                                      heads_first));
    }
  }
  return [calls] {
    return calls | std::views::transform(&FlashCall::run_kernel) | std::ranges::to<std::vector>();
  };
}

}  // namespace

std::vector<BaselineFunction> make_baselines(const Workload& workload) {
  if (workload.config.pattern == MaskPattern::window) {
    // PyTorch has no sliding window, and one masked call is several times slower than chunks.
    return {make_baseline(workload, 32, true), make_baseline(workload, 64, true),
            make_baseline(workload, 128, true), make_baseline(workload, 256, true)};
  }
  const Mask& mask = workload.options.mask;
  const int64_t chunk_size = mask.chunk > 0    ? mask.chunk
                             : mask.prefix > 0 ? 256
                                               : workload.config.seq_len;
  return {make_baseline(workload, chunk_size, true), make_baseline(workload, chunk_size, false)};
}

}  // namespace shardcheck::benchmarks
