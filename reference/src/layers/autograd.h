#pragma once

#include <shardcheck/reference/problem.h>

#include <ATen/core/Tensor.h>

#include <vector>

namespace shardcheck::layers {

/// Returns the reference attention's output, differentiable with respect to `q`, `k` and `v`.
at::Tensor apply_attention(const Problem& problem, const at::Tensor& q, const at::Tensor& k,
                           const at::Tensor& v);

/// Accumulates gradients into the leaves of `outputs`, like torch::autograd::backward, without
/// starting the autograd engine. With a GPU visible, starting the engine initializes CUDA and
/// creates worker threads, after which a forked rank can neither use CUDA nor run backward.
void run_backward(const std::vector<at::Tensor>& outputs, const std::vector<at::Tensor>& douts);

}  // namespace shardcheck::layers
