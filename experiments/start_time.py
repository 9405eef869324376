"""Time `strata-jax serve` from its launch: with an empty compilation cache, with a full one, and from a cold disk.

    python -m experiments.start_time --model flash-next.gguf [--tokens 4096] -- --vram-limit 12GiB --ngram-table disk

Flags after -- go to the server. After each start a prompt is sent at once. The exit status is 1 if a target is missed.
"""

import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from absl import flags

from experiments.restart import Check, table_of
from experiments.soak import TEXT, running_server, sent
from strata_jax import StrataError
from strata_jax.checkpoint import open_checkpoint
from strata_jax.checkpoint.storage import listing_files
from strata_jax.runners import provenance
from strata_jax.runners.command_line import Command
from strata_jax.runners.disk_speed import seconds_to_read

_MOST_SECONDS = 20  # to be ready, with full caches


class Start(NamedTuple):
    """Seconds from the launch."""

    ready: float
    first_token: float


def timed_start(serve_flags: Sequence[str], prompt: list[int]) -> Start:
    began, body = time.perf_counter(), json.dumps({"prompt": prompt, "max_tokens": 1}).encode()
    with running_server(serve_flags) as server:
        ready = time.perf_counter() - began
        with sent(server.port, TEXT, body) as connection:
            response = connection.getresponse()
            if response.status != 200:
                raise StrataError(f"the server refused the prompt: {response.read().decode()}")
        return Start(ready, time.perf_counter() - began)


def main(serve_flags: Sequence[str]) -> bool:
    model = flags.FLAGS.model
    with listing_files() as opened:
        checkpoint = open_checkpoint(model)
    files = list({Path(each.path) for each in opened})
    expert_bytes = sum(tensor.nbytes for name, tensor in checkpoint.tensors.items() if name.endswith("_exps"))
    expert_share = expert_bytes / sum(each.stat().st_size for each in files)
    prompt = [number % checkpoint.config.vocab for number in range(flags.FLAGS.tokens)]
    with tempfile.TemporaryDirectory() as cache:
        serve_flags = ["--model", model, "--compilation-cache", cache, *serve_flags]
        cold, warm = timed_start(serve_flags, prompt), timed_start(serve_flags, prompt)
        disk_seconds = expert_share * seconds_to_read(files)  # which also takes them out of the page cache
        from_disk = timed_start(serve_flags, prompt)
    allowed = _MOST_SECONDS + disk_seconds
    checks = [
        Check("Ready, with full caches", f"{warm.ready:.1f} s", f"{_MOST_SECONDS} s", met=warm.ready <= _MOST_SECONDS),
        Check(
            "First token, from a cold disk",
            found=f"{from_disk.first_token:.1f} s",
            target=f"{allowed:.1f} s, of which the experts take the disk {disk_seconds:.1f}",
            met=from_disk.first_token <= allowed,
        ),
    ]
    print(f"With an empty compilation cache, it was ready after {cold.ready:.1f} s.")
    print(table_of(checks), provenance.sentence(), sep="\n\n")
    return all(each.met for each in checks)


if __name__ == "__main__":
    flags.DEFINE_string("model", None, "A GGUF (any shard) or a Hugging Face folder.")
    flags.DEFINE_integer("tokens", 4096, "In the prompt.", lower_bound=1)
    Command(__doc__, main, required=["model"], takes_arguments=True).run_as_script()
