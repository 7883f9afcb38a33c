"""Tests that a declared contract reaches the sweep through every kind of callable."""

import functools

import implementations
import pytest
import torch

import shardcheck

FIELDS = {"partition": "padded", "masks": ["none", "causal"], "gqa": True, "backward": True}
declare = shardcheck.contract(**FIELDS)


@declare
def attend(x):
    return x.q


class AttentionModule(torch.nn.Module):
    @declare
    def forward(self, x):
        return x.q


class ParentModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = AttentionModule()

    def forward(self, x):
        return self.attention(x)


class AttentionCallable:
    @declare
    def __call__(self, x):
        return x.q


@declare
class DeclaredClass:
    def __call__(self, x):
        return x.q


def wrap_without_metadata(function):
    return lambda *args: function(*args)


CALLABLES = {
    "module": AttentionModule(),
    "forward method": AttentionModule().forward,
    "module call method": AttentionModule().__call__,
    "parent module": ParentModule(),
    "callable": AttentionCallable(),
    "class": DeclaredClass(),
    "partial of module": functools.partial(AttentionModule()),
    "partial argument": functools.partial(lambda function, x: function(x), attend),
    "no_grad": torch.no_grad()(attend),
    "plain decorator": wrap_without_metadata(wrap_without_metadata(attend)),
    "lambda": lambda x: attend(x),
    "module attribute": lambda x: implementations.all_gather(x),
    "constructed in wrapper": lambda x: AttentionModule()(x),
}


@pytest.mark.parametrize("name", CALLABLES)
def test_callable_keeps_contract(name):
    assert shardcheck.sweep(CALLABLES[name]) == shardcheck.sweep(FIELDS)


def test_stacked_decorators_combine_fields():
    function = shardcheck.contract(dtypes=["fp32"])(declare(lambda x: x.q))
    assert shardcheck.sweep(function) == shardcheck.sweep(FIELDS | {"dtypes": ["fp32"]})
    with pytest.raises(ValueError, match=r"contract\.masks must be declared once"):
        shardcheck.contract(masks=["none"])(function)


def test_wrapper_of_different_contracts_needs_its_own():
    def dispatch(x):
        return attend(x) if x.case["backward"] else implementations.sees_padding(x)

    with pytest.raises(ValueError, match="contract must be declared for dispatch"):
        shardcheck.sweep(dispatch)
    assert shardcheck.sweep(shardcheck.contract()(dispatch)) == shardcheck.sweep()


def test_equivalence_uses_contract_of_sharded_function():
    equivalence = shardcheck.Equivalence(
        single=lambda x: x["a"],
        sharded=shardcheck.contract(dtypes=["fp32"])(lambda x: x["a"]),
        inputs={"a": shardcheck.Input([2])},
    )
    assert {case["dtype"] for case in shardcheck.sweep(equivalence)} == {"fp32"}
