"""Names on the Hugging Face hub, and the file that each means."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from strata_jax.checkpoint import companions
from strata_jax.checkpoint.companions import GgufKind, KindOf
from strata_jax.checkpoint.gguf_file import shard_names
from strata_jax.errors import StrataError
from strata_jax.sizes import format_size

type Sizes = Mapping[str, int]  # of a repository's files, by name

_NAME = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?::(?P<tag>[\w.-]+)|/(?P<file>.+\.gguf))?")


@dataclass(frozen=True)
class HubName:
    """owner/repo, owner/repo:TAG or owner/repo/FILE.gguf."""

    repo: str
    tag: str | None = None
    file: str | None = None

    @classmethod
    def parse(cls, name: object) -> "HubName | None":
        """None for a path, even a mistyped one."""
        match = _NAME.fullmatch(name) if isinstance(name, str) else None
        if not match or os.path.exists(match[0]):
            return None
        if not match["tag"]:
            names_a_file = match["repo"].lower().endswith((".gguf", ".safetensors", ".bin", ".json"))
            if os.path.isdir(match["owner"]) or (names_a_file and not match["file"]):
                return None
        return cls(match["repo"], match["tag"], match["file"])

    def choose_gguf(self, sizes: Sizes, kind_of: KindOf = lambda _: GgufKind.MODEL) -> str:
        """The first shard of the one model that this name means. `kind_of` is asked where a name leaves doubt."""
        models = companions.possible_models(sizes)
        if self.file:
            if self.file not in sizes:
                raise StrataError(f"the repository has no such file{self._choices(models, models, sizes)}")
            return shard_names(self.file)[0]
        while companion := _companion_among(self._matching(models), sizes, kind_of):
            models.remove(companion)
        matching = self._matching(models)
        if len(matching) > 1:
            raise StrataError(f"that could mean several models{self._choices(matching, models, sizes)}")
        if not matching:
            wanted = f"{self.tag} model" if self.tag else "model in safetensors or GGUF"
            raise StrataError(f"the repository has no {wanted}{self._choices(models, models, sizes)}")
        return matching[0]

    def _matching(self, models: list[str]) -> list[str]:
        return _tagged(models, self.tag) if self.tag else models

    def _choices(self, shown: list[str], models: list[str], sizes: Sizes) -> str:
        """Each under the shortest name that means it alone."""
        lines = []
        for model in sorted(shown, key=lambda model: total_size(model, sizes)):
            tags = [companions.quantisation(model), f"UD-{companions.quantisation(model)}"]
            names = [f"{self.repo}:{tag}" for tag in tags if _tagged(models, tag) == [model]]
            name = names[0] if names else f"{self.repo}/{model}"
            lines.append(f"\n  {format_size(total_size(model, sizes)):>9}  {name}")
        return "; the choices are" + "".join(lines) if lines else ""


def total_size(model: str, sizes: Sizes) -> int:
    return sum(sizes.get(shard, 0) for shard in shard_names(model))


def _companion_among(matching: list[str], sizes: Sizes, kind_of: KindOf) -> str | None:
    """Each header is a download, so only the two smallest are read: if both are models, the name is ambiguous."""
    smallest = sorted(matching, key=lambda name: total_size(name, sizes))[:2]
    return next((name for name in filter(companions.is_doubtful, smallest) if kind_of(name) != GgufKind.MODEL), None)


def _tagged(models: list[str], tag: str) -> list[str]:
    """The tag is a whole word, so F16 is not BF16. It means Unsloth's UD-TAG only where there is no plain one."""
    found: list[str] = []
    for not_after in ("(?<!UD-)", ""):
        word = re.compile(rf"(?:^|(?<=[-./])){not_after}{re.escape(tag)}[-./]", re.IGNORECASE)
        found = found or list(filter(word.search, models))
    return found
