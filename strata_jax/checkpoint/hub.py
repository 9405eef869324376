"""Models named by their Hugging Face hub id."""

import logging
import re
from pathlib import Path

from strata_jax.checkpoint.hf_model import read_settings
from strata_jax.checkpoint.safetensors_file import INDEX, weight_files
from strata_jax.errors import StrataError

logger = logging.getLogger(__name__)

_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.*"]


def is_hub_id(name: str) -> bool:
    """Whether `name`, which is no file, reads as owner/model and not as a mistyped path."""
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None
        and not name.lower().endswith((".gguf", ".safetensors", ".bin", ".json"))
        and not Path(name).parent.is_dir()
    )


def hub_folder(repo: str) -> Path:
    """The model's folder in the hub's cache. A model that is already there needs no network."""
    import huggingface_hub  # slow to import, and most runs do not need it

    def download(patterns: list[str]) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(repo, allow_patterns=patterns))
        except Exception as error:  # the client lets its HTTP library's errors through
            reason = str(error).strip().partition("\n")[0]
            raise StrataError(f"no such file, and the Hugging Face hub did not provide it: {reason}") from error

    cached = huggingface_hub.try_to_load_from_cache(repo, "tokenizer_config.json")
    if isinstance(cached, str):
        folder = Path(cached).parent
        if all((folder / name).exists() for name in ("config.json", "tokenizer.json", *weight_files(folder))):
            return folder
    logger.info("downloading %s from the Hugging Face hub", repo)
    folder = download([*_SMALL_FILES, INDEX])
    read_settings(folder)  # refuse an unknown architecture before fetching its weights
    return download([*_SMALL_FILES, *weight_files(folder)])
