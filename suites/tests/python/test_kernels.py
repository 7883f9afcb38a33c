"""Tests the CPU fallbacks against the reference."""

import importlib
import math

import pytest
import torch

import shardcheck

shardcheck.use_cpu_kernels()
flash_attn = importlib.import_module("flash_attn")
aten = torch.ops.aten
OPS = {
    "flash": aten._scaled_dot_product_flash_attention,
    "efficient": lambda *qkv, bias=None, **options: aten._scaled_dot_product_efficient_attention(
        *qkv, bias, True, **options
    ),
    "cudnn": lambda *qkv, bias=None, **options: aten._scaled_dot_product_cudnn_attention(
        *qkv, bias, True, **options
    ),
}


def assert_matches_reference(case, function):
    """Compares `function`'s output and gradients. Returns the actual and expected LSE."""
    q, k, v, dout = shardcheck.make_inputs(case | {"dtype": "fp32", "backward": True})
    expected = shardcheck.attention(case, q, k, v, dout)
    out, lse, *_ = function(*(t.requires_grad_() for t in (q, k, v)))
    actual = (out, *torch.autograd.grad(out, (q, k, v), dout))
    for actual_tensor, expected_tensor in zip(actual, (expected.out, *expected[2:5]), strict=True):
        torch.testing.assert_close(actual_tensor, expected_tensor.float(), atol=2e-5, rtol=1e-4)
    return lse.detach(), expected.lse.float()


@pytest.mark.parametrize(("q_len", "kv_len"), [(5, 3), (3, 5)])
@pytest.mark.parametrize("name", OPS)
def test_aten_causal_op_matches_cuda_alignment_and_lse_layout(name, q_len, kv_len):
    mask = {"causal": True, "align": "bottom_right" if name == "flash" else "top_left"}
    case = {"seq_lens": [q_len] * 2, "kv_lens": [kv_len] * 2, "layout": "bhsd", "mask": mask}
    lse, expected = assert_matches_reference(
        case | {"scale": 0.3}, lambda *qkv: OPS[name](*qkv, is_causal=True, scale=0.3)
    )
    conventions = {
        "flash": expected.where(expected.isfinite(), math.inf),
        "efficient": torch.cat([expected, torch.full((2, 4, 32 - q_len), math.inf)], -1),
        "cudnn": expected[..., None],
    }
    torch.testing.assert_close(lse, conventions[name])


@pytest.mark.parametrize(("name", "empty_lse"), [("efficient", 0), ("cudnn", -math.inf)])
def test_aten_fully_masked_row_has_cuda_lse_value(name, empty_lse):
    bias = torch.randn(1, 4, 3, 3)
    bias[:, :, 1] = -math.inf
    q, k, v, _ = shardcheck.make_inputs({"seq_lens": [3], "layout": "bhsd", "dtype": "fp32"})
    out, lse, *_ = OPS[name](q, k, v, bias=bias)
    expected = shardcheck.attention({"layout": "bhsd", "bias": bias}, q, k, v)
    torch.testing.assert_close(out, expected.out.float())
    assert (lse[:, :, 1] == empty_lse).all()


@pytest.mark.parametrize("layout", ["bshd", "thd"])
@pytest.mark.parametrize(
    ("case_fields", "options"),
    [
        ({"mask": {"causal": True}}, {"causal": True}),
        ({"mask": {"window": [2, 1]}, "softcap": 2}, {"window_size": (2, 1), "softcap": 2.0}),
        ({"alibi": [0.5, 0.25, 0.1, 1]}, {"alibi_slopes": torch.tensor([0.5, 0.25, 0.1, 1])}),
    ],
)
def test_flash_attn_with_score_options_matches_reference(layout, case_fields, options):
    q_lens, kv_lens = ([6, 6], [4, 4]) if layout == "bshd" else ([6, 0, 2, 1], [4, 1, 5, 0])
    case = case_fields | {"seq_lens": q_lens, "kv_lens": kv_lens, "layout": layout, "kv_heads": 2}
    case["mask"] = case.get("mask", {}) | {"align": "bottom_right"}
    function, lengths = flash_attn.flash_attn_func, []
    if layout == "thd":
        cu_seqlens = [torch.tensor([0, *lens]).cumsum(0).int() for lens in (q_lens, kv_lens)]
        function, lengths = flash_attn.flash_attn_varlen_func, [*cu_seqlens, 6, 5]
    lse, expected = assert_matches_reference(
        case, lambda *qkv: function(*qkv, *lengths, **options, return_attn_probs=True)
    )
    torch.testing.assert_close(lse, expected.where(expected.isfinite(), math.inf))


def test_backward_on_kv_block_uses_global_lse_and_writes_views():
    q, k, v, dout = shardcheck.make_inputs({"seq_lens": [6], "dtype": "fp32", "backward": True})
    expected = shardcheck.attention({}, q, k, v, dout)
    dk = torch.zeros_like(k)
    tensors = dout, q, k[:, :2], v[:, :2], expected.out.float(), expected.lse.float()
    options = 0.0, 0.25, False, -1, -1, 0.0, None, False
    flash_attn.flash_attn_interface._flash_attn_backward(*tensors, None, dk[:, :2], None, *options)
    torch.testing.assert_close(dk[:, :2], expected.dk[:, :2].float())
    assert not dk[:, 2:].any()


def test_flash_attn_rejects_dropout_and_short_max_seqlen():
    q = torch.randn(1, 4, 2, 8)
    with pytest.raises(NotImplementedError, match="dropout"):
        flash_attn.flash_attn_func(q, q, q, dropout_p=0.1)
    with pytest.raises(RuntimeError, match="max_seqlen_q=3"):
        flash_attn.flash_attn_varlen_qkvpacked_func(
            torch.randn(4, 3, 2, 8), torch.tensor([0, 4]).int(), 3
        )


def test_report_lists_only_fallbacks_that_ran():
    def get_warnings(function, dtype):
        report = shardcheck.check(function, {"seq_lens": [1], "mesh": 1, "dtype": dtype})
        assert report.ok, report
        return " ".join(report.notes)

    def run_flash(x):
        return flash_attn.flash_attn_func(x.q, x.k, x.v)

    assert get_warnings(run_flash, "bf16") == "A CPU fallback ran in place of flash_attn."
    assert "rejects torch.float32" in get_warnings(run_flash, "fp32")
    assert get_warnings(lambda x: x.v, "bf16") == ""


def test_use_cpu_kernels_keeps_installed_kernels(python, tmp_path):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("IS_INSTALLED = True")
    (tmp_path / "flash_attn/flash_attn_interface.py").write_text("""
import torch
from shardcheck._kernels import flash_ops
schema = torch.library.infer_schema(flash_ops._flash_attn_forward, mutates_args=())
op = torch.library.custom_op(
    "flash_attn::_flash_attn_forward", lambda *_: 1 / 0, mutates_args=(), device_types="cuda",
    schema=schema)
""")
    script = f"""
import sys, torch, shardcheck
sys.path.append({str(tmp_path)!r})
library = torch.library.Library("aten", "IMPL")
library.impl("_scaled_dot_product_efficient_attention", lambda q, *_: (q + 7,) * 4, "CPU")
shardcheck.use_cpu_kernels()
import flash_attn
q = torch.ones(1, 1, 1, 8)
assert flash_attn.IS_INSTALLED
assert torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, None, True)[0].max() == 8
out = torch.ops.flash_attn._flash_attn_forward(q, q, q, 0, 1, False, -1, -1, 0, None, False)[0]
assert out.equal(q)
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
