#pragma once

#include "cpu/rope_kernel.h"
#include "error_bound/roundoff.h"
#include "tensor/strided_view.h"

#include <shardcheck/internal/error_bound.h>

#include <Eigen/Core>

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

namespace shardcheck::error_bound {

using Array = Eigen::ArrayXd;
using Vector = Eigen::RowVectorXd;
using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// One head's vectors for some tokens of a sequence, with the norms that the bound uses.
struct VectorStats {
  Matrix x;
  /// sum x^2.
  Array squared_norm;
  /// sqrt(sum x^4). By Cauchy-Schwarz, sum x^2 y^2 <= squared_l4(x) squared_l4(y), even with
  /// outlier channels.
  Array squared_l4;
  /// The same two norms of the error that RoPE and pre-scaling introduce into x.
  Array error_squared_norm;
  Array error_squared_l4;
};

/// One head's tokens along one axis of the score matrix: Q with dout, or K with V.
struct HeadTokens {
  /// Sorted, and relative to the sequence's start.
  std::vector<int64_t> token_indices;
  /// Q or K, after RoPE.
  VectorStats qk;
  /// dout or V.
  VectorStats values;
  /// The number of tokens identical to each. Their rounding errors are equal and add coherently.
  Array copy_counts;
  /// Indices into `token_indices` in partition order. Empty if that equals token order.
  std::vector<int64_t> order;
};

/// Extracts fp64 copies of single heads on first use. The inputs may be memory-mapped files larger
/// than RAM, so nothing else is copied.
class HeadCache {
 public:
  /// Returns whether fp64 copies of all heads are small enough to cache.
  static bool can_cache_all(const AttentionInputs& inputs);

  HeadCache(const Problem& problem, const AttentionInputs& inputs, const NumericsConfig& numerics,
            const Roundoff& roundoff);

  /// Evicts the heads of other sequences and GQA groups, unless all heads fit in the cache.
  void select_kv_head(int64_t sequence, int64_t kv_head);

  const HeadTokens& get_keys(int64_t sequence, int64_t kv_head);
  /// Returns the queries with nonzero dout, which are the only ones that contribute to dK and dV.
  const HeadTokens& get_nonzero_dout_queries(int64_t sequence, int64_t head);
  HeadTokens get_query(const ResultRow& row) const;

  /// Propagates the `variance` of `gradient`, a row of dQ or dK, through the inverse RoPE rotation.
  double propagate_inverse_rope(double variance, const Vector& gradient, OutputKind kind,
                                const ResultRow& row) const;

 private:
  struct TokenSource {
    detail::StridedView qk, values;
    std::optional<detail::RopeRotation> rotation;
    const SequenceLayout* sequences = nullptr;
    const std::vector<int64_t>* order = nullptr;
  };

  TokenSource make_source(const at::Tensor& qk, const at::Tensor& values, bool is_kv,
                          const NumericsConfig& numerics) const;
  HeadTokens load_tokens(const TokenSource& source, const SequenceSpan& sequence, int64_t head,
                         std::vector<int64_t> token_indices) const;
  Vector compute_rope_variance(const Eigen::Ref<const Vector>& x, const TokenSource& source,
                               int64_t batch, int64_t token) const;

  const Problem& problem_;
  const Roundoff& roundoff_;
  bool caches_all_;
  TokenSource q_;
  TokenSource kv_;
  std::map<std::pair<int64_t, int64_t>, HeadTokens> keys_;
  std::map<std::pair<int64_t, int64_t>, HeadTokens> nonzero_dout_queries_;
};

/// Returns one row of `x`, an fp64 [batch, seq_len, heads, head_dim] tensor with any strides.
Eigen::Map<const Vector, 0, Eigen::InnerStride<>> get_row(const at::Tensor& x, int64_t batch,
                                                          int64_t token, int64_t head);

}  // namespace shardcheck::error_bound
