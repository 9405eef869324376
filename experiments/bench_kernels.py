"""Time the matrix kernel for each type and shape on a GPU, on random weights.

    python -m experiments.bench_kernels [--types Q4_K,Q8_0] [--shapes 248320x2560,2560x6144] [--out kernels.json]

Times are the device's own, from a profiler trace, over copies of the matrix that together exceed the L2 cache. The
share is the file's bytes per second over the measured copy bandwidth. Every timed result is checked first.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

from pallas_kernels.matmul import matmul
from pallas_kernels.weights import FORMATS, TILE_ROWS, Layout, Matrix
from strata_jax.checkpoint import dequantize
from strata_jax.errors import StrataError
from strata_jax.files import check_output
from strata_jax.runners import provenance
from strata_jax.runners.command_line import Command
from strata_jax.runners.runner import JSON_REPORT, write_json
from strata_jax.runners.synth_gguf import random_blocks
from strata_jax.runners.traces import trace_of

ROTATED_BYTES = 256 << 20
DISTINCT_ROWS = 512  # a taller matrix repeats these, which keeps the check quick


def device_microseconds(function: Callable[..., Any], operands: Sequence[tuple[Any, ...]], calls: int = 12) -> float:
    """The median over calls of the time that their kernels take."""
    calls = max(calls, len(operands))
    jax.block_until_ready(function(*operands[-1]))
    events = trace_of(lambda: [function(*operands[i % len(operands)]) for i in range(calls)])
    return float(np.median([part.sum() for part in np.array_split([event.duration_us for event in events], calls)]))


def copy_bandwidth() -> float:
    """Bytes read and written per second."""
    data = jax.random.bits(jax.random.key(0), (1 << 28,))
    return 2e6 * data.nbytes / device_microseconds(jax.jit(lambda x: x ^ 1), [(data,)], calls=5)


def copies(array: jax.Array) -> list[jax.Array]:
    return [jnp.copy(array) for _ in range(min(64, math.ceil(ROTATED_BYTES / array.nbytes) + 1))]


def dense_bf16_microseconds(rows: int, columns: int) -> float:
    x, weights = (jax.random.normal(jax.random.key(0), (size, columns), jnp.bfloat16) for size in (8, rows))
    product = jax.jit(functools.partial(jnp.einsum, "rk,nk->rn", preferred_element_type=jnp.float32))
    return device_microseconds(product, [(x, each) for each in copies(weights)])


def measure(type_name: str, rows: int, columns: int, implementations: Sequence[str]) -> dict[str, Any]:
    rng, kind, layout = np.random.default_rng(0), FORMATS[type_name], Layout(type_name, rows, columns)
    raw = np.asarray(random_blocks(rng, type_name, DISTINCT_ROWS * columns // kind.block, 0.02)).reshape(
        DISTINCT_ROWS, -1
    )
    data = Matrix.from_blocks(jnp.asarray(raw), type_name).data[
        np.arange(layout.grid[0]) % (DISTINCT_ROWS // TILE_ROWS)
    ]
    x = rng.standard_normal((8, columns)).astype(np.float16)
    want = (x @ dequantize(raw, type_name).T)[:, np.arange(rows) % DISTINCT_ROWS]
    operands = [(jnp.asarray(x), Matrix(each, layout)) for each in copies(data)]
    result: dict[str, Any] = {"type": type_name, "shape": f"{rows}x{columns}", "bytes": rows * raw.shape[1]}
    for implementation in implementations:
        product = jax.jit(functools.partial(matmul, implementation=implementation))  # type: ignore[arg-type]
        error = np.linalg.norm(product(*operands[0])[0] - want) / np.linalg.norm(want)
        if not error < 1e-3:
            raise RuntimeError(f"{type_name} {rows}x{columns} on {implementation} is wrong: relative error {error}")
        result[f"{implementation}_us"] = device_microseconds(
            product, operands, calls=12 if implementation == "cuda" else 3
        )
    return result


def main(_: Sequence[str]) -> None:
    options, device = flags.FLAGS, jax.devices()[0]
    if device.platform != "gpu":
        raise StrataError("this benchmark needs a GPU")
    if options.out:
        check_output(options.out, JSON_REPORT)
    print(provenance.sentence())
    bandwidth, results = copy_bandwidth(), []
    print(f"{device.device_kind}, jax {jax.__version__}, copy {bandwidth / 1e9:.0f} GB/s")
    print(f"{'type':8} {'shape':>12} {'kernel us':>10} {'share':>6} {'XLA bf16 us':>12} {'reference us':>13}")
    for shape in options.shapes:
        rows, columns = map(int, shape.split("x"))
        dense = dense_bf16_microseconds(rows, columns)
        for type_name in (each for each in options.types if columns % FORMATS[each].block == 0):
            result = measure(type_name, rows, columns, ["cuda", "reference"] if options.reference else ["cuda"])
            result |= {"share": result["bytes"] / result["cuda_us"] * 1e6 / bandwidth, "xla_bf16_us": dense}
            results.append(result)
            reference = result.get("reference_us", math.nan)
            times = f"{result['cuda_us']:10.1f} {result['share']:6.0%} {dense:12.1f} {reference:13.0f}"
            print(f"{type_name:8} {shape:>12} {times}", flush=True)
    if options.out:
        report = {"card": device.device_kind, "jax": jax.__version__, "copy_bytes_per_s": bandwidth, "results": results}
        write_json(options.out, report)


if __name__ == "__main__":
    flags.DEFINE_list("types", list(FORMATS), "GGUF types.")
    flags.DEFINE_list("shapes", ["248320x2560", "10240x2560", "2560x6144", "2560x640"], "Rows x columns.")
    flags.DEFINE_bool("reference", True, "Also time the jax.numpy reference.")
    flags.DEFINE_string("out", None, "A JSON file for the results.")
    Command(__doc__, main).run_as_script()
