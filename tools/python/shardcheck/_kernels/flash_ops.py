"""CPU fallbacks for flash_attn 2's four ops. Libraries inspect the parameter names.

Tensors are [batch, seq_len, heads, head_dim], or [tokens, heads, head_dim] for varlen. The causal
mask is bottom-right aligned. The LSE is [batch, heads, seq_len] or [heads, tokens], and +inf for a
fully masked row. Elements that the CUDA kernels leave unwritten are NaN.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from shardcheck._kernels import eager_attention as eager
from shardcheck._launch.rank_runtime import add_warning

_ForwardOutputs = tuple[Tensor, Tensor, Tensor, Tensor]
# softmax_scale, causal, window_size_left, window_size_right, softcap and alibi_slopes.
_Options = tuple[float, bool, int, int, float, Tensor | None]


def _make_score_options(
    options: _Options, query_count: int, key_count: int, max_seqlen: int, sequence: int | None
) -> eager.ScoreOptions:
    """Returns the options for varlen sequence `sequence`, or for a dense batch if None."""
    scale, causal, left, right, softcap, slopes = options
    left = -1 if left >= max_seqlen else left
    right = 0 if causal else -1 if right >= max_seqlen else right
    bias = None
    if slopes is not None:
        slopes = slopes[sequence] if slopes.dim() == 2 and sequence is not None else slopes
        keys = torch.arange(key_count, device=slopes.device)
        queries = torch.arange(key_count - query_count, key_count, device=slopes.device)
        # The causal kernel omits each row's constant term, which shifts the LSE.
        distances = keys if left < 0 and right == 0 else -(queries[:, None] - keys).abs()
        bias = slopes[..., None, None] * distances
    return eager.ScoreOptions(scale, (left, right), True, softcap, bias)


def _validate_flash_call(
    dropout_p: float, ndim: int, *inputs: Tensor, lse: Tensor | None = None
) -> None:
    eager.validate_call("flash_attn", dropout_p, *inputs)
    if any(x.dim() != ndim or x.shape[-1] != inputs[0].shape[-1] for x in inputs):
        shapes = ", ".join(str(list(x.shape)) for x in inputs)
        raise RuntimeError(f"flash_attn inputs must be {ndim}-D with one head_dim, got {shapes}")
    if inputs[0].shape[-1] > 256:
        raise RuntimeError(f"flash_attn head_dim must be at most 256, got {inputs[0].shape[-1]}")
    if lse is not None and not lse.is_contiguous():
        add_warning("The CUDA kernel of flash_attn would misread a non-contiguous softmax_lse.")


def _make_forward_outputs(out: Tensor, lse: Tensor) -> _ForwardOutputs:
    return out, lse, out.new_empty(0), torch.zeros(2, dtype=torch.int64, device=out.device)


def _to_slices(cu_seqlens: Tensor, token_count: int, max_seqlen: int, name: str) -> Iterator[slice]:
    if cu_seqlens.dtype != torch.int32:
        raise RuntimeError(f"cu_seqlens_{name} must have dtype int32, got {cu_seqlens.dtype}")
    offsets = cu_seqlens.tolist()
    for start, end in zip(offsets, offsets[1:], strict=False):
        if not 0 <= start <= end <= token_count or end - start > max_seqlen:
            raise RuntimeError(
                f"cu_seqlens_{name} must give sequences within [0, {token_count}] of at most "
                f"max_seqlen_{name}={max_seqlen} tokens, got [{start}, {end})"
            )
        yield slice(start, end)


def _list_sequence_slices(
    q: Tensor, k: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: int, max_k: int
) -> list[tuple[slice, slice]]:
    if cu_q.shape != cu_k.shape:
        raise RuntimeError(
            f"cu_seqlens_k must have shape {list(cu_q.shape)}, got {list(cu_k.shape)}"
        )
    q_slices = _to_slices(cu_q, len(q), max_q, "q")
    return [*zip(q_slices, _to_slices(cu_k, len(k), max_k, "k"), strict=True)]


def _slice_to_bhsd(x: Tensor, tokens: slice) -> Tensor:
    return x[tokens].transpose(0, 1)[None]


def _check_buffers(*pairs: tuple[Tensor | None, Tensor]) -> None:
    for grad, x in pairs:
        if grad is not None and (grad.shape != x.shape or grad.dtype != x.dtype):
            raise RuntimeError(
                f"dq, dk and dv must match their input, {x.dtype} {list(x.shape)}, "
                f"got {grad.dtype} {list(grad.shape)}"
            )


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> _ForwardOutputs:
    _validate_flash_call(dropout_p, 4, q, k, v)
    options = softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes
    score_options = _make_score_options(options, q.shape[1], k.shape[1], k.shape[1], None)
    qkv = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out, lse = eager.compute_forward(*qkv, score_options, math.inf)
    return _make_forward_outputs(torch.empty_like(q).copy_(out.transpose(1, 2)), lse)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    _validate_flash_call(dropout_p, 4, dout, q, k, v, out, lse=softmax_lse)
    _check_buffers((dq, q), (dk, k), (dv, v))
    options = softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes
    score_options = _make_score_options(options, q.shape[1], k.shape[1], k.shape[1], None)
    dout, q, k, v, out = (x.detach().transpose(1, 2) for x in (dout, q, k, v, out))
    grads = eager.compute_backward(dout, q, k, v, out, softmax_lse, score_options)
    for buffer, grad in zip((dq, dk, dv), grads, strict=False):
        if buffer is not None:
            buffer.detach().copy_(grad.transpose(1, 2))
    return torch.nn.functional.pad((dout.float() * out).sum(-1), (0, -q.shape[2] % 128))


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> _ForwardOutputs:
    if block_table is not None or leftpad_k is not None:
        raise NotImplementedError("block_table and leftpad_k must be None in the CPU fallback")
    _validate_flash_call(dropout_p, 3, q, k, v)
    options = softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes
    out = torch.full_like(q, 0 if zero_tensors else math.nan)
    lse_dtype = torch.promote_types(q.dtype, torch.float32)
    lse = q.new_full((q.shape[1], len(q)), -math.inf if zero_tensors else math.nan, dtype=lse_dtype)
    sequences = _list_sequence_slices(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    for i, (queries, keys) in enumerate(sequences):
        if seqused_k is not None:
            keys = slice(keys.start, keys.start + int(seqused_k[i]))
        lengths = queries.stop - queries.start, keys.stop - keys.start
        score_options = _make_score_options(options, *lengths, max_seqlen_k, i)
        qkv = _slice_to_bhsd(q, queries), _slice_to_bhsd(k, keys), _slice_to_bhsd(v, keys)
        sequence_out, sequence_lse = eager.compute_forward(*qkv, score_options, math.inf)
        out[queries], lse[:, queries] = sequence_out[0].transpose(0, 1), sequence_lse[0]
    return _make_forward_outputs(out, lse)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    _validate_flash_call(dropout_p, 3, dout, q, k, v, out, lse=softmax_lse)
    _check_buffers((dq, q), (dk, k), (dv, v))
    options = softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes
    buffers = [None if buffer is None else buffer.detach() for buffer in (dq, dk, dv)]
    for buffer in buffers:
        if buffer is not None and zero_tensors:
            buffer.zero_()
    sequences = _list_sequence_slices(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    softmax_d = softmax_lse.new_zeros(q.shape[1], len(q) + 128 * len(sequences))
    for i, (queries, keys) in enumerate(sequences):
        lengths = queries.stop - queries.start, keys.stop - keys.start
        score_options = _make_score_options(options, *lengths, max_seqlen_k, i)
        qkv = _slice_to_bhsd(q, queries), _slice_to_bhsd(k, keys), _slice_to_bhsd(v, keys)
        sequence_dout, sequence_out = _slice_to_bhsd(dout, queries), _slice_to_bhsd(out, queries)
        grads = eager.compute_backward(
            sequence_dout, *qkv, sequence_out, softmax_lse[None, :, queries], score_options
        )
        for buffer, span, grad in zip(buffers, (queries, keys, keys), grads, strict=False):
            if buffer is not None:
                buffer[span] = grad[0].transpose(0, 1)
        padded_slice = slice(queries.start + 128 * i, queries.stop + 128 * i)
        softmax_d[:, padded_slice] = (dout[queries].float() * out[queries]).detach().sum(-1).T
    return softmax_d


KERNELS: dict[str, object] = {
    "_flash_attn_forward": _flash_attn_forward,
    "_flash_attn_backward": _flash_attn_backward,
    "_flash_attn_varlen_forward": _flash_attn_varlen_forward,
    "_flash_attn_varlen_backward": _flash_attn_varlen_backward,
}
