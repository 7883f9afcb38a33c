"""The single-device fp64 reference."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardcheck import _core
from shardcheck._serialization import Case, Fields, to_case_dict, to_json


class AttentionResult(NamedTuple):
    """fp64 results. Padding has zero outputs and gradients; a fully masked query has LSE -inf."""

    out: Tensor
    lse: Tensor
    """[batch, heads, tokens], or [heads, tokens] for `thd`. Natural log."""
    dq: Tensor | None
    """Gradients are None without `dout`. With RoPE, they are those of the unrotated Q and K."""
    dk: Tensor | None
    dv: Tensor | None
    dbias: Tensor | None
    dsinks: Tensor | None


def attention(
    case: Case, q: Tensor, k: Tensor, v: Tensor, dout: Tensor | None = None
) -> AttentionResult:
    """Computes attention in fp64 on unsharded CPU tensors of any floating dtype and strides.

        shardcheck.attention({"mask": {"causal": True}}, q, k, v).out

    Args:
        case: The attention options. Omitted sizes come from the tensors. `key_mask`, `attn_mask`,
            `bias`, `alibi`, `sinks`, `positions` and `kv_positions` may be tensors.
        q: Queries in the case's layout, by default [batch, tokens, heads, head_dim].
        k: Keys, by default [batch, kv_tokens, kv_heads, head_dim].
        v: Values, by default [batch, kv_tokens, kv_heads, v_head_dim].
        dout: The output's gradient. Without it, no gradients are computed.

    Returns:
        The output, the LSE and the gradients.

    Raises:
        ValueError: If `case` is invalid or does not match the tensors' shapes.
    """
    fields = {key.lower(): value for key, value in to_case_dict(case).items()}
    tensor_keys = ("key_mask", "attn_mask", "bias", "alibi", "sinks", "positions", "kv_positions")
    tensors = {
        name: fields.pop(name) for name in tensor_keys if isinstance(fields.get(name), Tensor)
    }
    sizes = _core.get_attention_sizes(to_json({"layout": fields.get("layout", "bshd")}), q, k, v)
    batch, q_rows, kv_rows = sizes.pop("batch"), sizes.pop("q_rows"), sizes.pop("kv_rows")
    if not fields.get("streams") and fields.get("seq_lens") is None:
        fields["seq_lens"] = [q_rows] * batch
        fields.setdefault("kv_lens", [kv_rows] * batch)
    return AttentionResult(*_core.attention(to_json(sizes | fields), tensors, q, k, v, dout))


def make_inputs(case: Case) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Generates a case's global inputs from N(0, 1).

    Args:
        case: A dict, or a string of `key=value` arguments.

    Returns:
        q, k, v and dout in the case's layout and dtype. dout is None unless `backward` is set.

    Raises:
        ValueError: If `case` is invalid.
    """
    q, k, v, dout = _core.make_inputs(to_json(to_case_dict(case)))
    return q, k, v, dout


def apply_rope(x: Tensor, positions: Tensor, rope: Fields, layout: str = "bshd") -> Tensor:
    """Applies rotary position embeddings.

    Args:
        x: Queries or keys in `layout`.
        positions: int64 [tokens], [tokens, axes] or [batch, tokens, axes], used without an offset.
        rope: The fields of a case's "rope".
        layout: A case's layout, such as "bshd" or "thd".

    Returns:
        The rotated tensor, in fp64.

    Raises:
        ValueError: If `rope` or `layout` is invalid, or the shapes do not match.
    """
    positions = positions[:, None] if positions.dim() == 1 else positions
    positions = positions[None] if positions.dim() == 2 else positions
    return _core.apply_rope(to_json({"rope": rope, "layout": layout}), x, positions)


def qwen_image_positions(text_tokens: int, images: Sequence[Sequence[int]]) -> torch.Tensor:
    """Computes Qwen-Image's RoPE positions for text followed by images.

    Args:
        text_tokens: The number of text tokens.
        images: (frames, rows, columns) for each image.

    Returns:
        int64 [tokens, 3].

    Raises:
        ValueError: If a size is out of range.
    """
    return _core.qwen_image_positions(text_tokens, images)


def pack(x: Tensor, seq_lens: Sequence[int], layout: str = "bshd", side: str = "right") -> Tensor:
    """Removes the padding from a batch, and concatenates its sequences.

    Args:
        x: A padded batch.
        seq_lens: The length of each sequence.
        layout: The padded batch's layout, such as "bshd".
        side: The padding side: "left" or "right".

    Returns:
        [tokens, heads, head_dim].

    Raises:
        ValueError: If `layout` or `side` is invalid, or `seq_lens` does not match `x`.
    """
    return _core.pack(x, seq_lens, layout, side)


def unpack(x: Tensor, seq_lens: Sequence[int], layout: str = "bshd", side: str = "right") -> Tensor:
    """Splits packed sequences into a padded batch.

    Args:
        x: [tokens, heads, head_dim].
        seq_lens: The length of each sequence.
        layout: The padded batch's layout, such as "bshd".
        side: The padding side: "left" or "right".

    Returns:
        The batch, padded with zeros to the longest sequence.

    Raises:
        ValueError: If `layout` or `side` is invalid, or `seq_lens` does not match `x`.
    """
    return _core.unpack(x, seq_lens, layout, side)
