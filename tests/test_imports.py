"""Imports point one way, and importing touches no device."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A part may import those in the rows before its own.
ORDER = [
    {"pallas_kernels"},
    {"errors", "sizes", "memory_file", "progress"},
    {"option_checks"},
    {"files", "options"},
    {"compilation_cache"},
    {"flags", "flagfile"},
    {"flag_parser"},
    {"checkpoint"},
    {"text", "model"},
    {"decoding", "placement"},
    {"runtime"},
    {"conversations"},
    {"engine"},
    {"strata_jax"},
    {"server", "runners"},
    {"cli"},
    {"__main__", "experiments"},
    {"tests"},
]
RANK = {part: rank for rank, parts in enumerate(ORDER) for part in parts}


def part_of(dotted):
    """The subpackage or module of strata_jax that a name lies in, or else its top-level package."""
    top, *rest = dotted.split(".")
    return rest[0] if top == "strata_jax" and rest and rest[0].islower() and rest[0] != "__init__" else top


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    edges = {
        (part_of(".".join(path.relative_to(ROOT).with_suffix("").parts)), part_of(name))
        for package in ("pallas_kernels", "strata_jax", "experiments")
        for path in (ROOT / package).rglob("*.py")
        for name in imported(path)
    }
    assert ("model", "pallas_kernels") in edges
    assert {(a, b) for a, b in edges if a != b and RANK.get(b, -1) >= RANK[a]} == set()


def test_importing_touches_no_device():
    script = """
import sys
import strata_jax
assert strata_jax.__version__[0].isdigit() and "jax" not in sys.modules
from strata_jax import *
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
