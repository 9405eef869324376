"""How often the draft head's shortlist holds a text's next token. It needs a tokenizer, and no weights.

    python -m experiments.draft_coverage --vocabulary M.gguf TEXT_FILE...

Each file is read as one conversation, with no noise, as in greedy decoding.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from jax import Array, lax

from pallas_kernels.top_k import best_blocks
from pallas_kernels.weights import TILE_ROWS
from strata_jax import StrataError
from strata_jax.checkpoint.gguf_file import read_gguf
from strata_jax.checkpoint.gguf_vocabulary import vocabulary_from_gguf
from strata_jax.decoding import shortlist
from strata_jax.files import read_text, user_path
from strata_jax.runners import provenance, runner
from strata_jax.runners.command_line import Command
from strata_jax.text import Tokenizer

_TOKENS_PER_LIST = 8  # the engine makes one for every round, and so for at most this many


@functools.partial(jax.jit, static_argnames="vocab")
def coverage(tokens: Array, vocab: int) -> Array:
    def covered(start: Array) -> Array:
        scores = shortlist.strip_scores(tokens, jnp.arange(len(tokens)) < start, vocab)
        strips = best_blocks(scores, shortlist.STRIPS, implementation="reference")
        return jnp.isin(lax.dynamic_slice_in_dim(tokens, start, _TOKENS_PER_LIST) // TILE_ROWS, strips)

    return lax.map(covered, _TOKENS_PER_LIST * jnp.arange(len(tokens) // _TOKENS_PER_LIST)).mean()


def main(paths: Sequence[str]) -> None:
    given = flags.FLAGS
    metadata = read_gguf(user_path(given.vocabulary)).metadata
    rows = len(metadata.items("tokenizer.ggml.tokens", str))
    if rows < shortlist.LEAST_VOCAB:
        raise StrataError(f"the head scores all of these {rows} tokens; a shortlist begins at {shortlist.LEAST_VOCAB}")
    tokenizer, table = Tokenizer(vocabulary_from_gguf(metadata, rows, ())), []
    for path in paths:
        tokens = np.array(tokenizer.encode(read_text(path, "the text"))[: given.tokens], np.int32)
        if len(tokens) < _TOKENS_PER_LIST:
            raise StrataError(f"{path} has {len(tokens)} tokens, and at least {_TOKENS_PER_LIST} are needed")
        table.append([Path(path).name, len(tokens), f"{coverage(tokens, rows):.1%}"])
    print(f"The head scores {TILE_ROWS * shortlist.STRIPS} of {rows} rows.")
    print(runner.markdown_table(["text", "tokens", "covered"], table), provenance.sentence(), sep="\n\n")


if __name__ == "__main__":
    flags.DEFINE_string("vocabulary", None, "A GGUF with a tokenizer.")
    flags.DEFINE_integer("tokens", 32768, "The most of each text.", lower_bound=_TOKENS_PER_LIST)
    Command(__doc__, main, required=["vocabulary"], takes_arguments=True).run_as_script()
