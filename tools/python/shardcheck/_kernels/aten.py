"""CPU fallbacks for aten's fused attention ops, with the conventions of their CUDA kernels.

| Op | Causal diagonal | LSE | LSE of a fully masked row |
|---|---|---|---|
| flash | bottom right | [B, H, S] | +inf |
| memory-efficient | top left | [B, H, S rounded up to 32], padded with +inf | 0 |
| cuDNN | top left | [B, H, S, 1] | -inf |

The dispatcher passes arguments in the order of each op's schema.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardcheck._kernels import eager_attention as eager

_FLASH = "aten's flash attention"
_EFFICIENT = "aten's memory-efficient attention"
_CUDNN = "aten's cuDNN attention"


def _make_score_options(
    scale: float | None, causal: bool, bias: Tensor | None, bottom_right: bool = False
) -> eager.ScoreOptions:
    if bias is not None and not bias.is_floating_point():
        raise RuntimeError(f"attn_bias must have a floating-point dtype, got {bias.dtype}")
    window = (-1, 0 if causal else -1)
    return eager.ScoreOptions(scale, window, bottom_right=bottom_right, bias=bias)


def _copy_like(x: Tensor, values: Tensor) -> Tensor:
    return torch.empty_like(x).copy_(values)


def _to_bshd_strides(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _make_seed() -> Tensor:
    return torch.zeros((), dtype=torch.int64)


def run_flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    eager.validate_call(_FLASH, dropout_p, query, key, value)
    options = _make_score_options(scale, is_causal, None, bottom_right=True)
    out, lse = eager.compute_forward(query, key, value, options, empty_lse=math.inf)
    lengths = query.shape[2], key.shape[2]
    rng_state, unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return _copy_like(query, out), lse, None, None, *lengths, rng_state, unused, query.new_empty(0)


def run_flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    philox_seed: Tensor,
    philox_offset: Tensor,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    eager.validate_call(_FLASH, dropout_p, grad_out, query, key, value, out)
    options = _make_score_options(scale, is_causal, None, bottom_right=True)
    dq, dk, dv, _ = eager.compute_backward(grad_out, query, key, value, out, logsumexp, options)
    return _copy_like(query, dq), _copy_like(key, dk), _copy_like(value, dv)


def run_efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    eager.validate_call(_EFFICIENT, dropout_p, query, key, value, supports_fp32=True)
    options = _make_score_options(scale, is_causal, attn_bias)
    out, lse = eager.compute_forward(query, key, value, options, empty_lse=0)
    lse = torch.nn.functional.pad(lse, (0, -lse.shape[-1] % 32), value=math.inf)
    lse = lse if compute_log_sumexp else lse.new_empty(*lse.shape[:2], 0)
    return _to_bshd_strides(out, query.dtype), lse, _make_seed(), _make_seed()


def run_efficient_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    philox_seed: Tensor,
    philox_offset: Tensor,
    dropout_p: float,
    grad_input_mask: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    eager.validate_call(_EFFICIENT, dropout_p, grad_out, query, key, value, out, supports_fp32=True)
    lse = logsumexp[..., : query.shape[2]]
    options = _make_score_options(scale, is_causal, attn_bias)
    *grads, dscores = eager.compute_backward(grad_out, query, key, value, out, lse, options)
    dbias = None
    if attn_bias is not None and grad_input_mask[3]:
        dbias = dscores.sum_to_size(attn_bias.shape).to(attn_bias.dtype)
    return *(_to_bshd_strides(grad, query.dtype) for grad in grads), dbias


def run_cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    eager.validate_call(_CUDNN, dropout_p, query, key, value)
    options = _make_score_options(scale, is_causal, attn_bias)
    out, lse = eager.compute_forward(query, key, value, options, empty_lse=-math.inf)
    out = _copy_like(query, out) if out.shape == query.shape else out
    softmax_stats = lse[..., None] if compute_log_sumexp else None
    lengths = query.shape[2], key.shape[2]
    return out, softmax_stats, None, None, *lengths, _make_seed(), _make_seed(), None


def run_cudnn_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor | None,
    philox_seed: Tensor,
    philox_offset: Tensor,
    attn_bias: Tensor | None,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    eager.validate_call(_CUDNN, dropout_p, grad_out, query, key, value, out)
    if logsumexp is None:
        raise RuntimeError(
            "logsumexp must be a tensor, got None: set compute_log_sumexp in forward"
        )
    lse = logsumexp.squeeze(3) if logsumexp.dim() == 4 else logsumexp
    options = _make_score_options(scale, is_causal, attn_bias)
    dq, dk, dv, _ = eager.compute_backward(grad_out, query, key, value, out, lse, options)
    return _copy_like(query, dq), _copy_like(key, dk), _copy_like(value, dv)


KERNELS: dict[str, object] = {
    "_scaled_dot_product_flash_attention": run_flash,
    "_scaled_dot_product_flash_attention_backward": run_flash_backward,
    "_scaled_dot_product_efficient_attention": run_efficient,
    "_scaled_dot_product_efficient_attention_backward": run_efficient_backward,
    "_scaled_dot_product_cudnn_attention": run_cudnn,
    "_scaled_dot_product_cudnn_attention_backward": run_cudnn_backward,
}
