#pragma once

#include <shardcheck/reference/problem.h>

#include <ATen/core/Tensor.h>

namespace shardcheck {

/// Results in fp64. Padding has zero outputs, LSE and gradients. A fully masked query has output 0
/// and LSE -inf, or its sink's score.
struct AttentionResult {
  /// In the layout of Q, with V's head_dim.
  at::Tensor out;
  /// [batch, heads, q_rows], or [heads, tokens] for `thd`. Natural log.
  at::Tensor lse;
  /// Defined only with `dout`; each has the shape of its input. With RoPE, `dq` and `dk` are the
  /// gradients of the unrotated inputs.
  at::Tensor dq, dk, dv, dbias, dsinks;
};

/// Computes fp64 attention on the CPU with the tiled kernel. `q`, `k` and `v` are in
/// `options.layout`, with any floating-point dtype and strides. Also computes gradients if `dout`,
/// in the shape of `out`, is defined. Throws std::invalid_argument for invalid arguments.
///
///     auto ref = shardcheck::attention(q, k, v, {.mask = {.causal = true}});
AttentionResult attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                          const AttentionOptions& options = {}, const at::Tensor& dout = {});

/// Computes fp64 attention with the tiled kernel, for an already validated `problem`.
AttentionResult attention(const Problem& problem, const at::Tensor& q, const at::Tensor& k,
                          const at::Tensor& v, const at::Tensor& dout = {});

/// Computes `out`, `lse` and `dq` for only the queries `rows` (1-D int64 indices on the sequence
/// axis), in time linear in the sequence length. `q` and `dout` are the full tensors.
AttentionResult attention_rows(const Problem& problem, const at::Tensor& rows, const at::Tensor& q,
                               const at::Tensor& k, const at::Tensor& v,
                               const at::Tensor& dout = {});

/// Computes attention with the naive implementation, which materializes each head's score matrix.
AttentionResult attention_definition(const Problem& problem, const at::Tensor& q,
                                     const at::Tensor& k, const at::Tensor& v,
                                     const at::Tensor& dout = {});

}  // namespace shardcheck
