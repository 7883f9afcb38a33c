"""Writes each fuzzer's seed corpus and dictionary to the current directory."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors.numpy

ROOT = Path(__file__).resolve().parents[2]


def write_corpus(name: str, inputs: Iterable[bytes], tokens: Iterable[str]) -> None:
    Path(name).mkdir(exist_ok=True)
    for index, data in enumerate(inputs):
        Path(name, f"seed-{index}").write_bytes(data)
    Path(f"{name}.dict").write_text("".join(f'"{token}"\n' for token in sorted(set(tokens))))


def main() -> None:
    reports = sorted((ROOT / "suites/reports").glob("*.json"))
    cases = [json.dumps(json.loads(path.read_text())["case"]) for path in reports]
    cases += [
        "seq_lens=10,7 mesh.ring=2 mesh.ulysses=3 mask.window=3,0 rope.axes=4,6,6 bias=random:b1qk",
        "streams.0.length=3 streams.1.grid=1,2,3 layout=thd key_mask=[true,false] then.0.heads=2",
        'mesh={"a.b":2,"c":1} streams.0.name="{a" streams.0.length=3 sizes.a=1 then.0.sizes.b=2',
    ]
    keys = re.findall(r"FIELD\((\w+)\)", (ROOT / "fixtures/src/serialization/fields.h").read_text())
    values = re.findall(r'"(\w+)"', (ROOT / "fixtures/src/common/enum_names.cpp").read_text())
    write_corpus("case", map(str.encode, cases), [*keys, *values, "random", str(2**63 - 1)])

    shapes = {"float16": (2, 3), "float64": (0, 2), "int8": ()}
    tensors = {dtype: np.ones(shape, dtype) for dtype, shape in shapes.items()}
    files = [safetensors.numpy.save(tensors, {"a": "b"}), safetensors.numpy.save({})]
    write_corpus("safetensors", files, ["BF16", "BOOL", "F64", "C64", str(2**63 - 1), str(2**32)])


if __name__ == "__main__":
    main()
