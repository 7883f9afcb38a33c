#include "workload.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <format>

namespace shardcheck::benchmarks {
namespace {

/// Generates cu_seqlens for document lengths that vary by a factor of about four.
std::vector<int64_t> generate_cu_seqlens(const BenchmarkConfig& config) {
  const at::Tensor ends = (at::rand({config.document_count}, at::kDouble) + 0.3).cumsum(0);
  const at::Tensor offsets = (ends / ends[-1] * config.seq_len).round().to(at::kLong);
  std::vector<int64_t> cu_seqlens(config.document_count + 1);
  std::copy_n(offsets.const_data_ptr<int64_t>(), config.document_count, cu_seqlens.begin() + 1);
  return cu_seqlens;
}

AttentionOptions make_attention_options(const BenchmarkConfig& config) {
  using enum MaskPattern;
  const int64_t seq_len = config.seq_len;
  switch (config.pattern) {
    case full:
      return {};
    case causal:
      return {.mask = {.causal = true}};
    case window:
      return {.mask = {.causal = true, .window = {seq_len / 8 - 1, -1}}};
    case documents:
      return {.q = {.cu_seqlens = generate_cu_seqlens(config)}, .mask = {.causal = true}};
    case chunked:
      return {.mask = {.causal = true, .chunk = seq_len / 8}};
    case prefix:
      return {.mask = {.causal = true, .prefix = seq_len / 4}};
    case key_mask:
      return {.key_mask = at::rand({1, seq_len}) > 0.1};
    case dense:
      return {.attn_mask = at::rand({seq_len, seq_len}) > 0.1};
    case bias:
      return {.bias = at::randn({config.heads, seq_len, seq_len}, at::kDouble)};
    case alibi:
      return {.mask = {.causal = true},
              .alibi_slopes = at::exp2(at::arange(1, config.heads + 1) * -8.0 / config.heads)};
  }
  return {};
}

}  // namespace

std::string BenchmarkConfig::get_name() const {
  constexpr std::array pattern_names = {"full",   "causal",   "window", "documents", "chunked",
                                        "prefix", "key_mask", "dense",  "bias",      "alibi"};
  return std::format("{}{}/tokens:{}/heads:{}x{}/{}", pattern_names[static_cast<int>(pattern)],
                     pattern == MaskPattern::documents ? std::format(":{}", document_count) : "",
                     seq_len, heads, head_dim, backward ? "backward" : "forward");
}

Workload::Workload(const BenchmarkConfig& config) : config(config) {
  at::manual_seed(0);
  options = make_attention_options(config);
  options.layout = Layout::thd;
  const auto generate_normal = [&] {
    const at::Tensor values = at::randn({config.seq_len, config.heads, config.head_dim});
    return values.to(at::kBFloat16).to(at::kDouble);
  };
  q = generate_normal();
  k = generate_normal();
  v = generate_normal();
  dout = config.backward ? generate_normal() : at::Tensor();
}

Workload Workload::to_bf16() const {
  Workload converted = *this;
  for (at::Tensor* x : {&converted.q, &converted.k, &converted.v, &converted.dout}) {
    *x = x->defined() ? x->to(at::kBFloat16) : *x;
  }
  return converted;
}

Workload Workload::to_strided() const {
  const at::Tensor fused = at::stack({q, k, v}, 2);
  Workload sliced = *this;
  sliced.q = fused.select(2, 0);
  sliced.k = fused.select(2, 1);
  sliced.v = fused.select(2, 2);
  return sliced;
}

double Workload::count_flops() const {
  const Problem problem = make_problem();
  int64_t score_count = 0;
  for (int64_t sequence = 0; sequence < std::ssize(problem.get_q_layout().spans); ++sequence) {
    for (int64_t query = 0; query < problem.get_q_layout().spans[sequence].length; ++query) {
      const KeyRange keys = problem.key_range(sequence, query);
      score_count += keys.end - keys.begin;
    }
  }
  return static_cast<double>(2 * score_count * config.heads * config.head_dim *
                             (config.backward ? 6 : 2));
}

}  // namespace shardcheck::benchmarks
