"""Every call that fitted a released signature fits today's, and means the same."""

import ast
import dataclasses
import importlib
import inspect
import operator
import tomllib
from inspect import Parameter
from pathlib import Path

import pytest

RELEASED = tomllib.loads(Path(__file__).with_name("signatures.toml").read_text())
PACKAGES = [
    "strata_jax",
    "strata_jax.checkpoint",
    "strata_jax.model",
    "strata_jax.text",
    "pallas_kernels.attention",
    "pallas_kernels.deltanet",
    "pallas_kernels.simt",
    "pallas_kernels.weights",
]
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def released_parameters(entry):
    function = ast.parse(f"lambda {entry[entry.index('(') + 1 : -1]}: None", mode="eval")
    return list(inspect.signature(eval(compile(function, "signatures.toml", "eval"))).parameters.values())


def present_parameters(found):
    # Flax's metaclass hides a module's own parameters behind *args.
    hidden = inspect.isclass(found) and type(found).__call__ is not type.__call__
    parameters = inspect.signature(found.__init__ if hidden else found).parameters
    return [parameter for name, parameter in parameters.items() if name != "self"]


def breaks(released, present):
    """The ways in which a call to `released` may fail, or change its meaning, with `present`."""
    by_name, kinds = {each.name: each for each in present}, {each.kind for each in present}
    for position, old in enumerate(released):
        new = by_name.get(old.name)
        if old.kind in VARIADIC:
            if old.kind not in kinds:
                yield f"{old} is gone"
        elif new is None or new.kind in (Parameter.POSITIONAL_ONLY, *VARIADIC):
            yield f"{old.name} is gone"
        elif old.kind is Parameter.POSITIONAL_OR_KEYWORD and (present.index(new), new.kind) != (position, old.kind):
            yield f"{old.name} has moved"
        elif old.default is not Parameter.empty and new.default is Parameter.empty:
            yield f"{old.name} has lost its default"
        elif old.default not in (Parameter.empty, ..., new.default):
            yield f"{old.name} has another default"
    known = {each.name for each in released}
    for new in present:
        if new.name not in known and new.kind not in VARIADIC and new.default is Parameter.empty:
            yield f"{new.name} is new and required"


def lookup(module, name):
    owner, _, member = name.partition(".")
    found = getattr(module, owner)
    if member and dataclasses.is_dataclass(found) and member in {field.name for field in dataclasses.fields(found)}:
        return None  # a property may become a field
    return operator.attrgetter(name)(module)


@pytest.mark.parametrize("module_name", RELEASED)
def test_names_and_parameters(module_name):
    module, faults = importlib.import_module(module_name), []
    for entry in RELEASED[module_name]:
        name, is_called, _ = entry.partition("(")
        found = lookup(module, name)
        if is_called:
            faults += [f"{name}: {each}" for each in breaks(released_parameters(entry), present_parameters(found))]
    assert faults == []


@pytest.mark.parametrize("package", PACKAGES)
def test_exports(package):
    names = {entry.partition("(")[0].partition(".")[0] for entry in RELEASED[package]}
    assert names <= set(importlib.import_module(package).__all__)


@pytest.mark.parametrize(
    ("present", "faults"),
    [
        ("f(a, b=1, d=3, *, c=2, e=4)", []),
        ("f(a, b=1)", ["c is gone"]),
        ("f(a, *, b=1, c=2)", ["b has moved"]),
        ("f(a, d=3, b=1, *, c=2)", ["b has moved"]),
        ("f(a, b=5, *, c=2)", ["b has another default"]),
        ("f(a, b, *, c=2)", ["b has lost its default"]),
        ("f(a, b=1, *, c=2, d)", ["d is new and required"]),
    ],
)
def test_the_comparison_allows_additions_alone(present, faults):
    assert list(breaks(released_parameters("f(a, b=1, *, c=2)"), released_parameters(present))) == faults
