"""Eager attention on one block. It shares no code with the reference.

Tensors are [batch, heads, seq_len, head_dim]. As in the CUDA kernels, accumulation is in fp32, and
the backward pass uses the `out` and `lse` arguments, which in a ring are merged over all blocks.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shardcheck._launch.rank_runtime import add_warning


@dataclass(frozen=True)
class ScoreOptions:
    """The scale, mask and bias of the attention scores."""

    scale: float | None
    window: tuple[int, int] = (-1, -1)
    """Keys to the left and right of the diagonal; -1 is unlimited."""
    bottom_right: bool = False
    softcap: float = 0.0
    bias: Tensor | None = None


def validate_call(
    kernel: str, dropout_p: float, *inputs: Tensor, supports_fp32: bool = False
) -> None:
    """Validates `dropout_p` and the input dtypes, and warns that `kernel`'s fallback ran."""
    add_warning(f"A CPU fallback ran in place of {kernel}.")
    # Libraries pass 1e-30 to get an LSE without dropping any weight.
    if 1 - dropout_p != 1:
        raise NotImplementedError(
            f"dropout_p must be 0 in the CPU fallback for {kernel}, got {dropout_p}"
        )
    dtypes = {x.dtype for x in inputs}
    if len(dtypes) > 1:
        raise RuntimeError(f"{kernel} inputs must have one dtype, got {sorted(map(str, dtypes))}")
    if not dtypes <= {torch.float16, torch.bfloat16, torch.float32 if supports_fp32 else None}:
        add_warning(f"The CUDA kernel of {kernel} rejects {inputs[0].dtype}.")


def _upcast_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Converts to at least fp32, and repeats the KV heads to match the query heads."""
    if not q.dim() == k.dim() == v.dim() == 4:
        raise RuntimeError(f"q, k and v must be 4-D, got {q.dim()}-D, {k.dim()}-D and {v.dim()}-D")
    is_compatible = k.shape[:3] == v.shape[:3] and (len(q), q.shape[3]) == (len(k), k.shape[3])
    if not is_compatible or k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0:
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise RuntimeError(f"q, k and v must have compatible [B, H, S, D] shapes, got {shapes}")
    dtype, group_size = torch.promote_types(q.dtype, torch.float32), q.shape[1] // k.shape[1]
    if group_size > 1:
        k, v = k.repeat_interleave(group_size, 1), v.repeat_interleave(group_size, 1)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _compute_scores(q: Tensor, k: Tensor, options: ScoreOptions) -> tuple[Tensor, Tensor | float]:
    """Returns the scores and their derivative with respect to q.k."""
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    scores = q @ k.mT * scale
    derivative: Tensor | float = scale
    if options.softcap > 0:
        tanh_scores = torch.tanh(scores / options.softcap)
        scores, derivative = tanh_scores * options.softcap, (1 - tanh_scores.square()) * scale
    if options.bias is not None:
        scores += options.bias
    left, right = options.window
    if left >= 0 or right >= 0:
        query_count, key_count = scores.shape[-2:]
        diagonal = key_count - query_count if options.bottom_right else 0
        visible = torch.ones(query_count, key_count, dtype=torch.bool, device=q.device)
        visible = visible.triu(diagonal - left) if left >= 0 else visible
        visible = visible.tril(diagonal + right) if right >= 0 else visible
        scores.masked_fill_(~visible, -math.inf)
    return scores, derivative


def compute_forward(
    q: Tensor, k: Tensor, v: Tensor, options: ScoreOptions, empty_lse: float
) -> tuple[Tensor, Tensor]:
    """Returns out and the LSE, [batch, heads, seq_len]. Fully masked rows get 0 and `empty_lse`."""
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        upcast_q, upcast_k, upcast_v = _upcast_inputs(q, k, v)
        scores, _ = _compute_scores(upcast_q, upcast_k, options)
        lse = scores.logsumexp(-1)
        is_empty_row = lse == -math.inf
        weights = scores.softmax(-1).masked_fill_(is_empty_row[..., None], 0)
        return (weights @ upcast_v).to(q.dtype), lse.masked_fill_(is_empty_row, empty_lse)


def compute_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: ScoreOptions
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns dq, dk, dv and the gradient of the scores, in at least fp32."""
    shape = (*q.shape[:3], v.shape[-1])
    if dout.shape != shape or out.shape != shape or lse.shape != shape[:3]:
        shapes = ", ".join(str(list(x.shape)) for x in (dout, out, lse))
        raise RuntimeError(
            f"dout, out and lse must match [B, H, S, D] = {list(shape)}, got {shapes}"
        )
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        upcast_q, upcast_k, upcast_v = _upcast_inputs(q, k, v)
        dout = dout.to(upcast_q.dtype)
        scores, derivative = _compute_scores(upcast_q, upcast_k, options)
        weights = (scores - lse[..., None]).exp().masked_fill_(scores == -math.inf, 0)
        dscores = weights * (dout @ upcast_v.mT - (dout * out).sum(-1, keepdim=True))
        dproducts = dscores * derivative
        grouped_shape = (k.shape[0], k.shape[1], q.shape[1] // k.shape[1], k.shape[2])
        dk = (dproducts.mT @ upcast_q).view(*grouped_shape, k.shape[3]).sum(2)
        dv = (weights.mT @ dout).view(*grouped_shape, v.shape[3]).sum(2)
        return dproducts @ upcast_k, dk, dv, dscores
