#pragma once

#include <shardcheck/reference/layout.h>
#include <shardcheck/reference/mask.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>

namespace shardcheck::detail {

inline constexpr double masked_score = -std::numeric_limits<double>::infinity();

/// Token `index` of a sequence. Converts to false for sequence padding and shard padding.
struct TokenIndex {
  int64_t sequence = -1;
  int64_t index = 0;

  explicit operator bool() const { return sequence >= 0; }
};

/// Locates `token`, an index on the sequence axis of entry `batch`, or -1 for shard padding.
inline TokenIndex find_token(const SequenceLayout& sequences, int64_t batch, int64_t token) {
  const auto next_span = std::ranges::upper_bound(
      sequences.spans, std::pair{batch, token}, {},
      [](const SequenceSpan& sequence) { return std::pair{sequence.batch, sequence.start}; });
  const int64_t index = next_span - sequences.spans.begin() - 1;
  if (index < 0) {
    return {};
  }
  const SequenceSpan& sequence = sequences.spans[index];
  const bool is_inside = sequence.batch == batch && token < sequence.start + sequence.length;
  return is_inside ? TokenIndex{index, token - sequence.start} : TokenIndex{};
}

/// Returns the index of the key that a sequence's first query aligns with.
inline int64_t get_diagonal_offset(const Mask& mask, const SequenceSpan& queries,
                                   const SequenceSpan& keys) {
  return mask.align == MaskAlignment::bottom_right ? keys.length - queries.length : 0;
}

}  // namespace shardcheck::detail
