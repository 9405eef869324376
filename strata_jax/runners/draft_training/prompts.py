"""Chat prompts: made from the templates and word lists in prompts.toml."""

import random
import re
import tomllib
from pathlib import Path

HELD_OUT = Path(__file__).with_name("held_out.txt")
_REDRAWS = 10  # of a prompt that has been made before


def make_prompts(count: int, seed: int) -> list[str]:
    """A smaller count gives the start of the same list."""
    lists = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text(encoding="utf-8"))
    choices = {name: re.split(r"\s*\|\s*", text.strip()) for name, text in lists.items()}
    first, again = random.Random(seed), random.Random(f"{seed} again")

    def fill(text: str, rng: random.Random) -> str:
        return re.sub(r"\{(\w+)\}", lambda blank: fill(rng.choice(choices[blank[1]]), rng), text)

    prompts, seen = [], set()
    for _ in range(count):
        for rng in [first, *[again] * _REDRAWS]:
            if (prompt := fill("{prompt}", rng)) not in seen:
                break
        prompts.append(prompt)
        seen.add(prompt)
    return prompts
