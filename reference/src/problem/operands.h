#pragma once

#include <shardcheck/reference/attention.h>

#include "tensor/strided_view.h"

#include <vector>

namespace shardcheck::detail {

/// The validated inputs of an attention call, as [batch, seq_len, heads, head_dim].
struct InputViews {
  StridedView q, k, v;
  /// Empty without a backward pass.
  StridedView dout;
  /// One score for each head: -inf without sinks.
  std::vector<double> sinks;
};

InputViews read_inputs(const Problem& problem, const at::Tensor& q, const at::Tensor& k,
                       const at::Tensor& v, const at::Tensor& dout);

/// The results of an attention call. A view is empty if its result is not requested.
struct OutputViews {
  /// [batch, seq_len, heads, head_dim], and [1, batch, heads, seq_len] for `lse`. Valid tokens are
  /// uninitialized, and padding is zero.
  StridedView out, lse, dq, dk, dv;
  /// [batch, heads, q_rows, kv_rows], broadcast like the bias, and [1, 1, 1, heads]. Zero-filled.
  StridedView dbias, dsinks;

  AttentionResult to_result() const;
};

OutputViews allocate_outputs(const Problem& problem, bool backward);

/// Allocates only `out`, `lse` and `dq`, for `seq_len` queries.
OutputViews allocate_query_outputs(const Problem& problem, int64_t seq_len, bool backward,
                                   bool zero_fill);

}  // namespace shardcheck::detail
