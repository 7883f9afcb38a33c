import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

CAUSAL_CASE = "seq_lens=13 mesh=3 dtype=fp32 mask.causal=true"


def compute_causal_attention(q, k, v):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
    return out.transpose(1, 2).contiguous()


def test_numpy_example_passes_and_off_by_one_mask_is_diagnosed(shardcheck, repository_root):
    script = [sys.executable, repository_root / "examples/files/numpy_attention.py", "in", "out"]
    shardcheck(f"inputs {CAUSAL_CASE} --per-rank -o in")
    compare_command = f"compare {CAUSAL_CASE} --inputs in --outputs out --json"
    subprocess.run(script, check=True)
    assert json.loads(shardcheck(compare_command).stdout)["verdict"] == "pass"
    subprocess.run([*script, "--off-by-one"], check=True)
    report = json.loads(shardcheck(compare_command + " --html report.html", 1).stdout)
    (failure,) = report["failures"]
    assert "query 0 attends to key 1" in failure["message"]
    assert "Observed" in Path("report.html").read_text()


def test_inputs_and_reference_load_with_safetensors_package(shardcheck):
    case = "seq_lens=9,9 mask.causal=true backward=true"
    shardcheck(f"inputs {case} -o in")
    shardcheck(f"reference {case} --inputs in/normal.safetensors -o ref.safetensors")
    inputs, reference = load_file("in/normal.safetensors"), load_file("ref.safetensors")
    assert inputs["q"].dtype == torch.bfloat16
    q, k, v = (inputs[name].double().requires_grad_() for name in "qkv")
    out = compute_causal_attention(q, k, v)
    out.backward(inputs["dout"].double())
    for name, expected in {"out": out, "dq": q.grad, "dk": k.grad, "dv": v.grad}.items():
        torch.testing.assert_close(reference[name], expected, atol=1e-12, rtol=0)
    assert reference["lse"].shape == (2, 4, 9)


def generate_stress_qkv(kind, seq_len):
    x = torch.randn(3, 1, seq_len, 4, 16)
    if kind == "repeated":
        return x[:, :, torch.arange(seq_len) // 150]
    if kind == "outliers":
        x[..., 3] = 12 + x[..., 3]
        x[2, :, 0] *= 200
    return x


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("kind", ["repeated", "outliers"])
def test_compare_correct_outputs_on_user_data_passes(shardcheck, kind, dtype):
    torch.manual_seed(0)
    q, k, v = (x.to(getattr(torch, dtype)).requires_grad_() for x in generate_stress_qkv(kind, 400))
    out = compute_causal_attention(q, k, v)
    dout = torch.randn_like(out)
    out.backward(dout)
    save_file({"q": q, "k": k, "v": v, "dout": dout}, "in.safetensors")
    save_file({"out": out, "dq": q.grad, "dk": k.grad, "dv": v.grad}, "out.safetensors")
    case = f"seq_lens=400 dtype={dtype} mask.causal=true backward=true"
    shardcheck(f"compare {case} --inputs in.safetensors --outputs out.safetensors")


def test_compare_long_sequence_samples_queries(shardcheck):
    seq_len = 200_000
    zeros, ones = torch.zeros(1, seq_len, 1, 4), torch.ones(1, seq_len, 1, 4)
    save_file({"q": zeros, "k": zeros.clone(), "v": ones}, "in.safetensors")
    case = f"seq_lens={seq_len} heads=1 head_dim=4 dtype=fp32"
    command_line = f"compare {case} --inputs in.safetensors --outputs out.safetensors"
    save_file({"out": ones}, "out.safetensors")
    assert "Only a sample" in shardcheck(command_line).stdout
    ones[0, seq_len // 2] = 2
    save_file({"out": ones}, "out.safetensors")
    assert "rank 1" in shardcheck(command_line, 1).stdout


def measure_peak_memory(command_line):
    """Returns stdout and peak RSS in bytes. A direct child would inherit this process's peak."""
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:]);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher, "shardcheck", *command_line.split()]
    output = subprocess.check_output(command, text=True)
    return output, 1024 * int(output.split()[-1])


def test_compare_large_files_diagnoses_without_fp64_copy(shardcheck):
    torch.manual_seed(0)
    q = torch.randn(1, 2, 64, 64, dtype=torch.bfloat16)
    k, v = (torch.randn(1, 16384, 64, 64, dtype=torch.bfloat16) for _ in range(2))
    save_file({"q": q, "k": k, "v": v}, "in.safetensors")
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(*heads_first, scale=0.25)
    save_file({"out": out.transpose(1, 2).contiguous()}, "out.safetensors")
    _, baseline_bytes = measure_peak_memory("list")
    report, peak_bytes = measure_peak_memory(
        "compare seq_lens=2 kv_lens=16384 heads=64 head_dim=64"
        " --inputs in.safetensors --outputs out.safetensors --html report.html"
    )
    Path("in.safetensors").unlink()
    assert "scaled by 0.25 instead of 0.125" in report
    assert peak_bytes - baseline_bytes < 8 * (k.numel() + v.numel())  # Less than one copy in fp64.


def test_compare_invalid_file_prints_one_line_with_file_name(shardcheck, capture_error_message):
    shardcheck(f"inputs {CAUSAL_CASE} -o in")
    command_line = f"compare {CAUSAL_CASE} --inputs in/normal.safetensors --outputs o.safetensors"
    save_file({"output": torch.zeros(1)}, "o.safetensors")
    message = capture_error_message(command_line)
    assert "o.safetensors: has no tensor 'out'; it has 'output'" in message
    save_file({"out": torch.zeros(1, 4, 13, 16)}, "o.safetensors")
    message = capture_error_message(command_line)
    assert "out must have shape [1, 13, 4, 16] (layout=bshd), got [1, 4, 13, 16]" in message
    Path("o.safetensors").write_bytes(Path("o.safetensors").read_bytes()[:-9])
    assert "o.safetensors: tensor 'out' is truncated" in capture_error_message(command_line)
    Path("out").mkdir()
    message = capture_error_message(f"compare {CAUSAL_CASE} --inputs in --outputs out")
    assert "out: has no " in message
