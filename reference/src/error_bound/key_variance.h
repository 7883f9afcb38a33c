#pragma once

#include "error_bound/head_cache.h"
#include "error_bound/roundoff.h"
#include "error_bound/variance_terms.h"

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

namespace shardcheck::error_bound {

/// Computes the variances of dK and dV, whose rows are sums over a column of the score matrix.
///
/// Every query contributes errors from its row of that matrix, through its softmax normalizer and
/// delta = dout.out. Computing those for all queries would cost more than the reference, so each
/// has a cheap lower estimate, which `EstimateLevel::full` replaces for the queries with the
/// largest weights in the column. The errors of the other queries average out.
class KeyVariance {
 public:
  KeyVariance(const Problem& problem, const Roundoff& roundoff, HeadCache& head_cache,
              const AttentionResult& reference);

  double compute_variance(OutputKind kind, const ResultRow& row, ErrorBound::EstimateLevel level);

 private:
  struct QueryErrorTerms {
    double normalizer = 0;
    double delta = 0;
  };

  /// One element for each query of a head that has nonzero dout.
  struct QueryStats {
    std::vector<KeyRange> ranges;
    Array lse;
    Array delta;
    Array normalizer_variance;
    Array delta_variance;
    /// The exact terms computed so far, by query index.
    std::map<int64_t, QueryErrorTerms> exact_terms;
  };

  /// One query head's contribution to a column.
  struct HeadContribution {
    SumStats sum;
    /// The sums of P, and of P times its squared relative error.
    double weight = 0;
    double weighted_error = 0;
  };

  QueryStats& get_query_stats(int64_t sequence, int64_t head);
  const QueryErrorTerms& get_exact_terms(int64_t sequence, int64_t head, int64_t index);
  Array compute_bias(const ResultRow& key, int64_t head, const TokenRange& query_range);
  HeadContribution compute_head_contribution(OutputKind kind, const ResultRow& key, int64_t head,
                                             ErrorBound::EstimateLevel level);

  const Problem& problem_;
  const Roundoff& roundoff_;
  HeadCache& head_cache_;
  /// The reference outputs, as [batch, seq_len, heads, head_dim].
  at::Tensor out_;
  at::Tensor lse_;
  std::map<std::pair<int64_t, int64_t>, QueryStats> queries_;
};

}  // namespace shardcheck::error_bound
