#pragma once

#include <shardcheck/strategies/kernel.h>

#include <functional>
#include <utility>
#include <vector>

namespace shardcheck::strategies {

/// Maps the gradient of an operation's result to the gradients of its inputs, in order.
using BackwardFunction = std::function<std::vector<at::Tensor>(const at::Tensor& grad)>;

/// Adds `result`, computed from `inputs` outside autograd, to the autograd graph.
///
/// The node exists even if its tensors are empty, so a rank with no tokens still joins the
/// collectives in `backward`.
at::Tensor attach_backward(const at::Tensor& result, at::TensorList inputs,
                           BackwardFunction backward);

/// Casts `result.out`, computed from `x` outside autograd, to the dtype of Q and adds it to the
/// autograd graph. `backward(dout)` returns dQ, dK and dV.
template <class AttentionBackward>
Partial attach_attention_backward(const Partial& result, const Qkv& x, AttentionBackward backward) {
  auto list_gradients = [backward = std::move(backward)](const at::Tensor& dout) {
    const Qkv grads = backward(dout);
    return std::vector{grads.q, grads.k, grads.v};
  };
  const at::Tensor out = result.out.to(x.q.scalar_type());
  return {attach_backward(out, {x.q, x.k, x.v}, std::move(list_gradients)), result.lse};
}

}  // namespace shardcheck::strategies
