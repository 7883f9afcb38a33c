"""`compare` reads files as safetensors, PyTorch and NumPy write them."""

import collections
import os
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save, save_file

COMPARE = "compare seq_lens=6 heads=2 head_dim=4"


@pytest.fixture
def tensors():
    """Returns q, k, v and out: non-contiguous fp32 tensors whose values are exact in bf16."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 6, 4).bfloat16()
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    return {n: x.transpose(1, 2).float() for n, x in {"q": q, "k": k, "v": v, "out": out}.items()}


def save_safetensors_with_extras(tensors, path):
    dtypes = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float4_e2m1fn_x2)
    extras = {str(dtype): torch.zeros(4, dtype=torch.uint8).view(dtype) for dtype in dtypes}
    data = save({name: x.contiguous() for name, x in tensors.items()} | extras)
    (header_size,) = struct.unpack_from("<Q", data)
    Path(path).write_bytes(struct.pack("<Q", header_size + 3) + b" \n\t" + data[8:])


def save_torch_with_extras(tensors, path):
    parameters = {name: torch.nn.Parameter(x.bfloat16()) for name, x in tensors.items()}
    extras = {"step": 3, "config": {"name": "é", "sizes": [1, (2, None)]}, "e": torch.zeros(0)}
    torch.save(parameters | extras, path)


def make_npy_saver(convert_array):
    def save_npy_files(tensors, path):
        Path(path).mkdir(exist_ok=True)
        for name, x in tensors.items():
            np.save(f"{path}/{name}.npy", convert_array(x))

    return save_npy_files


SAVERS = {
    "safetensors": save_safetensors_with_extras,
    "torch": torch.save,
    "torch_extras": save_torch_with_extras,
    "npy": make_npy_saver(torch.Tensor.numpy),
    "npy_fortran": make_npy_saver(lambda x: np.asfortranarray(x.numpy())),
    "npy_big_endian": make_npy_saver(lambda x: x.numpy().astype(">f8")),
    "npy_bf16": make_npy_saver(lambda x: x.bfloat16().view(torch.int16).numpy().view("V2")),
}


@pytest.mark.parametrize("save_tensors", SAVERS.values(), ids=SAVERS)
def test_compare_saved_format_passes_unless_wrong(shardcheck, tensors, save_tensors):
    save_tensors(tensors, "dump")
    shardcheck(f"{COMPARE} --inputs dump --outputs dump")
    tensors["out"][0, 4, 1] += 1
    save_tensors(tensors, "dump")
    assert "rank 1" in shardcheck(f"{COMPARE} --inputs dump --outputs dump", 1).stdout


def test_compare_one_file_per_tensor_passes(shardcheck, tensors):
    Path("dump").mkdir()
    for name, x in tensors.items():
        np.save(f"dump/{name}.npy", x.numpy())
    for rank, shard in enumerate(tensors["out"].chunk(2, dim=1)):
        torch.save(shard, f"out.rank{rank}.pt")
    shardcheck(f"{COMPARE} --inputs dump --outputs dump")
    inputs = "dump/q.npy dump/k.npy dump/v.npy"
    shardcheck(f"{COMPARE} --inputs {inputs} --outputs out.rank0.pt out.rank1.pt")


def test_compare_ordered_dict_is_rejected(capture_error_message, tensors):
    torch.save(collections.OrderedDict(tensors), "dump")
    assert "save dict(tensors)" in capture_error_message(f"{COMPARE} --inputs dump --outputs dump")


class DirectoryCreator:
    def __reduce__(self):
        return os.mkdir, ("created",)


def test_compare_pickled_call_is_rejected_and_not_executed(capture_error_message, tensors):
    torch.save(tensors | {"hook": DirectoryCreator()}, "dump.pt")
    message = capture_error_message(f"{COMPARE} --inputs dump.pt --outputs dump.pt")
    assert "dump.pt: must contain only" in message
    assert not Path("created").exists()


def test_compare_tensor_beyond_its_record_is_rejected(capture_error_message, tensors):
    torch.save(tensors, "full.pt")
    with zipfile.ZipFile("full.pt") as source, zipfile.ZipFile("dump.pt", "w") as destination:
        for name in source.namelist():
            destination.writestr(name, source.read(name)[: 8 if "/data/" in name else None])
    assert "dump.pt: " in capture_error_message(f"{COMPARE} --inputs dump.pt --outputs dump.pt")


def test_compare_truncated_archive_is_rejected(capture_error_message, tensors):
    torch.save(tensors, "dump")
    Path("dump").write_bytes(Path("dump").read_bytes()[:-100])
    assert "dump: cannot be read" in capture_error_message(
        f"{COMPARE} --inputs dump --outputs dump"
    )


@pytest.mark.parametrize("save_arrays", [np.savez, np.savez_compressed])
def test_compare_npz_is_rejected_with_the_remedy(capture_error_message, tensors, save_arrays):
    save_arrays("dump.npz", **tensors)
    assert "unzip it" in capture_error_message(f"{COMPARE} --inputs dump.npz --outputs dump.npz")


def test_compare_integer_mask_with_other_values_is_rejected(capture_error_message, tensors):
    contiguous_tensors = {name: x.contiguous() for name, x in tensors.items()}
    save_file(contiguous_tensors | {"key_mask": torch.arange(6)}, "dump")
    assert "only 0 and 1" in capture_error_message(f"{COMPARE} --inputs dump --outputs dump")
