"""The real models that some tests need. Such a test has the marker `hub`, and is skipped if it cannot have them."""

import functools

import huggingface_hub
import pytest

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_WEIGHTS = "model.safetensors"
NEEDS_TOKENIZERS = [pytest.mark.hub(repo, "tokenizer.json") for repo in (SMOLLM, GRANITE)]


@functools.cache
def _why_unavailable(repo, name):
    if isinstance(huggingface_hub.try_to_load_from_cache(repo, name), str):
        return None
    try:
        huggingface_hub.hf_hub_download(repo, name)
    except OSError as error:  # the hub client's errors for a missing network and for a refusal are among these
        return type(error).__name__
    return None


def require(repo=SMOLLM, name=_WEIGHTS):
    if reason := _why_unavailable(repo, name):
        pytest.skip(f"needs {name} of {repo} from the hub ({reason})")


def names_weights(repo=SMOLLM, name=_WEIGHTS):
    """Given a marker's arguments."""
    return name == _WEIGHTS
