#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

namespace shardcheck {

/// The position of the diagonal when a sequence has Sq queries and Sk keys, excluding padding:
/// query i aligns with key i (`top_left`) or with key i + Sk - Sq (`bottom_right`).
enum class MaskAlignment { top_left, bottom_right };

/// The keys of its sequence that a query attends to. A key must satisfy every condition that is
/// set. p is the query's aligned position and j the key's index, both relative to the sequence.
struct Mask {
  /// j <= p.
  bool causal = false;
  /// {left, right}: p - left <= j <= p + right, where -1 is unlimited.
  std::array<int64_t, 2> window = {-1, -1};
  /// Required if Sq != Sk and the mask or RoPE depends on p, since libraries' defaults differ.
  std::optional<MaskAlignment> align;
  /// If not 0, p and j must be in the same chunk of this many tokens.
  int64_t chunk = 0;
  /// With `causal`, the first `prefix` keys are exempt from j <= p, as in a prefix language model.
  int64_t prefix = 0;
  /// Lengths of the documents in every sequence; p and j must be in the same document. The
  /// remaining tokens form one more document.
  std::vector<int64_t> documents;
  /// Indices j of keys that are masked for all queries. Indices past a sequence's end are ignored.
  std::vector<int64_t> hidden_keys;

  bool operator==(const Mask&) const = default;
};

}  // namespace shardcheck
