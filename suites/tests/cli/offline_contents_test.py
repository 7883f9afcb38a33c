"""`compare` uses the metadata and every tensor of its files, or does not pass."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

FILES = "--inputs in.safetensors --outputs out.safetensors"


def generate_inputs(seq_len=12, dtype=torch.bfloat16, names=("q", "k", "v")):
    torch.manual_seed(0)
    return {name: torch.randn(1, seq_len, 4, 16).to(dtype) for name in names}


def compute_outputs(inputs, causal=False):
    """Computes eager attention in the inputs' dtype, with every gradient if there is a dout."""
    names = [name for name in ("q", "k", "v", "bias", "sinks") if name in inputs]
    leaves = {name: inputs[name].clone().requires_grad_() for name in names}
    q, k, v = (leaves[name].transpose(1, 2) for name in "qkv")
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if "bias" in inputs:
        scores = scores + leaves["bias"].to(q.dtype)
    if "key_mask" in inputs:
        scores = scores.masked_fill(inputs["key_mask"][:, None, None] == 0, -torch.inf)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1) == 1, -torch.inf)
    if "sinks" in inputs:
        sinks = leaves["sinks"].to(q.dtype)[:, None, None].expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], dim=-1)
    out = (scores.softmax(-1)[..., : k.shape[2]] @ v).transpose(1, 2)
    outputs = {"out": out}
    if "dout" in inputs:
        out.backward(inputs["dout"])
        outputs |= {"d" + name: x.grad for name, x in leaves.items()}
    return {name: x.detach().contiguous() for name, x in outputs.items()}


@pytest.fixture
def compare_tensors(shardcheck):
    def run_compare(case, inputs, outputs, expected_status=0):
        save_file(inputs, "in.safetensors")
        save_file(outputs, "out.safetensors")
        result = shardcheck(f"compare {case} {FILES}", expected_status)
        return " ".join((result.stdout + result.stderr).split())

    return run_compare


@pytest.mark.parametrize(
    ("case", "causal", "expected_status"),
    [
        ("", True, 0),
        ("seq_lens=12", False, 1),
        ("case.json", False, 1),
        ("mask.causal=false mesh.cp=3", False, 0),
    ],
)
def test_compare_stored_case_applies_unless_overridden(shardcheck, case, causal, expected_status):
    shardcheck("inputs seq_lens=12 mask.causal=true -o in")
    shutil.copy("in/normal.safetensors", "in.safetensors")
    Path("case.json").write_text(json.dumps({"seq_lens": [12]}))
    save_file(compute_outputs(load_file("in.safetensors"), causal), "out.safetensors")
    shardcheck(f"compare {case} {FILES}", expected_status)


def test_compare_stored_case_with_deleted_source_uses_copy(shardcheck):
    save_file({"b": torch.eye(5)}, "source.safetensors")
    shardcheck("inputs seq_lens=5 bias=source.safetensors:b rope.offset=3 -o in")
    Path("source.safetensors").unlink()
    shutil.copy("in/normal.safetensors", "in.safetensors")
    shardcheck("reference --inputs in.safetensors -o out.safetensors")
    assert "not used" not in shardcheck(f"compare {FILES}").stdout


@pytest.mark.parametrize(
    ("case", "expected_message"),
    [("seed=1", "bias must equal the case's bias"), ("partition=striped", "q_index must match")],
)
def test_reference_contradictory_case_is_rejected(
    shardcheck, capture_error_message, case, expected_message
):
    shardcheck("inputs seq_lens=4 bias=random --per-rank -o in")
    paths = "in/normal.rank0.safetensors in/normal.rank1.safetensors"
    assert expected_message in capture_error_message(f"reference {case} --inputs {paths} -o o")


def test_compare_directory_with_two_cases_is_rejected(shardcheck, capture_error_message):
    shardcheck("inputs seq_lens=4 -o in")
    shardcheck("inputs seq_lens=4 mask.causal=true -o other")
    shutil.copy("other/normal.safetensors", "in")
    assert "must have the case of" in capture_error_message("compare --inputs in --outputs in")


def test_compare_gradients_without_backward_key_are_compared(compare_tensors):
    inputs = generate_inputs(names=("q", "k", "v", "dout"))
    outputs = compute_outputs(inputs)
    outputs["dk"].zero_()
    assert "dk" in compare_tensors("seq_lens=12", inputs, outputs, 1)
    assert "not used: 'dk'" in compare_tensors("seq_lens=12 backward=false", inputs, outputs)
    del inputs["dout"]
    assert "has no tensor 'dout'" in compare_tensors("seq_lens=12", inputs, outputs, 2)


@pytest.mark.parametrize(
    ("stored_name", "name", "tensor"),
    [
        ("key_mask", "key_mask", torch.arange(12)[None] < 7),
        ("key_mask", "key_mask", (torch.arange(12)[None] < 7).long()),
        ("attn_mask", "bias", 3 * torch.eye(12)),
        ("sinks", "sinks", torch.full([4], 3.0)),
    ],
)
def test_compare_option_tensor_in_inputs_is_applied(compare_tensors, stored_name, name, tensor):
    inputs = generate_inputs()
    stored_inputs = inputs | {stored_name: tensor}
    compare_tensors("seq_lens=12", stored_inputs, compute_outputs(inputs | {name: tensor}))
    compare_tensors("seq_lens=12", stored_inputs, compute_outputs(inputs), 1)


def test_compare_softmax_lse_with_trailing_axis_is_compared(compare_tensors):
    inputs = generate_inputs()
    q, k = (inputs[name].transpose(1, 2).float() for name in "qk")
    lse = (q @ k.mT / 4).logsumexp(-1, keepdim=True)
    outputs = compute_outputs(inputs)
    compare_tensors("seq_lens=12", inputs, outputs | {"softmax_lse": lse})
    compare_tensors("seq_lens=12", inputs, outputs | {"softmax_lse": lse + 5}, 1)


def test_compare_unrecognized_output_or_mask_does_not_pass(compare_tensors):
    inputs = generate_inputs()
    outputs = compute_outputs(inputs)
    report = compare_tensors("seq_lens=12", inputs, outputs | {"grad_q": inputs["q"]}, 2)
    assert "'grad_q' cannot be compared" in report
    report = compare_tensors("seq_lens=12", inputs | {"pad_mask": torch.ones(12)}, outputs, 2)
    assert "'pad_mask' may be a mask" in report


@pytest.mark.parametrize("name", ["dbias", "dsinks"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_compare_score_gradient_passes_unless_doubled(compare_tensors, name, dtype):
    inputs = generate_inputs(dtype=getattr(torch, dtype), names=("q", "k", "v", "dout"))
    inputs |= {"bias": torch.randn(4, 12, 12).to(inputs["q"].dtype), "sinks": torch.ones(4)}
    outputs = compute_outputs(inputs, causal=True)
    case = f"seq_lens=12 dtype={dtype} mask.causal=true"
    compare_tensors(case, inputs, outputs)
    outputs[name] *= 2
    assert f"{name} must be" in compare_tensors(case, inputs, outputs, 1)


def test_compare_score_gradients_on_adversarial_inputs_pass(shardcheck):
    shardcheck("inputs seq_lens=20,20 bias=random:b1qk sinks=random backward=true -o in")
    Path("out").mkdir()
    for path in Path("in").iterdir():
        save_file(compute_outputs(load_file(path)), Path("out", path.name))
    shardcheck("compare --inputs in --outputs out")


@pytest.mark.parametrize("fractions", [(0.25, 0.75), (1, 1)])
def test_compare_per_rank_dsinks_are_partial_sums_or_replicas(shardcheck, fractions):
    inputs = generate_inputs(names=("q", "k", "v", "dout")) | {"sinks": torch.ones(4)}
    save_file(inputs, "in.safetensors")
    outputs = compute_outputs(inputs)
    dsinks = outputs.pop("dsinks")
    for rank, fraction in enumerate(fractions):
        shards = {name: x.chunk(2, dim=1)[rank] for name, x in outputs.items()}
        save_file(shards | {"dsinks": dsinks * fraction}, f"rank{rank}")
    shardcheck("compare seq_lens=12 --inputs in.safetensors --outputs rank0 rank1")


def test_compare_sampled_backward_does_not_pass(compare_tensors):
    inputs = generate_inputs(40, names=("q", "k", "v", "dout"))
    outputs = compute_outputs(inputs)
    outputs["dk"].zero_()
    assert "set sample_rows=0" in compare_tensors("seq_lens=40 sample_rows=8", inputs, outputs, 2)


def test_compare_fp32_inputs_are_rounded_only_for_autocast_output(compare_tensors):
    inputs = generate_inputs(dtype=torch.float32)
    outputs = compute_outputs({name: x.bfloat16() for name, x in inputs.items()})
    assert "as autocast does" in compare_tensors("seq_lens=12", inputs, outputs)
    assert "set dtype=fp32" in compare_tensors("seq_lens=12", inputs, compute_outputs(inputs), 2)


def test_compare_format_v1_files_pass_without_case(shardcheck, repository_root):
    shutil.copytree(repository_root / "suites/tests/compatibility/format_v1/tensors", "v1")
    shardcheck("compare --inputs v1/global_inputs.safetensors --outputs v1/reference.safetensors")
    shardcheck("compare --inputs v1/per_rank_inputs --outputs v1/per_rank_outputs")
