"""flash_attn 2's public functions, implemented with the CPU fallbacks for its four ops."""

from typing import Any

import torch
from torch import Tensor

from shardcheck._kernels.flash_ops import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
)

_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


class _Attention(torch.autograd.Function):
    """`arguments` holds the ops' parameters after q, k and v, through `alibi_slopes`.

    As in flash_attn, no gradient flows back through the LSE.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, varlen: bool, arguments: Any) -> Any:
        op: Any = _flash_attn_varlen_forward if varlen else _flash_attn_forward
        out, lse, weights, _ = op(q, k, v, *arguments, return_softmax=False)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.varlen, ctx.arguments = varlen, arguments
        return out, lse, weights

    @staticmethod
    def backward(ctx: Any, dout: Tensor, *_: Tensor) -> Any:
        op: Any = _flash_attn_varlen_backward if ctx.varlen else _flash_attn_backward
        saved = ctx.saved_tensors
        grads = [torch.full_like(x, torch.nan) for x in saved[:3]]
        op(dout, *saved, *grads, *ctx.arguments, deterministic=True)
        return *grads, None, None


def _run_attention(
    qkv: tuple[Tensor, ...], lengths: tuple[Any, ...], options: tuple[Any, ...], return_lse: bool
) -> Any:
    dropout_p, scale, *mask_options = options
    scale = qkv[0].shape[-1] ** -0.5 if scale is None else scale
    arguments = (*lengths, dropout_p, scale, *mask_options)
    results = _Attention.apply(*qkv, bool(lengths), arguments)
    return results if return_lse else results[0]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = dropout_p, softmax_scale, causal, *window_size, softcap, alibi_slopes
    return _run_attention((q, k, v), (), options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = dropout_p, softmax_scale, causal, *window_size, softcap, alibi_slopes
    return _run_attention((q, *kv.unbind(2)), (), options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = dropout_p, softmax_scale, causal, *window_size, softcap, alibi_slopes
    return _run_attention(qkv.unbind(2), (), options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    if block_table is not None:
        raise NotImplementedError("block_table must be None in the CPU fallback")
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, *window_size, softcap, alibi_slopes
    return _run_attention((q, k, v), lengths, options, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, *window_size, softcap, alibi_slopes
    return _run_attention((q, *kv.unbind(1)), lengths, options, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = dropout_p, softmax_scale, causal, *window_size, softcap, alibi_slopes
    return _run_attention(qkv.unbind(1), lengths, options, return_attn_probs)
