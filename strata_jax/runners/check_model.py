"""Check this engine on a real GGUF against llama.cpp, and write a report to share.

    pip install llama-cpp-python
    strata-jax check --model M.gguf --out DIR [load flags]

Compares tokenisation and logits, also after a picture if the model sees. Then measures the largest activation and how
many drafts are accepted. llama.cpp runs first, on the CPU, and is closed before the engine loads. Writes DIR/report.md;
the exit status is 1 if the two disagree or an activation does not fit float16.
"""

import contextlib
import itertools
import textwrap
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import flags

from strata_jax import Engine, StrataError
from strata_jax.checkpoint import Checkpoint, describe, format_description
from strata_jax.engine.loading import open_model, plan_for
from strata_jax.files import user_path
from strata_jax.options import LoadOptions
from strata_jax.runners import acceptance, activation_peak, divergence, picture_check, runner, texts
from strata_jax.text import Tokenizer

# Engines round differently, and llama.cpp quantises activations to 8 bits. A wrong formula is far outside both limits.
MOST_KL, LEAST_TOP1 = 0.02, 0.85
_AWKWARD_TEXTS = {
    "white space": "  two spaces,\ttab,   three\n\n\n    indented\r\n",
    "numbers and contractions": "I'LL pay $1,234.50; they'd owe 007 or 3e-10.",
    "scripts": "\u6f6e\u6c50\u306f\u6708 \u043c\u043e\u0440\u0435 \u0928\u092e\u0938\u094d\u0924\u0947 \U0001f30a",
    "combining marks": "cafe\u0301 n\u0303 \u212b \u1112\u1161\u11ab",
    "chat marks": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n",
}


class Peer(NamedTuple):
    version: str
    tokens: list[list[int]]  # of each text
    logits: np.ndarray


def ask_llama_cpp(path: str, samples: Sequence[str], ids: list[int]) -> Peer:
    try:
        import llama_cpp
    except ImportError as error:
        raise StrataError("this check needs llama.cpp: pip install llama-cpp-python") from error
    try:
        llama = llama_cpp.Llama(path, n_ctx=len(ids) + 1, logits_all=True, verbose=False)
    except ValueError as error:
        raise StrataError(
            f"llama-cpp-python {llama_cpp.__version__} cannot load {path}; it needs a release that knows this "
            "architecture, and the first of several shards"
        ) from error
    with contextlib.closing(llama):
        llama.eval(ids)
        tokens = [llama.tokenize(sample.encode(), add_bos=True, special=True) for sample in samples]
        return Peer(llama_cpp.__version__, tokens, np.array(llama.scores[: len(ids)]))


def _show_llama_cpp(
    path: str, checkpoint: Checkpoint, tokenizer: Tokenizer, context: int
) -> tuple[picture_check.Sample, np.ndarray]:
    if checkpoint.encoder is None:
        raise picture_check.NotCompared("the model has no picture encoder")
    sample = picture_check.Sample.of(tokenizer, checkpoint.encoder)
    if sample.length > context:
        raise picture_check.NotCompared(f"it needs a --max-context of {sample.length}")
    return sample, picture_check.ask_llama_cpp(path, sample)


def _as_our_tokenizer_reads(text: str, tokenizer: Tokenizer) -> str:
    """Qwen's tokenizers first normalise text to NFC, here and in transformers. llama.cpp leaves that step out."""
    normalises = tokenizer.encode("e\u0301") == tokenizer.encode("\u00e9")
    return unicodedata.normalize("NFC", text) if normalises else text


def _token_verdict(own: list[int], other: list[int]) -> str:
    for index, (a, b) in enumerate(itertools.zip_longest(own, other)):
        if a != b:
            return f"FAIL: token {index} is {a}, and {b} in llama.cpp"
    return "PASS"


def _logit_verdict(found: divergence.Divergence) -> str:
    return "PASS" if found.mean_kl <= MOST_KL and found.top1 >= LEAST_TOP1 else "FAIL"


def _quoted(text: str) -> str:
    return textwrap.indent(text, "    ")


def _description(checkpoint: Checkpoint) -> str:
    """Without the user's folders, as the report is for sharing."""
    described = describe(checkpoint)
    for part in filter(None, (described["draft"], described["encoder"])):
        part["source"] = Path(part["source"]).name
    return _quoted(format_description(described))


def check_model(
    model: str, load: runner.Load, out: Path, *, text: str | None, questions: str | None, max_new: int
) -> bool:
    samples, chats = {"the text": texts.passage(text), **_AWKWARD_TEXTS}, texts.chats(questions)
    model = str(user_path(model))
    if not Path(model).is_file():
        raise StrataError(f"{model} is not a file; llama.cpp needs a GGUF")
    options = LoadOptions.of(**load)
    checkpoint = open_model(model, options)
    tokenizer = Tokenizer(checkpoint.vocabulary)
    tokens = list(map(tokenizer.encode, samples.values()))
    ids, context = tokens[0], plan_for(checkpoint, options).max_context
    if not 2 <= len(ids) <= context:
        raise StrataError(f"the text has {len(ids)} tokens; it needs from 2 to the --max-context of {context}")
    for_peer = {name: _as_our_tokenizer_reads(sample, tokenizer) for name, sample in samples.items()}
    normalised = [name for name in samples if for_peer[name] != samples[name]]
    peer = ask_llama_cpp(model, list(for_peer.values()), ids)
    try:
        shown = _show_llama_cpp(model, checkpoint, tokenizer, context)
    except picture_check.NotCompared as cause:
        shown, picture_note = None, f"No picture was compared, as {cause}."
    with Engine.load(model, **({"suffix_draft": 0} | load)) as engine:
        found = {
            label: divergence.Divergence.of(engine.logits(ids, window=window), peer.logits, ids)
            for label, window in (("as a prompt", None), ("by the decoding program", 8))
        }
        if shown:
            found["after a picture"], negative = picture_check.compare(engine, *shown)
            picture_note = (
                f"For scale: if only this engine sees the picture's negative, the mean KL is {negative.mean_kl:.2g}."
            )
        results = [engine.chat(chat, max_new_tokens=max_new) for chat in chats]
    peak = activation_peak.measure(model, load, ids)
    token_rows = [
        [name, len(own), _token_verdict(own, other)]
        for name, own, other in zip(samples, tokens, peer.tokens, strict=True)
    ]
    logit_rows = [[label, *each.cells(), _logit_verdict(each)] for label, each in found.items()]
    passed = peak.fits and all(row[-1] == "PASS" for rows in (token_rows, logit_rows) for row in rows)
    runner.publish(
        out,
        f"# Model check: {'PASS' if passed else 'FAIL'}",
        f"{runner.describe_setup(engine)}, against llama-cpp-python {peer.version}.",
        _description(checkpoint),
        _quoted(str(engine.plan)),
        "## Tokenisation",
        runner.markdown_table(["sample", "tokens", "verdict"], token_rows),
        f"This tokenizer normalises to NFC and llama.cpp does not, so it was given the NFC of: {', '.join(normalised)}."
        if normalised
        else "",
        "## Logits",
        f"A pass needs a mean KL up to {MOST_KL} and the same top token at {LEAST_TOP1:.0%} of positions. "
        f"llama.cpp's perplexity is {divergence.Divergence.of(peer.logits, peer.logits, ids).perplexity:.2f}.",
        runner.markdown_table(["text read", *divergence.COLUMNS, "verdict"], logit_rows),
        picture_note,
        "## Activations",
        str(peak),
        "## Drafts",
        f"{len(chats)} greedy answers of up to {max_new} tokens"
        + ("." if engine.plan.draft_device else ", without a draft head."),
        runner.markdown_table(acceptance.COLUMNS, [acceptance.Acceptance.of(results).cells()]),
        "The first question and its answer:",
        _quoted(f"{chats[0][0]['content']}\n\n{results[0].text}"),
    )
    return passed


def define_flags() -> None:
    flags.DEFINE_string("text", None, "A text file to compare on. Default: a few hundred tokens of ours.")
    flags.DEFINE_string("questions", None, "A text file with a question on each line. Default: eight of ours.")
    flags.DEFINE_integer("max_new", 64, "The most tokens in an answer.", lower_bound=2)


COMMAND = runner.command(check_model, define_flags=define_flags)
