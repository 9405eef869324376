"""Measure what quantising the weights or the K/V cache does to a model's predictions.

    python -m experiments.quant_quality --model HuggingFaceTB/SmolLM2-135M-Instruct --out DIR
    python -m experiments.quant_quality --model model-Q8_0.gguf --weights model-Q4_K_M.gguf --out DIR

The reference is --model as it is stored, with a float32 cache. Each other row changes one thing.
Writes DIR/report.md and quant_quality.json.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags
from tqdm.auto import tqdm

from strata_jax import Engine, StrataError
from strata_jax.engine.loading import open_model
from strata_jax.options import LoadOptions
from strata_jax.runners import runner, texts
from strata_jax.runners.divergence import COLUMNS, Divergence

_STORED = "as stored"


def measure_quality(
    model: str, load: runner.Load, out: Path, *, weights: Sequence[str], kv_types: Sequence[str], text: str | None
) -> None:
    passage, load = texts.passage(text), load | {"mtp": "none"}
    rows: list[tuple[str, str, runner.Load]] = [(_STORED, model, {"kv": kv}) for kv in ["f32", *kv_types]]
    for each in weights:
        is_file = each.lower().endswith(".gguf")
        rows.append(
            (Path(each).name, each, {"kv": "f32"}) if is_file else (each, model, {"kv": "f32", "quantize": each})
        )
    # Only headers are read here, so that a mistake in the last row is found before the first is measured.
    vocabs = {open_model(source, LoadOptions.of(**load, **own)).config.vocab for _, source, own in rows}
    if len(vocabs) > 1:
        raise StrataError("the files in --weights must be of the same model as --model; their vocabularies differ")
    measured, reference = {}, None
    for label, source, own in tqdm(rows, "types", disable=None):
        with Engine.load(source, **load, **own) as engine:
            if reference is None:
                ids, setup = engine.encode(passage), runner.describe_setup(engine)
                if len(ids) < 2:
                    raise StrataError("the text needs at least two tokens")
            logits = engine.logits(ids)
        reference = logits if reference is None else reference
        measured[label, own["kv"]] = Divergence.of(logits, reference, ids)
    points = [{"weights": label, "kv": kv, **each._asdict()} for (label, kv), each in measured.items()]
    runner.write_json(out / "quant_quality.json", {"setup": setup, "tokens": len(ids), "points": points})
    runner.publish(
        out,
        "# Quality by weight and K/V type",
        f"{setup}. {len(ids)} tokens; KL is in nats from the first row.",
        runner.markdown_table(["weights", "K/V", *COLUMNS], ([*key, *each.cells()] for key, each in measured.items())),
    )


if __name__ == "__main__":
    flags.DEFINE_list("weights", ["q8_0", "q4_0"], "Types for a Hugging Face model, or other GGUFs of the model.")
    flags.DEFINE_list("kv_types", ["bf16", "int8"], "Types of the K/V cache.")
    flags.DEFINE_string("text", None, "A text file. Default: a few hundred tokens of ours.")
    runner.run(measure_quality, sets=("quantize", "kv", "mtp"))
