#include "problem/validate.h"

#include "common/check_argument.h"
#include "tensor/strided_view.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace shardcheck::detail {
namespace {

/// Token counts up to this value can be added without overflow.
constexpr int64_t max_token_count = int64_t{1} << 53;

bool is_token_count(int64_t value) {
  return value >= 0 && value <= max_token_count;
}

void check_positive(double value, std::string_view argument) {
  check_argument(std::isfinite(value) && value > 0, "{} must be positive and finite, got {}",
                 argument, value);
}

void check_dtype(const at::Tensor& x, bool is_valid, std::string_view argument,
                 std::string_view expected) {
  check_dense(x, argument);
  check_argument(is_valid, "{} must have dtype {}, got {}", argument, expected,
                 c10::toString(x.scalar_type()));
}

void check_broadcast(const at::Tensor& x, const AttentionShape& shape, std::string_view argument) {
  const std::array full_shape = {shape.batch, shape.heads, shape.q_rows, shape.kv_rows};
  const auto is_valid_size = [](int64_t size, int64_t full_size) {
    return size == 1 || size == full_size;
  };
  check_argument(x.dim() <= 4 && std::equal(x.sizes().rbegin(), x.sizes().rend(),
                                            full_shape.rbegin(), is_valid_size),
                 "{} must broadcast to [batch, heads, q_rows, kv_rows] = {}, got shape {}",
                 argument, full_shape, x.sizes());
}

void check_mask(const Mask& mask) {
  check_argument(mask.window[0] >= -1 && mask.window[1] >= -1,
                 "mask.window must have entries >= 0, or -1 for unlimited, got {}", mask.window);
  check_argument(is_token_count(mask.chunk), "mask.chunk must be in [0, 2^53], got {}", mask.chunk);
  check_argument(mask.prefix >= 0, "mask.prefix must be >= 0, got {}", mask.prefix);
  check_argument(mask.prefix == 0 || mask.causal,
                 "mask.prefix must be 0 without mask.causal, got {}", mask.prefix);
  int64_t total = 0;
  for (const int64_t length : mask.documents) {
    check_argument(is_token_count(length) && is_token_count(total + length),
                   "mask.documents must have lengths >= 0 with a sum <= 2^53, got {}",
                   mask.documents);
    total += length;
  }
  check_argument(std::ranges::all_of(mask.hidden_keys, [](int64_t key) { return key >= 0; }),
                 "mask.hidden_keys must have indices >= 0, got {}", mask.hidden_keys);
}

void check_alignment(const AttentionOptions& options, const SequenceLayout& q,
                     const SequenceLayout& kv) {
  const Mask& mask = options.mask;
  const bool needs_alignment = mask.causal || mask.window[0] >= 0 || mask.window[1] >= 0 ||
                               mask.chunk > 0 || !mask.documents.empty() ||
                               (options.rope && !options.q_positions.defined());
  for (size_t n = 0; needs_alignment && !mask.align && n < q.spans.size(); ++n) {
    check_argument(
        q.spans[n].length == kv.spans[n].length,
        "mask.align must be top_left or bottom_right, since sequence {} has {} queries and {} keys "
        "and libraries' defaults differ, got no value",
        n, q.spans[n].length, kv.spans[n].length);
  }
}

void check_score_tensors(const AttentionShape& shape, const AttentionOptions& options,
                         int64_t sequence_count) {
  if (const at::Tensor& x = options.key_mask; x.defined()) {
    check_dtype(x, x.scalar_type() == at::kBool, "key_mask", "bool");
    check_argument(
        x.dim() == 2 && (x.size(0) == 1 || x.size(0) == shape.batch) && x.size(1) == shape.kv_rows,
        "key_mask must have shape [batch or 1, kv_rows] = [{}, {}], got {}", shape.batch,
        shape.kv_rows, x.sizes());
  }
  if (const at::Tensor& x = options.attn_mask; x.defined()) {
    check_dtype(x, x.scalar_type() == at::kBool, "attn_mask",
                "bool (pass an additive mask as bias)");
    check_broadcast(x, shape, "attn_mask");
  }
  if (const at::Tensor& x = options.bias; x.defined()) {
    check_dtype(x, x.is_floating_point(), "bias", "floating-point");
    check_broadcast(x, shape, "bias");
  }
  if (const at::Tensor& x = options.alibi_slopes; x.defined()) {
    check_dtype(x, x.is_floating_point(), "alibi_slopes", "floating-point");
    check_argument(
        x.sizes().equals({shape.heads}) || x.sizes().equals({sequence_count, shape.heads}),
        "alibi_slopes must have shape [heads] = [{0}] or [sequences, heads] = [{1}, {0}], got {2}",
        shape.heads, sequence_count, x.sizes());
  }
  if (const at::Tensor& x = options.sinks; x.defined()) {
    check_dtype(x, x.is_floating_point(), "sinks", "floating-point");
    check_argument(x.sizes().equals({shape.heads}), "sinks must have shape [heads] = [{}], got {}",
                   shape.heads, x.sizes());
  }
}

void check_optional_positions(const at::Tensor& positions, const std::optional<Rope>& rope,
                              const SequenceLayout& sequences, std::string_view argument) {
  if (positions.defined()) {
    check_argument(rope.has_value(), "{} must be undefined without rope, got a tensor", argument);
    check_positions(positions, *rope, sequences.batch, sequences.seq_len, argument);
  }
}

void check_rope_channels(const Rope& rope, int64_t head_dim) {
  const auto is_valid_size = [&](int64_t size) {
    return size >= 0 && size % 2 == 0 && size <= head_dim;
  };
  check_argument(is_valid_size(rope.rotary_dim),
                 "rope.rotary_dim must be even and in [0, head_dim = {}], got {}", head_dim,
                 rope.rotary_dim);
  const int64_t rotary_dim = rope.rotary_dim > 0 ? rope.rotary_dim : head_dim;
  check_argument(is_valid_size(rotary_dim),
                 "head_dim must be even for RoPE without rope.rotary_dim, got {}", head_dim);
  check_argument(
      rope.axes.empty() || (std::ranges::all_of(rope.axes, is_valid_size) &&
                            std::reduce(rope.axes.begin(), rope.axes.end()) == rotary_dim),
      "rope.axes must be even sizes that sum to the {} rotated channels, got {}", rotary_dim,
      rope.axes);
}

void check_rope_scaling(const Rope& rope) {
  check_positive(rope.factor, "rope.factor");
  check_argument(rope.scaling != RopeScaling::none || rope.factor == 1,
                 "rope.factor must be 1 without rope.scaling, got {}", rope.factor);
  check_positive(static_cast<double>(rope.original_length), "rope.original_length");
  if (rope.scaling == RopeScaling::yarn) {
    check_positive(rope.beta_fast, "rope.beta_fast");
    check_positive(rope.beta_slow, "rope.beta_slow");
    check_positive(rope.attention_factor.value_or(1), "rope.attention_factor");
    check_argument(rope.beta_fast >= rope.beta_slow,
                   "rope.beta_fast must be >= rope.beta_slow = {}, got {}", rope.beta_slow,
                   rope.beta_fast);
    check_argument(rope.theta > 1, "rope.theta must be > 1 for YaRN, got {}", rope.theta);
  }
  if (rope.scaling == RopeScaling::llama3) {
    check_positive(rope.low_freq_factor, "rope.low_freq_factor");
    check_argument(rope.high_freq_factor > rope.low_freq_factor,
                   "rope.high_freq_factor must be > rope.low_freq_factor = {}, got {}",
                   rope.low_freq_factor, rope.high_freq_factor);
  }
}

}  // namespace

void check_shape(const AttentionShape& shape) {
  for (const auto& [size, name] :
       {std::pair{shape.heads, "heads"}, std::pair{shape.kv_heads, "kv_heads"},
        std::pair{shape.head_dim, "head_dim"}, std::pair{shape.v_head_dim, "v_head_dim"}}) {
    check_argument(size >= 1, "{} must be >= 1, got {}", name, size);
  }
  check_argument(shape.heads % shape.kv_heads == 0, "kv_heads must divide heads = {}, got {}",
                 shape.heads, shape.kv_heads);
}

void check_options(const AttentionShape& shape, const AttentionOptions& options,
                   const SequenceLayout& q, const SequenceLayout& kv) {
  check_argument(q.spans.size() == kv.spans.size(), "kv must have the {} sequences of q, got {}",
                 q.spans.size(), kv.spans.size());
  check_argument(std::isfinite(options.scale.value_or(1)), "scale must be finite, got {}",
                 options.scale.value_or(1));
  check_positive(options.softcap.value_or(1), "softcap");
  check_mask(options.mask);
  check_alignment(options, q, kv);
  check_score_tensors(shape, options, std::ssize(q.spans));
  if (options.rope) {
    check_rope(*options.rope, shape.head_dim);
  }
  check_optional_positions(options.q_positions, options.rope, q, "q_positions");
  check_optional_positions(options.kv_positions, options.rope, kv, "kv_positions");
}

void check_rope(const Rope& rope, int64_t head_dim) {
  check_argument(head_dim >= 1, "head_dim must be >= 1, got {}", head_dim);
  check_positive(rope.theta, "rope.theta");
  check_argument(rope.offset >= -max_token_count && rope.offset <= max_token_count,
                 "rope.offset must be in [-2^53, 2^53], got {}", rope.offset);
  check_rope_channels(rope, head_dim);
  check_rope_scaling(rope);
}

void check_positions(const at::Tensor& positions, const Rope& rope, int64_t batch, int64_t seq_len,
                     std::string_view argument) {
  check_dtype(positions, positions.scalar_type() == at::kLong, argument, "int64");
  const int64_t axes = get_position_axis_count(rope);
  check_argument(positions.sizes().equals({batch, seq_len, axes}) ||
                     positions.sizes().equals({1, seq_len, axes}),
                 "{} must have shape [batch or 1, seq_len, axes] = [{}, {}, {}], got {}", argument,
                 batch, seq_len, axes, positions.sizes());
}

}  // namespace shardcheck::detail
