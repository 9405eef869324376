"""Start `strata-jax serve`, and let OpenAI's client grow one conversation until it fills the context.

    python -m experiments.long_conversation [--tokens 131072] -- --model flash-next.gguf --vram-limit 12GiB

Flags after -- go to the server. It prints the time to start, each turn, and a hash of all replies with their
log-probabilities, which must be the same under any placement. The exit status is 1 if a turn is not reused, if anything
is compiled after the server is ready, or if the server passes its --vram-limit as the driver counts it. It needs the
card to itself.
"""

import hashlib
import os
import re
import subprocess
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import openai
from absl import flags

from experiments.soak import running_server
from strata_jax.options import LoadOptions
from strata_jax.runners import provenance
from strata_jax.runners.command_line import Command

_REPLY_TOKENS = 64
_TURN_ENDS = (0.2, 0.2, 0.207, 0.22, 0.6, 0.9, 1)  # shares of the context. Turns of all sizes use every bucket.
_MARKS = 32  # tokens, at most, that a chat template puts around a turn
_SAMPLE_SECONDS = 0.25
_GIB = 1 << 30


def card_memory() -> int:
    """The bytes in use on the first card. In a container, the driver does not say whose they are."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, capture_output=True, text=True, check=True).stdout) << 20


class DriverCount(threading.Thread):
    """The most that the card's memory in use has grown since this was made."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._before, self.peak = card_memory(), 0

    def run(self) -> None:
        while True:
            self.peak = max(self.peak, card_memory() - self._before)
            time.sleep(_SAMPLE_SECONDS)


def converse(client: openai.OpenAI, tokens: int) -> list[str]:
    """Returns the faults."""
    rng, digest, faults = np.random.default_rng(0), hashlib.sha256(), []
    messages: list[Any] = []

    def count(messages: list[Any]) -> int:
        body = {"model": "any", "messages": messages}
        return client.post("/messages/count_tokens", cast_to=dict[str, Any], body=body)["input_tokens"]

    def question(length: int) -> Any:
        """Digits are a token each."""
        return {"role": "user", "content": "".join(map(str, rng.integers(10, size=length)))}

    last_prompt = 0
    for end in _TURN_ENDS:
        room = int(end * tokens) - _REPLY_TOKENS - count([*messages, question(1)])
        messages.append(question(1 + max(0, room)))
        began = time.perf_counter()
        reply = client.chat.completions.create(
            model="any", messages=messages, max_tokens=_REPLY_TOKENS, temperature=1, seed=0, logprobs=True
        )
        (choice,), usage = reply.choices, reply.usage
        assert usage and usage.prompt_tokens_details and choice.logprobs and choice.logprobs.content
        reused = usage.prompt_tokens_details.cached_tokens or 0
        digest.update(repr([(each.bytes, each.logprob) for each in choice.logprobs.content]).encode())
        print(f"{usage.total_tokens} tokens, {reused} reused, in {time.perf_counter() - began:.2f} s", flush=True)
        if reused < last_prompt - _MARKS:
            faults.append(f"a turn reused {reused} of {last_prompt} tokens")
        messages.append({"role": "assistant", "content": choice.message.content or ""})
        last_prompt = usage.prompt_tokens
    print(f"hash {digest.hexdigest()[:12]}")
    return faults


def main(serve_flags: Sequence[str]) -> bool:
    os.environ["JAX_LOG_COMPILES"] = "1"
    given = re.search(r"--vram-limit[= ](\S+)", " ".join(serve_flags))
    limits = LoadOptions.of(vram_limit=given and given[1]).vram_limit
    (driver := DriverCount()).start()
    began = time.perf_counter()
    with running_server(serve_flags) as server:
        print(f"ready after {time.perf_counter() - began:.1f} s", flush=True)
        ready, direct = len(server.log), openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(
            base_url=f"http://127.0.0.1:{server.port}/v1", api_key="unused", http_client=direct
        ) as client:
            faults = converse(client, flags.FLAGS.tokens)
    faults += [line.strip()[:200] for line in server.log[ready:] if "Compiling " in line]
    faults += [line.strip() for line in server.log if "error in the calculation" in line]
    print(f"the driver counted at most {driver.peak / _GIB:.3f} GiB")
    if limits and not 0 < driver.peak <= limits[0]:
        faults.append("that is not within the limit")
    print("\n".join([provenance.sentence(), *faults, "FAIL" if faults else "PASS"]))
    return not faults


if __name__ == "__main__":
    flags.DEFINE_integer("tokens", 131072, "The length that the conversation reaches.", lower_bound=8192)
    Command(__doc__, main, takes_arguments=True).run_as_script()
