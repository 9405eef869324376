"""Compile the engine's programs for an NVIDIA card that is not there, and check what they need.

    scripts/offline-compile --card sm_86 --preset flash-next --load expert_cache=400,kv=int8

That script installs JAX's CUDA plugin and the assembler. The model has the preset's full width and a few
layers. The exit status is 1 if a kernel does not assemble or
needs more than the card has, if a step has more launches than --most-launches, or if a program needs more workspace
than the plan gives it.
"""

import collections
import contextlib
import dataclasses
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from absl import flags
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core, utils

from experiments import abstract_programs
from pallas_kernels import simt
from strata_jax.checkpoint import open_checkpoint
from strata_jax.options import LoadOptions
from strata_jax.placement import workspace
from strata_jax.placement.accounting import chunk_workspace
from strata_jax.placement.devices import assumed
from strata_jax.placement.planner import make_plan
from strata_jax.runners import provenance, runner, synth_gguf, synth_presets
from strata_jax.runners.command_line import Command, named_values
from strata_jax.runtime import stored_programs

_MIB = 1 << 20
_REGISTERS_PER_BLOCK = 65536


class Card(NamedTuple):
    name: str
    major: int
    minor: int
    multiprocessors: int
    shared_bytes: int  # that one block can ask for


CARDS = {
    "sm_86": Card("NVIDIA GeForce RTX 3060", 8, 6, 28, 101376),
    "sm_89": Card("NVIDIA GeForce RTX 4070", 8, 9, 46, 101376),
    "sm_120": Card("NVIDIA GeForce RTX 5070", 12, 0, 48, 101376),
}


def absent_device(card: Card) -> Any:
    """Only one card a process, as Mosaic keeps compiled kernels by their hash alone."""
    for module in (core, utils):  # Mosaic would ask JAX's default device
        module._infer_arch = lambda: (card.major, card.minor)  # type: ignore[attr-defined]  # noqa: SLF001
    simt.multiprocessors = lambda: card.multiprocessors  # and so would the kernels' tiling
    features = "ACCELERATED_FEATURES" if card.major >= 9 else "NONE"
    description = f"""
        gpu_device_info {{
            cuda_compute_capability {{ major: {card.major} minor: {card.minor} feature_extension: {features} }}
            core_count: {card.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.7
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            registers_per_core_limit: 65536 registers_per_block_limit: {_REGISTERS_PER_BLOCK}
            shared_memory_per_block: 49152 shared_memory_per_block_optin: {card.shared_bytes}
            shared_memory_per_core: 102400 l2_cache_size: 6291456
            device_memory_size: {1 << 36} memory_bandwidth: 936000000000
            driver_version: "13.0.0" runtime_version: "13.0.0"
        }}
        platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 12 }} device_description_str: "{card.name}"
    """
    return topologies.get_topology_desc(platform="cuda", target_config=description, topology="1x1x1").devices[0]


@dataclasses.dataclass
class Kernel:
    """The worst of its variants."""

    variants: int = 0
    registers_per_block: int = 0
    shared_bytes: int = 0
    spilled_bytes: int = 0


@contextlib.contextmanager
def watching_kernels(log: Path) -> Iterator[dict[str, Kernel]]:
    """Mosaic prints each kernel's PTX, and what the assembler said of it, on the C library's standard output."""
    kernels, launch = collections.defaultdict[str, Kernel](Kernel), simt.launch

    def noting(body: Any, name: str, *arguments: Any, **options: Any) -> Any:
        shared = sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(options.get("shared")))
        kernels[name].shared_bytes = max(kernels[name].shared_bytes, shared)
        return launch(body, name, *arguments, **options)

    os.environ |= {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    terminal = os.dup(1)
    with log.open("w") as file, mock.patch.object(simt, "launch", noting):
        os.dup2(file.fileno(), 1)
        try:
            yield kernels
        finally:
            os.dup2(terminal, 1)
    pattern = r"\.entry (\w+?)_mosaic_gpu_kernel.*?\.maxntid (\d+).*?(\d+) bytes spill stores.*?Used (\d+) registers"
    for name, threads, spilled, registers in re.findall(pattern, log.read_text(), re.DOTALL):
        kernel = kernels[name]
        kernel.variants += 1
        kernel.registers_per_block = max(kernel.registers_per_block, 8 * math.ceil(int(registers) / 8) * int(threads))
        kernel.spilled_bytes = max(kernel.spilled_bytes, int(spilled))


def count_launches(hlo: str) -> int:
    """Of a compiled program's text. A loop's body counts once, and a branch as its first case: greedy sampling."""
    computations = dict(re.findall(r"^(ENTRY|%[\w.-]+) (.*?)^}", hlo, re.DOTALL | re.MULTILINE))

    def within(name: str) -> int:
        own = re.findall(r"[\])}] (?:fusion|custom-call|copy|sort)\(", computations[name])
        called = re.findall(r"(?:condition=|body=|branch_computations={)(%[\w.-]+)", computations[name])
        return len(own) + sum(map(within, called))

    return within("ENTRY")


def copies_of_host_rows(hlo: str) -> list[str]:
    """Kernels read on past a host array's first row, so they must get that row itself. Returns what makes a copy."""
    makers = dict(re.findall(r"(%[\w.-]+) = [us](?:8|32)\[1,\d+\]\S* ([\w-]+)\(", hlo))
    kernels = "host_rows|experts?_|ask_for|wait_for|exchange_slots"
    calls = re.findall(rf"custom-call\((.*?)\).*op_name=\S*/(?:{kernels})", hlo)
    operands = {name for call in calls for name in re.findall(r"%[\w.-]+", call)}
    return [name for name in operands if makers.get(name) in ("copy", "fusion")]


def compile_with_graphs(lowered: jax.stages.Lowered) -> tuple[Any, bool]:
    """Also whether the program is one CUDA graph. XLA lists what the host has to send without indentation."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile(compiler_options={"xla_dump_to": folder, "xla_dump_hlo_as_text": True})
        (listing,) = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        return compiled, re.findall(r"^\d+: (\w+)", listing.read_text(), re.MULTILINE) == ["kCommandBuffer"]


class Compiled(NamedTuple):
    name: str
    launches: int
    workspace: int  # bytes: its temporaries, and the activations that it takes and gives
    allowed: int


def check(
    card: Card,
    preset: str,
    sizes: dict[str, Any],
    load: dict[str, Any],
    most_launches: int | None,
    *,
    prompts_only: bool,
    all_buckets: bool,
) -> list[str]:
    """Prints a report, and returns the faults."""
    done, faults = [], []
    with tempfile.TemporaryDirectory() as folder, watching_kernels(Path(folder, "mosaic.log")) as kernels:
        checkpoint = open_checkpoint(synth_gguf.generate(preset, Path(folder, "m.gguf"), overrides=sizes, hollow=True))
        options, device = LoadOptions.of(**load), absent_device(card)
        plan = make_plan(checkpoint, options, assumed([1 << 36], 1 << 38))
        for_steps = workspace.for_decoding(checkpoint.config, plan.window_rows)
        for program in abstract_programs.of_plan(checkpoint, options, plan, device, all_buckets=all_buckets):
            if prompts_only and not program.rows:
                continue
            compiled, is_one_graph = compile_with_graphs(program.lower())
            if program.one_graph and not is_one_graph:
                faults.append(f"{program.name} is not one CUDA graph")
            hlo = compiled.as_text()
            faults += [f"{program.name} copies a host array: {name}" for name in copies_of_host_rows(hlo)]
            memory = compiled.memory_analysis()
            needed = program.held_bytes + memory.temp_size_in_bytes
            needed += memory.output_size_in_bytes - memory.alias_size_in_bytes
            allowed = chunk_workspace(checkpoint, plan, plan.places[0], program.rows) if program.rows else for_steps
            done.append(
                Compiled(
                    f"{program.name}, {program.rows} rows" if program.rows else program.name,
                    count_launches(hlo),
                    needed,
                    allowed,
                )
            )

    rows = ([each.name, each.launches, each.workspace // _MIB, each.allowed // _MIB] for each in done)
    print(runner.markdown_table(["program", "launches", "workspace, MiB", "planned, MiB"], rows), end="\n\n")
    rows = ([name, *dataclasses.astuple(kernel)] for name, kernel in sorted(kernels.items()))
    print(runner.markdown_table(["kernel", "variants", "registers a block", "shared bytes", "spilled bytes"], rows))
    faults += [f"{each.name} needs more workspace than is planned" for each in done if each.workspace > each.allowed]
    if most_launches is not None and not prompts_only and done[0].launches > most_launches:
        faults.append(f"a step has {done[0].launches} launches, which is more than {most_launches}")
    faults += [f"{name} is launched, but was not assembled" for name, kernel in kernels.items() if not kernel.variants]
    if not kernels:
        faults.append("no kernel was launched")
    return faults + [
        f"{name} needs more registers or shared memory than {card.name} has"
        for name, kernel in kernels.items()
        if kernel.registers_per_block > _REGISTERS_PER_BLOCK or kernel.shared_bytes > card.shared_bytes
    ]


def main(_: Sequence[str]) -> None:
    jax.config.update("jax_platforms", "cpu")
    cache = tempfile.TemporaryDirectory()  # an empty one, as a cached kernel would not be assembled
    jax.config.update("jax_compilation_cache_dir", cache.name)
    stored_programs.code_digest = lambda: "offline"  # or our own patches would keep the loop from being stored
    given = flags.FLAGS
    print(provenance.sentence())
    sizes = {"layers": 4} | named_values(given.set)
    card = CARDS[given.card]
    faults = check(
        card._replace(multiprocessors=given.multiprocessors or card.multiprocessors),
        given.preset,
        sizes,
        named_values(given.load),
        given.most_launches,
        prompts_only=given.prompts_only,
        all_buckets=given.all_buckets,
    )
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    flags.DEFINE_enum("card", "sm_86", list(CARDS), "The architecture to compile for.")
    flags.DEFINE_integer("multiprocessors", None, "Of the card. Default: its architecture's card of 12 GB.", 1)
    flags.DEFINE_enum("preset", "flash-next", list(synth_presets.PRESETS), "The model's sizes and types.")
    flags.DEFINE_list("set", [], "Changes to the preset, such as layers=8,up=IQ3_S. Default: 4 layers.")
    flags.DEFINE_list("load", [], "Loading options, such as vram_limit=5GiB,kv=int8.")
    flags.DEFINE_integer("most_launches", None, "Fail if a step has more.")
    flags.DEFINE_bool("prompts_only", False, "Leave the decode step out.")
    flags.DEFINE_bool("all_buckets", False, "Compile every size of prompt chunk, not only the largest.")
    Command(__doc__, main).run_as_script()
