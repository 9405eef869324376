"""Models and draft heads that are named on the Hugging Face hub."""

import functools
import logging
from pathlib import Path

from strata_jax.checkpoint import companions, hub
from strata_jax.checkpoint.contents import Checkpoint, DraftLayer, EncoderCheckpoint
from strata_jax.checkpoint.encoder_files import PROCESSOR_FILES, encoder_from_mmproj
from strata_jax.checkpoint.gguf_file import read_shards
from strata_jax.checkpoint.gguf_model import kind_of, open_gguf
from strata_jax.checkpoint.hf_model import ROTATION, TOOL_TEMPLATE, open_folder
from strata_jax.checkpoint.hub_names import HubName, total_size
from strata_jax.checkpoint.safetensors_file import INDEX, weight_files
from strata_jax.checkpoint.sidecar import draft_from_gguf
from strata_jax.checkpoint.storage import LocalFolder
from strata_jax.errors import StrataError

logger = logging.getLogger(__name__)

_SMALL_FILES = (
    *("config.json", "generation_config.json", INDEX, ROTATION, *PROCESSOR_FILES),
    *("chat_template.jinja", "chat_template.json", TOOL_TEMPLATE, "tokenizer.json", "tokenizer_config.json"),
)


class HubSession:
    """Opens names on the hub from their headers. `download` then fetches every file that this has touched."""

    def __init__(self) -> None:
        self._repositories: dict[str, hub.Repository] = {}

    def open_model(
        self, name: HubName, type: str | None, *, with_sidecar: bool, find_encoder: bool
    ) -> tuple[Checkpoint, DraftLayer | None]:
        as_folder = functools.partial(open_folder, name=name.repo, type=type, find_encoder=find_encoder)
        whole_repository = not (name.tag or name.file)
        if whole_repository and (folder := _cached_folder(name.repo, "tokenizer.json", "tokenizer_config.json")):
            return as_folder(folder, LocalFolder(folder))
        try:
            repository = self._repository(name.repo)
        except StrataError as error:
            if not (whole_repository and (folder := _cached_folder(name.repo))):
                raise
            logger.warning("%s: using only the cache, as %s", name.repo, error.__cause__)
            return as_folder(folder, LocalFolder(folder))
        has_safetensors = repository.holds("model.safetensors") or repository.holds(INDEX)
        if whole_repository and has_safetensors and repository.holds("config.json"):
            for small_file in filter(repository.holds, _SMALL_FILES):
                repository.download(small_file)
            return as_folder(repository.snapshot, repository)
        model = _choose(name, repository)
        checkpoint, layer = open_gguf(repository, model, f"{name.repo}/{model}", type, find_encoder=find_encoder)
        if layer is not None or not with_sidecar:
            return checkpoint, layer
        if sidecars := companions.sidecars_for(model, repository.names(), _kinds_in(repository)):
            smallest = min(sidecars, key=functools.partial(total_size, sizes=repository.sizes))
            try:
                layer = self.open_draft(HubName(name.repo, file=smallest), checkpoint)
            except StrataError as error:
                raise StrataError(f"sidecar {smallest}: {error}; --mtp names another, or none") from error
        return checkpoint, layer

    def open_draft(self, name: HubName, target: Checkpoint) -> DraftLayer:
        if not name.file:
            raise StrataError("no such file or folder; a draft head on the hub is named owner/repo/FILE.gguf")
        repository = self._repository(name.repo)
        return draft_from_gguf(read_shards(repository, name.file), target, f"{name.repo}/{name.file}")

    def open_encoder(self, name: HubName, target: Checkpoint) -> EncoderCheckpoint:
        if not name.file:
            raise StrataError("no such file; a picture encoder on the hub is named owner/repo/FILE.gguf")
        file = read_shards(self._repository(name.repo), name.file)
        return encoder_from_mmproj(file, target, f"{name.repo}/{name.file}")

    def download(self) -> None:
        hub.download_pending(self._repositories.values())

    def _repository(self, repo: str) -> hub.Repository:
        if repo not in self._repositories:
            self._repositories[repo] = hub.Repository(repo)
        return self._repositories[repo]


def _kinds_in(repository: hub.Repository) -> companions.KindOf:
    @functools.cache
    def kind(name: str) -> companions.GgufKind:
        try:
            with repository.only_looking():
                return kind_of(*read_shards(repository, name))
        except StrataError as error:
            raise StrataError(f"cannot tell what {name} is: {error}; name the model as owner/repo/FILE.gguf") from error

    return kind


def _choose(name: HubName, repository: hub.Repository) -> str:
    try:
        return name.choose_gguf(repository.sizes, _kinds_in(repository))
    except StrataError as error:
        if repository.offline:
            raise StrataError(f"{repository.offline}; in the cache, {error}") from error
        raise


def _cached_folder(repo: str, *also: str) -> Path | None:
    """The snapshot that has the settings and the safetensors of a model, and `also` these files."""
    for folder in reversed(hub.snapshots(repo)):
        if all((folder / name).exists() for name in ("config.json", *also, *weight_files(folder, LocalFolder(folder)))):
            return folder
    return None
