"""Train a draft head for a model from the model's own replies, and write it as a sidecar GGUF.

    strata-jax train-head --model MODEL --out HEAD.gguf --work FOLDER

The replies are kept in the work folder, so a second run generates only what the first did not.
"""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from strata_jax.checkpoint import open_checkpoint, write_draft_head
from strata_jax.checkpoint.sidecar import OWN_HEAD
from strata_jax.errors import StrataError
from strata_jax.files import check_output, user_path
from strata_jax.runners import provenance
from strata_jax.runners.command_line import Command
from strata_jax.runners.draft_training.agreement import Agreement, measure_agreement
from strata_jax.runners.draft_training.fitting import Recipe, choose_vocabulary, fit
from strata_jax.runners.draft_training.prompts import HELD_OUT, make_prompts
from strata_jax.runners.draft_training.replies import Request, collect_replies
from strata_jax.runners.texts import questions

logger = logging.getLogger(__name__)

_TEMPERATURES = (0.0, 0.8, 0.8)  # of the training replies, in turn


def train(
    model: str | Path,
    out: Path,
    work: Path,
    prompts: Sequence[str],
    held_out: Sequence[str],
    recipe: Recipe,
    *,
    draft_vocab_size: int,
    length: int,
    slots: int,
    quantize: str = "none",
) -> Agreement:
    """Write the head to `out`, and measure that file on the greedy replies to `held_out`."""
    if both := set(prompts) & set(held_out):
        raise StrataError(f"the prompt {min(both)!r} is both trained on and held out")
    if recipe.ffn_width % 64:
        raise StrataError(f"the kernels need an --ffn-width that is a multiple of 64, not {recipe.ffn_width}")
    check_output(out, OWN_HEAD, inputs=[model])
    checkpoint = open_checkpoint(model, quantize=quantize, mtp="none")
    requests = [Request(prompt) for prompt in held_out]
    requests += [Request(prompt, _TEMPERATURES[i % len(_TEMPERATURES)], i) for i, prompt in enumerate(prompts)]
    conversations = collect_replies(model, requests, work / "replies", length=length, slots=slots, quantize=quantize)
    testing, training = conversations[: len(held_out)], conversations[len(held_out) :]
    tokens, asked = sum(len(each.tokens) for each in training), sum(each.prompt_length for each in training)
    data = f"{len(training)} conversations of {tokens} tokens, {tokens - asked} of them in the model's replies"
    logger.info("training on %s", data)
    vocabulary = choose_vocabulary(training, checkpoint.config.vocab, draft_vocab_size)
    tensors = fit(checkpoint, training, vocabulary, recipe)
    write_draft_head(out, checkpoint, tensors, vocabulary, f"Trained on {data}. {recipe}. {provenance.sentence()}")
    return measure_agreement(open_checkpoint(model, quantize=quantize, mtp=out), testing)


def main(_: Sequence[str]) -> None:
    options = flags.FLAGS
    recipe = Recipe(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Recipe)})
    chosen = {name: getattr(options, name) for name in ("draft_vocab_size", "length", "slots", "quantize")}
    prompts = questions(options.prompts) if options.prompts else make_prompts(options.conversations, recipe.seed)
    held_out = questions(options.held_out or HELD_OUT)
    found = train(options.model, user_path(options.out), user_path(options.work), prompts, held_out, recipe, **chosen)
    offered = max(found.offered, 1)
    print(
        f"{options.out}: {found.agreed} of {found.offered} held-out first drafts agree ({found.agreed / offered:.1%});"
        f" the draft vocabulary has {found.in_vocabulary / offered:.1%} of those tokens"
    )
    print(provenance.sentence())


def define_flags() -> None:
    flags.DEFINE_string("model", None, "A GGUF, a Hugging Face folder or a hub id.")
    flags.DEFINE_string("out", None, "The GGUF to write.")
    flags.DEFINE_string("work", None, "The folder that keeps the model's replies.")
    flags.DEFINE_string("quantize", "none", "q8_0, q4_0 or none, for a Hugging Face model.")
    flags.DEFINE_string("prompts", None, "A file of training prompts, one a line, in place of the built-in ones.")
    flags.DEFINE_string("held_out", None, "A file of prompts to measure the head on, one a line. Default: ours.")
    flags.DEFINE_integer("conversations", 1000, "How many built-in prompts to make.", lower_bound=1)
    flags.DEFINE_integer("length", 256, "The most tokens in a prompt and its reply.", lower_bound=2)
    flags.DEFINE_integer("slots", 128, "Replies submitted at once. The engine decodes up to 8 together.", lower_bound=1)
    flags.DEFINE_integer("draft_vocab_size", 4096, "How many tokens the head can draft.", lower_bound=1)
    flags.DEFINE_integer("steps", Recipe.steps, "Training steps.", lower_bound=1)
    flags.DEFINE_integer("batch", Recipe.batch, "Sequences in a step.", lower_bound=1)
    flags.DEFINE_integer("sequence", Recipe.sequence, "Tokens in a sequence.", lower_bound=1)
    flags.DEFINE_integer("ffn_width", Recipe.ffn_width, "Of the head's feed-forward network.", lower_bound=64)
    flags.DEFINE_float("learning_rate", Recipe.learning_rate, "At its peak.", lower_bound=0)
    flags.DEFINE_float("weight_decay", Recipe.weight_decay, "Of the matrices.", lower_bound=0)
    flags.DEFINE_float("state_weight", Recipe.state_weight, "Of the state's error in the loss.", lower_bound=0)
    flags.DEFINE_float("noise", Recipe.noise, "Added to the input state, in units of its spread.", lower_bound=0)
    flags.DEFINE_integer("seed", Recipe.seed, "Of the built-in prompts and of training.", lower_bound=0)


COMMAND = Command(__doc__, main, define_flags, required=["model", "out", "work"])
