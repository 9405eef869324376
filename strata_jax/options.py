"""Every choice that a user can make, with its default, its check and its help. The flags are made from these."""

import os
from dataclasses import dataclass
from typing import Any

from strata_jax.errors import StrataError
from strata_jax.option_checks import (
    ANYTHING,
    DEVICE,
    PATH,
    SIZE,
    SWITCH,
    TEXT,
    TOKENS,
    Options,
    auto_or,
    comma_separated,
    either,
    mapping,
    one_of,
    option,
    real,
    repeated,
    such_that,
    whole,
    word_or,
)
from strata_jax.option_checks import flag_name as flag_name

MOST_BIASES = 1024


def is_proposer(value: Any) -> bool:
    return hasattr(value, "start") and hasattr(value, "propose")


def _is_drafter(value: Any) -> bool:
    return not isinstance(value, type) if is_proposer(value) else callable(value)


def _is_policy(value: Any) -> bool:
    return all(hasattr(value, method) for method in ("start", "observe", "priority")) and not isinstance(value, type)


_OWN_POLICY = such_that(_is_policy, "an object with start, observe and priority")
_NAMED_POLICY = one_of("auto", "ema", "lfru", "lru")
_POLICY = either(f"{_NAMED_POLICY.wanted}, or {_OWN_POLICY.wanted}", _OWN_POLICY, _NAMED_POLICY)
_STOP_STRINGS = repeated(such_that(lambda each: isinstance(each, str) and each != "", "strings that are not empty"))
_BIASES = mapping(
    f'up to {MOST_BIASES} token ids, each with a number from -100 to 100, as in {{"42": -5}}',
    keys=whole(0),
    values=real(-100, 100),
    most=MOST_BIASES,
)


@dataclass(frozen=True)
class LoadOptions(Options):
    """The keywords of `Engine.load`."""

    quantize: str = option(
        "none", one_of("none", "q8_0", "q4_0"), "Quantise a Hugging Face model at load: q8_0, q4_0 or none."
    )
    lora: Any = option(None, PATH, "A LoRA adapter: a folder in PEFT's layout.")
    mmproj: Any = option(None, PATH, "The picture encoder's GGUF; none for no pictures. Default: the model's own.")
    image_max_tokens: int = option(
        2048, whole(4, 16384), "Larger pictures are scaled down to this many tokens, each of 32 x 32 pixels."
    )
    max_context: int | str = option(
        "auto", auto_or(TOKENS), "Tokens that a sequence can hold, such as 32768 or 128k. auto: as many as fit."
    )
    kv: str = option("bf16", one_of("f32", "bf16", "int8"), "Type of the K/V cache: f32, bf16 or int8.")
    prefill: int | str = option(
        "auto", auto_or(whole(8, 16384)), "Tokens in a prompt chunk. auto: the most that fit, up to 4096."
    )
    invariant: bool = option(
        True,
        SWITCH,
        "Give a position the same bits in a prompt as in decoding. Off, prompts are quicker and round otherwise.",
    )
    kernels: str = option(
        "auto",
        one_of("auto", "reference", "interpret"),
        "auto: Pallas where it runs. reference: jax.numpy. interpret: the kernels, slowly, on a CPU.",
    )
    compilation_cache: Any = option(
        "auto", PATH, "Folder for compiled programs, or off. auto: strata-jax in the user's cache folder."
    )
    mtp: Any = option(
        None, PATH, "A draft head: a sidecar GGUF or Strata's directory; none for no head. Default: the model's own."
    )
    mtp_joint_norm: bool = option(
        False, SWITCH, "qwen4exp: the draft head takes one norm over all streams, as vLLM and Strata do."
    )
    draft_vocab: Any = option(None, PATH, "A file of token ids: the only ones that the head drafts.")
    draft_shortlist: bool = option(True, SWITCH, "Let the head score only the likeliest part of a large vocabulary.")
    draft_head_type: str | None = option(None, TEXT, "Requantise the draft head's output rows, for example to q4_0.")
    spec: int = option(4, whole(0, 8), "Rows in a verify window: the current token and up to spec - 1 drafts.")
    spec_min_p: float = option(0.0, real(0, 1), "Keep drafts up to the first whose own probability is under this.")
    spec_adapt: bool | None = option(
        None, SWITCH, "Verify only the drafts that are worth their rows. Default: on with an expert cache on a GPU."
    )
    suffix_draft: int = option(3, whole(0, 32), "Draft from an earlier repeat of this many tokens or more; 0 is off.")
    draft_chain_batch: bool = option(True, SWITCH, "Run all draft steps in one scan. Off, the host waits for each.")
    draft_prefill_parallel: bool = option(
        False, SWITCH, "Let the drafter's prompt fill overlap the main device's next chunk."
    )
    cpu_devices: int | None = option(None, whole(1, 64), "Make this many CPU devices.")
    main_device: int | str | None = option(None, DEVICE, "The model's device: 1, gpu:1 or cpu:0. Default: the first.")
    draft_device: int | str | None = option(
        None, DEVICE, "The draft head's device. Default: with the model's last layer."
    )
    auto_roles: bool = option(False, SWITCH, "The model on device 0 and the draft head on the best other one.")
    layer_split: Any = option(
        None,
        word_or(["auto", "none"], comma_separated(whole(1))),
        "The first layer of each later stage, such as 16,32; auto; or none. "
        "Default: auto if experts do not fit one card and there is another of its kind.",
    )
    split_device: Any = option(
        None, comma_separated(DEVICE), "The devices of the later stages. Default: the next ones."
    )
    device_processes: str = option(
        "auto",
        one_of("auto", "always", "never"),
        "Worker processes. auto: for each card of another architecture. always: for the drafter and later stages. "
        "never: refuse such cards.",
    )
    expert_cache: int | str = option(
        "auto",
        auto_or(whole(0)),
        "Expert slots on each stage's device. auto: all experts if they fit, else as many as do.",
    )
    expert_policy: Any = option(
        "auto",
        _POLICY,
        "Which expert a full cache evicts: ema, lfru or lru. auto: ema.",
    )
    expert_profile: Any = option(None, PATH, "A saved order of experts that fills the cache at start.")
    expert_dir: Any = option(
        None, PATH, "Folder for the experts' prepared copy, where RAM cannot hold them. Default: beside the model."
    )
    vram_limit: Any = option(
        None, comma_separated(SIZE), "Use no more than this of a device, such as 12GiB; or one value for each device."
    )
    ram_limit: int | None = option(None, SIZE, "Use no more than this of host memory, such as 28GiB.")
    ngram_table: str = option(
        "auto", one_of("auto", "device", "host", "disk"), "Where the n-gram table lives: auto, device, host or disk."
    )
    batch: int = option(1, whole(1, 8), "Conversations decoded together.")
    batch_mtp: bool = option(False, SWITCH, "Every slot drafts. Otherwise only a request that is alone does.")
    reuse: bool = option(True, SWITCH, "Start a prompt from the longest snapshot that begins it.")
    reuse_memory: int | str = option(
        "auto", auto_or(SIZE), "Host memory for snapshots and their K/V. auto: up to half of what the model leaves."
    )
    reuse_dir: Any = option(None, PATH, "Also keep conversations in this folder, so that they outlast a restart.")
    reuse_disk: int | str = option(
        "auto", auto_or(SIZE), "The most that --reuse-dir holds. auto: half the disk's room, up to 32GiB."
    )

    def __post_init__(self) -> None:
        if self.reuse_dir is None and self.reuse_disk != "auto":
            raise StrataError("--reuse-disk needs a folder; name one with --reuse-dir")
        if self.reuse_dir is not None and not (self.reuse and os.fspath(self.reuse_dir)):
            raise StrataError("--reuse-dir needs a folder's name, and cannot go with --noreuse")


@dataclass(frozen=True)
class InspectOptions(Options):
    assume_gpus: Any = option(
        None,
        comma_separated(SIZE),
        "Plan for cards with this much free, such as 12GiB,24GiB, in place of this machine's.",
    )


@dataclass(frozen=True)
class GenerateOptions(Options):
    """The keywords of `Engine.generate` and its kin."""

    max_new_tokens: int = option(256, whole(0), "The most tokens to generate.")
    temperature: float = option(0.0, real(0, 100), "0 picks the likeliest token.")
    top_k: int = option(0, whole(0, 2**31 - 1), "Sample from this many of the likeliest tokens; 0 is all.")
    top_p: float = option(
        1.0, real(0, 1, above=True), "Sample from the likeliest tokens that together have this probability."
    )
    min_p: float = option(0.0, real(0, 1), "Drop tokens less likely than this share of the likeliest.")
    presence_penalty: float = option(0.0, real(-100, 100), "Taken off the logit of each token that the reply has used.")
    frequency_penalty: float = option(0.0, real(-100, 100), "Taken off once for each use in the reply.")
    repetition_penalty: float = option(
        1.0, real(0.01, 100), "Divides the logit of each token in the prompt or the reply."
    )
    logit_bias: Any = option(None, _BIASES, 'Added to these tokens\' logits, as in {"42": -5}.')
    seed: int = option(0, whole(-(2**63), 2**64 - 1), "Seed of the sampling noise.")
    stop: tuple[str, ...] = option((), _STOP_STRINGS, "End the reply before this text.")
    ignore_eos: bool = option(False, SWITCH, "Go on past end tokens.")
    logprobs: int = option(0, whole(0, 20), "Also report this many of the likeliest tokens at each position.")
    record: bool = option(False, SWITCH, "Keep each round's drafts and time, and the experts of every token.")
    time_drafts: bool = option(False, SWITCH, "Measure drafting time, at the price of two more waits a round.")
    json_schema: Any = option(
        None, such_that(lambda value: isinstance(value, dict), "a JSON schema"), "Constrain the reply to this schema."
    )
    drafter: Any = option(
        None,
        such_that(_is_drafter, "a function, or an object with start and propose"),
        "Your own drafts: a Python function of the ids so far, or a proposer that runs inside the step.",
    )


@dataclass(frozen=True)
class RequestOptions(GenerateOptions):
    """With the keywords that are no flags. The engine checks those, as it knows the model's points."""

    adapter: bool = option(True, SWITCH, "Whether the loaded LoRA adapter is applied.")
    hooks: Any = option(None, ANYTHING, "Functions that change the activations at named points.")
    capture: Any = option(None, ANYTHING, "The points whose activations the result is to keep.")
