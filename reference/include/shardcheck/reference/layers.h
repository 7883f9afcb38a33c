#pragma once

// The layers around attention, in fp64. docs/layers.md lists the names and shapes of the weights.
//
// Hidden states are [batch, seq_len, hidden_size] for `bshd` and `bhsd`, [seq_len, batch,
// hidden_size] for `sbhd` and [tokens, hidden_size] for `thd`, with any floating-point dtype and
// strides. Padding is never read, and its outputs and gradients are zero. The layers work in any
// grad mode and leave the inputs' autograd state unchanged. They throw std::invalid_argument for an
// invalid argument or an unused weight.

#include <shardcheck/reference/named_tensors.h>
#include <shardcheck/reference/problem.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace shardcheck {

enum class Norm { layer, rms };
enum class Activation { gelu, gelu_tanh, relu, silu };

struct LayerOptions {
  int64_t heads = 4;
  /// 0 means `heads`.
  int64_t kv_heads = 0;
  int64_t head_dim = 16;
  /// Layout, masks and RoPE. Its lengths apply if the input has no `cu_seqlens`.
  AttentionOptions attention;
  /// The transformer layer's norm. The QK norm is always an RMS norm over each head.
  Norm norm = Norm::layer;
  double eps = 1e-5;
  Activation activation = Activation::gelu;
};

struct LayerInput {
  at::Tensor x;
  /// For cross attention, the hidden states that are projected to keys and values.
  at::Tensor memory;
  /// 1-D integers: cumulative sequence lengths, from 0. `cu_seqlens_kv` defaults to `cu_seqlens_q`
  /// if keys and queries have the same size on the sequence axis.
  at::Tensor cu_seqlens_q;
  at::Tensor cu_seqlens_kv;
  /// Optional upper bounds on the sequence lengths.
  std::optional<int64_t> max_seqlen_q;
  std::optional<int64_t> max_seqlen_kv;
  /// The gradient of the output. If defined, gradients are computed too.
  at::Tensor dout;
};

struct LayerResult {
  at::Tensor out;
  /// With `dout`: the gradients of "x", of "memory" if defined, and of every weight.
  NamedTensors grads;
};

/// The keys and values of earlier calls of one layer. Initially empty.
struct KvCache {
  /// For each sequence, fp64 [tokens, kv_heads * head_dim]. Keys are not yet rotated.
  std::vector<at::Tensor> k, v;
};

/// Returns `options.attention` with the sequence lengths of `input`.
AttentionOptions make_attention_options(const LayerInput& input, const LayerOptions& options);

/// Applies the QKV projection, the optional QK norm, RoPE, attention and the output projection.
///
/// With `cache`, the tokens of `input.x` follow the cached tokens and are appended to them. That
/// requires a padded layout, self attention and no `dout`.
///
///     auto y = multi_head_attention({.x = x, .cu_seqlens_q = cu_seqlens}, weights,
///                                   {.heads = 8, .attention = {.layout = Layout::thd}}).out;
LayerResult multi_head_attention(const LayerInput& input, const NamedTensors& weights,
                                 const LayerOptions& options, KvCache* cache = nullptr);

/// Applies a linear layer, `options.activation` and a second linear layer.
LayerResult mlp(const LayerInput& input, const NamedTensors& weights, const LayerOptions& options);

/// Applies norm, attention, residual, norm, MLP and residual. `input.memory` is not normalized.
LayerResult transformer_layer(const LayerInput& input, const NamedTensors& weights,
                              const LayerOptions& options, KvCache* cache = nullptr);

struct JointResult {
  at::Tensor text, image;
  /// With `dout` for both streams: the gradients of "text", of "image" and of every weight.
  NamedTensors grads;
};

/// Computes attention over two streams under one softmax. Each has separate weights (such as
/// "text.qkv.weight") and lengths. A joint sequence is the valid text tokens, then the image
/// tokens, right-padded or packed; the tensors in `options.attention` use joint token indices.
JointResult joint_attention(const LayerInput& text, const LayerInput& image,
                            const NamedTensors& weights, const LayerOptions& options);

}  // namespace shardcheck
