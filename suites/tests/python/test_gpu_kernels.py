"""The error bound against correct CUDA attention kernels: any failure is a false positive."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import shardcheck

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU")


def to_bhsd(x):
    return (tensor.transpose(1, 2) for tensor in (x.q, x.k, x.v))


def make_sdpa(backend):
    def run_sdpa(x):
        q, k, v = to_bhsd(x)
        options = {"is_causal": x.case["mask"]["causal"], "enable_gqa": q.size(1) != k.size(1)}
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, scale=x.scale, **options).transpose(1, 2)

    return run_sdpa


def run_flex(x):
    q, k, v = to_bhsd(x)
    block_mask = None
    if x.case["mask"]["causal"]:
        block_mask = create_block_mask(
            lambda b, h, i, j: i >= j, None, None, q.size(2), k.size(2), device=q.device
        )
    compiled = torch.compile(flex_attention, dynamic=False)
    return compiled(q, k, v, block_mask=block_mask, enable_gqa=True).transpose(1, 2)


def run_varlen(x):
    from torch.nn.attention.varlen import varlen_attn

    cu_seqlens = x.cu_seqlens_q.to(x.device)
    lengths = (cu_seqlens, cu_seqlens, x.max_seqlen_q, x.max_seqlen_q)
    window_size = (-1, 0 if x.case["mask"]["causal"] else -1)
    return varlen_attn(x.q, x.k, x.v, *lengths, window_size=window_size)


KERNELS = {
    "flash": make_sdpa(SDPBackend.FLASH_ATTENTION),
    "efficient": make_sdpa(SDPBackend.EFFICIENT_ATTENTION),
    "cudnn": make_sdpa(SDPBackend.CUDNN_ATTENTION),
    "math": make_sdpa(SDPBackend.MATH),
    "flex": run_flex,
    "varlen": run_varlen,
}


def generate_case(kernel, generator):
    seq_len = generator.randint(2, generator.choice([8, 70, 70, 300, 300, 1100, 2500]))
    kv_heads = generator.choice([1, 2])
    supports_gqa = kernel not in ("efficient", "varlen")
    supports_fp32 = kernel in ("efficient", "math")
    case = {
        "seq_lens": [seq_len] * generator.choice([1, 2]),
        "mesh": 1,
        "kv_heads": kv_heads,
        "heads": kv_heads * generator.choice([1, 4] if supports_gqa else [1]),
        "head_dim": generator.choice([16, 64, 128] + [256] * (kernel in ("flash", "efficient"))),
        "dtype": generator.choice(["bf16", "fp16"] + ["fp32"] * supports_fp32),
        "mask": {"causal": generator.random() < 0.5},
        "backward": True,
    }
    if kernel == "varlen":
        case |= {"layout": "thd", "seq_lens": [seq_len, generator.randint(1, 90), 1]}
    return case


@pytest.mark.parametrize("kernel", KERNELS)
def test_correct_kernel_passes(kernel):
    generator = random.Random(0)
    # FlexAttention and cuDNN compile a kernel for each shape.
    shape_count, seed_count = {"flex": (5, 20), "cudnn": (40, 5)}.get(kernel, (200, 1))
    shapes = [generate_case(kernel, generator) for _ in range(shape_count)]
    cases = [s | {"seed": generator.randrange(2**31)} for s in shapes for _ in range(seed_count)]
    report = shardcheck.check(KERNELS[kernel], cases, None, "threads", "cuda", shrink=False)
    print(report)
    assert report.ok and not report.skipped
