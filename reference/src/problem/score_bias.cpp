#include <shardcheck/reference/problem.h>

#include "tensor/strided_view.h"
#include "tensor/token_index.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace shardcheck {
namespace {

using detail::make_strided_view;
using detail::masked_score;

/// Returns `score` or -inf. Branchless, since an irregular mask would cause mispredictions.
double mask_score_unless(bool is_unmasked, double score) {
  const uint64_t keep_bits = -static_cast<uint64_t>(is_unmasked);
  return std::bit_cast<double>((std::bit_cast<uint64_t>(score) & keep_bits) |
                               (std::bit_cast<uint64_t>(masked_score) & ~keep_bits));
}

/// Prefetches the `size` elements after `run`, which the next tile reads. The kernel reads a short
/// run of each row of a mask or bias, a pattern that the hardware prefetcher does not detect.
template <typename T>
void prefetch_next_run(const T* run, int64_t stride, int64_t size, int64_t remaining_key_count) {
  constexpr int64_t elements_per_line = 64 / sizeof(T);
  for (int64_t n = 0; n < std::min(size, remaining_key_count); n += elements_per_line) {
    __builtin_prefetch(run + (size + n) * stride, /*rw=*/0, /*locality=*/2);
  }
}

void apply_boolean_mask(const bool* is_unmasked, int64_t stride, std::span<double> scores) {
  for (int64_t n = 0; n < std::ssize(scores); ++n) {
    scores[n] = mask_score_unless(is_unmasked[n * stride], scores[n]);
  }
}

template <typename T>
void add_bias(const T* bias, int64_t stride, std::span<double> scores) {
  for (int64_t n = 0; n < std::ssize(scores); ++n) {
    // Adding -inf would not mask a NaN score.
    const auto term = static_cast<double>(bias[n * stride]);
    scores[n] = mask_score_unless(term != masked_score, scores[n] + term);
  }
}

/// `diagonal` is the index in `scores` of the key that has no penalty.
void add_alibi(double slope, int64_t diagonal, std::span<double> scores) {
  for (int64_t n = 0; n < std::ssize(scores); ++n) {
    scores[n] -= slope * std::abs(static_cast<double>(diagonal - n));
  }
}

}  // namespace

/// The terms of a score that a key range cannot express. The tensors are read in place, since a
/// copy would be quadratic in the sequence length.
struct detail::ScoreBias {
  std::vector<int64_t> sorted_masked_keys;
  StridedView key_mask, attn_mask, bias, alibi_slopes;
};

void Problem::initialize_score_bias() {
  detail::ScoreBias terms{options_.mask.hidden_keys, make_strided_view(options_.key_mask),
                          make_strided_view(options_.attn_mask), make_strided_view(options_.bias),
                          make_strided_view(options_.alibi_slopes)};
  std::ranges::sort(terms.sorted_masked_keys);
  if (!terms.sorted_masked_keys.empty() || terms.key_mask || terms.attn_mask || terms.bias ||
      terms.alibi_slopes) {
    score_bias_ = std::make_shared<detail::ScoreBias>(std::move(terms));
  }
}

bool Problem::has_per_query_score_bias() const {
  return score_bias_ && (score_bias_->alibi_slopes || score_bias_->attn_mask.strides[2] != 0 ||
                         score_bias_->bias.strides[2] != 0);
}

void Problem::add_score_bias(int64_t sequence, int64_t head, int64_t query, int64_t first_key,
                             std::span<double> scores) const {
  if (!score_bias_ || scores.empty()) {
    return;
  }
  const auto& [masked_keys, key_mask, attn_mask, bias, alibi_slopes] = *score_bias_;
  const SequenceSpan& queries = q_.spans[sequence];
  const SequenceSpan& keys = kv_.spans[sequence];
  const int64_t row = queries.start + query;
  const int64_t column = keys.start + first_key;
  const int64_t remaining_key_count = keys.length - first_key - std::ssize(scores);
  if (alibi_slopes) {
    alibi_slopes.visit_data([&](const auto* slopes) {
      add_alibi(static_cast<double>(slopes[alibi_slopes.get_offset(0, 0, sequence, head)]),
                query + keys.length - queries.length - first_key, scores);
    });
  }
  if (bias) {
    bias.visit_data([&](const auto* values) {
      const auto* run = values + bias.get_offset(keys.batch, head, row, column);
      prefetch_next_run(run, bias.strides[3], std::ssize(scores), remaining_key_count);
      add_bias(run, bias.strides[3], scores);
    });
  }
  if (attn_mask) {
    const bool* run = attn_mask.at<bool>(keys.batch, head, row, column);
    prefetch_next_run(run, attn_mask.strides[3], std::ssize(scores), remaining_key_count);
    apply_boolean_mask(run, attn_mask.strides[3], scores);
  }
  if (key_mask) {
    apply_boolean_mask(key_mask.at<bool>(0, 0, keys.batch, column), key_mask.strides[3], scores);
  }
  for (auto key = std::ranges::lower_bound(masked_keys, first_key);
       key != masked_keys.end() && *key < first_key + std::ssize(scores); ++key) {
    scores[*key - first_key] = masked_score;
  }
}

}  // namespace shardcheck
