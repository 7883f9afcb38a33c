#pragma once

#include <shardcheck/reference/layers.h>

#include <c10/core/InferenceMode.h>

#include <string>
#include <vector>

namespace shardcheck::layers {

/// Returns the floating-point tensor `x` as fp64 on the CPU, detached and usable under autograd.
/// Errors name `argument`.
at::Tensor to_float64(const at::Tensor& x, const std::string& argument);

inline int64_t get_kv_head_count(const LayerOptions& options) {
  return options.kv_heads == 0 ? options.heads : options.kv_heads;
}

/// Each is [tokens, heads, head_dim].
struct QkvTensors {
  at::Tensor q, k, v;
};

/// The autograd graph of one layer call. Its leaves are detached from the caller's tensors, and
/// autograd is enabled on this thread for its lifetime. Activations are fp64 [tokens, channels].
class LayerGraph {
 public:
  /// Throws std::invalid_argument for invalid sizes or `eps` in `options`.
  LayerGraph(const NamedTensors& weights, const LayerOptions& options, bool requires_grad);

  /// Returns a leaf with the values of `x`, whose gradient is returned under `name`.
  at::Tensor add_input(const at::Tensor& x, const std::string& name);

  /// Applies "NAME.weight" and the optional "NAME.bias". An `out_features` of -1 accepts any size.
  at::Tensor apply_linear(const at::Tensor& x, const std::string& name, int64_t out_features = -1);

  /// Normalizes the last axis of `x`, and applies "NAME.weight" and the optional "NAME.bias".
  at::Tensor apply_norm(const at::Tensor& x, const std::string& name, Norm norm);

  /// Applies "fc1", the activation and "fc2".
  at::Tensor apply_mlp(const at::Tensor& x, int64_t out_features = -1);

  /// Projects `x` to Q and `memory` to K and V, with the weights whose names start with `prefix`.
  QkvTensors project_qkv(const at::Tensor& x, const at::Tensor& memory, const std::string& prefix);

  /// Returns the gradient of every input and weight, or nothing without `requires_grad`. Throws
  /// std::invalid_argument for an unused weight, since a misspelled one would count as absent.
  NamedTensors compute_gradients(const std::vector<at::Tensor>& outputs,
                                 std::vector<at::Tensor> douts) const;

 private:
  bool has_weight(const std::string& name) const;
  /// Throws std::invalid_argument unless the weight has `shape`, in which -1 matches any size.
  at::Tensor get_weight(const std::string& name, const std::vector<int64_t>& shape);
  /// Returns "NAME.bias", or an undefined tensor if there is none.
  at::Tensor get_bias(const std::string& name, int64_t size);

  const c10::InferenceMode autograd_guard_{/*enabled=*/false};
  const NamedTensors& weights_;
  const LayerOptions& options_;
  bool requires_grad_;
  NamedTensors input_leaves_;
  NamedTensors weight_leaves_;
};

}  // namespace shardcheck::layers
