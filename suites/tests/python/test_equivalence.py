import dataclasses
import itertools
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardcheck
from shardcheck import Equivalence, Input, Output, Size


def make_row_parallel(sharded, **fields):
    return Equivalence(
        single=lambda x: x["a"] @ x["b"],
        sharded=sharded,
        sizes={"inner": Size(1, 12)},
        inputs={"a": Input([5, "inner"], "shard(1)"), "b": Input(["inner", 3], "shard(0)")},
        meshes=[2, 3],
        **fields,
    )


def test_partial_sums_pass():
    equivalence = make_row_parallel(lambda x: x["a"] @ x["b"], outputs={"out": Output("partial")})
    report = shardcheck.check_equivalent(equivalence)
    assert report.ok and report.cases > 5, report


def test_mean_instead_of_sum_is_wrong_and_shrunk():
    def all_reduce_mean(x):
        out = x["a"] @ x["b"]
        dist.all_reduce(out, dist.ReduceOp.AVG)
        return {"out": out}

    equivalence = make_row_parallel(all_reduce_mean, contract={"backward": False})
    report = shardcheck.check_equivalent(equivalence, "mesh=3 sizes.inner=9")
    assert report.verdict == "wrong" and report.name == "all_reduce_mean"
    assert report.failures[0].case["mesh"] == 2 and report.failures[0].case["sizes"] == {"inner": 1}


def test_unknown_size_is_named_in_error():
    equivalence = Equivalence(single=abs, sharded=abs, inputs={"a": Input(["rows"])})
    with pytest.raises(ValueError, match="unknown size 'rows'"):
        shardcheck.check_equivalent(equivalence, {"mesh": 2})


def make_token_parallel(function, **inputs):
    return Equivalence(
        single=function,
        sharded=function,
        inputs={"x": Input([6, 8], "shard(0)"), **inputs},
        outputs={"out": Output("shard(0)")},
    )


BACKWARD_CASE = "mesh=2 dtype=fp32 backward=true"


def test_weights_seeded_in_each_dtype_raise():
    def project(x):
        return x["x"] @ torch.randn(8, 8, dtype=x.dtype, generator=torch.Generator().manual_seed(0))

    with pytest.raises(ValueError, match="differs between fp32 and fp64"):
        shardcheck.check_equivalent(make_token_parallel(project), BACKWARD_CASE)


def test_copied_weight_raises_unless_its_gradient_is_returned():
    def run_copy(x, returns_gradients=False):
        module = torch.nn.Linear(8, 8, bias=False, dtype=x.dtype)
        module.load_state_dict({"weight": x["weight"]})
        out = module(x["x"])
        if not returns_gradients:
            return out
        out.backward(x.dout("out", out))
        return {"out": out, "weight.grad": module.weight.grad}

    weight = Input([8, 8], grad_placement="partial")
    with pytest.raises(ValueError, match="weight must have a gradient"):
        shardcheck.check_equivalent(make_token_parallel(run_copy, weight=weight), BACKWARD_CASE)
    equivalence = make_token_parallel(lambda x: run_copy(x, True), weight=weight)
    assert shardcheck.check_equivalent(equivalence, BACKWARD_CASE).ok


def test_module_parameter_raises_unless_frozen():
    def make_norm(requires_grad):
        return make_token_parallel(
            lambda x: torch.nn.LayerNorm(8, dtype=x.dtype).requires_grad_(requires_grad)(x["x"])
        )

    with pytest.raises(ValueError, match=r"another parameter of shape \[8\]"):
        shardcheck.check_equivalent(make_norm(True), BACKWARD_CASE)
    assert shardcheck.check_equivalent(make_norm(False), BACKWARD_CASE).ok


def test_only_deliberate_value_error_omits_cases():
    equivalence = make_row_parallel(lambda x: x["a"] @ x["b"], outputs={"out": Output("partial")})

    def check_with_odd_size_handler(handle_odd_size):
        def get_inputs(case):
            if case["sizes"]["inner"] % 2:
                handle_odd_size()
            return equivalence.inputs

        return shardcheck.check_equivalent(dataclasses.replace(equivalence, inputs=get_inputs))

    def reject_case():
        raise ValueError("inner must be even")

    report = check_with_odd_size_handler(reject_case)
    assert report.ok and f"rejected {160 - report.cases} of the sweep's 160" in report.notes[0]
    with pytest.raises(ValueError, match="invalid literal"):
        check_with_odd_size_handler(lambda: int("x"))
    with pytest.raises(ValueError, match="empty range"):
        check_with_odd_size_handler(lambda: random.randint(1, 0))


def list_shapes(element_count):
    sizes = [n for n in range(1, element_count + 1) if element_count % n == 0]
    shapes = (shape for ndim in (1, 2, 3) for shape in itertools.product(sizes, repeat=ndim))
    return [shape for shape in shapes if math.prod(shape) == element_count]


def compute_dtensor_views(reshapes):
    """Returns each local tensor and placement, or None where DTensor's `view` raises or gathers."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    results = []
    for shape, dim, new_shape in reshapes:
        global_tensor = torch.arange(math.prod(shape)).view(shape)
        source = distribute_tensor(global_tensor, mesh, [Shard(dim)], src_data_rank=None)
        try:
            view = source.view(new_shape)
        except RuntimeError:
            view = None
        is_sharded = view is not None and not view.placements[0].is_replicate()
        results.append((view.to_local().tolist(), repr(view.placements[0])) if is_sharded else None)
    return results


@pytest.mark.parametrize("world_size", [2, 3])
def test_reshape_rule_agrees_with_dtensor(world_size):
    """Wherever a DTensor view stays sharded, `Sharding.reshape` gives the same local tensors."""
    pairs = itertools.product(list_shapes(12), repeat=2)
    reshapes = [(shape, dim, new_shape) for shape, new_shape in pairs for dim in range(len(shape))]
    run = shardcheck.run_ranks(lambda rank: compute_dtensor_views(reshapes), world_size)
    assert run.ok, run.message
    compared_count = 0
    for (shape, dim, new_shape), *views in zip(reshapes, *run.results, strict=True):
        if all(views):
            source = shardcheck.Sharding(shape, f"shard({dim},chunk)", world_size)
            sharding = source.reshape(new_shape)
            global_tensor = torch.arange(12).view(new_shape)
            shards = [sharding.shard(global_tensor, rank).tolist() for rank in range(world_size)]
            assert shards == [local for local, _ in views], (shape, dim, new_shape, views, sharding)
            compared_count += 1
    assert compared_count >= 400


def test_reshape_that_needs_communication_raises():
    with pytest.raises(ValueError, match="."):
        shardcheck.Sharding([6], "shard(0)", 2).reshape([3, 2])
    assert shardcheck.Sharding([6, 4], "shard(0)", 2).reshape([2, -1]).shape == (2, 12)
