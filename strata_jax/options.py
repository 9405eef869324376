"""Every choice that a user can make, with its default, its check and its help. The flags are made from these."""

import dataclasses
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from strata_jax.errors import StrataError

MOST_BIASES = 1024

type Check = Callable[[Any], Any]  # returns the value in its one form, or raises ValueError with what is wanted


def flag_name(option: str) -> str:
    return "--max-new" if option == "max_new_tokens" else "--" + option.replace("_", "-")


def _whole(low: int, high: float = math.inf) -> Check:
    def check(value: Any) -> int:
        text = isinstance(value, str) and re.fullmatch(r"\s*-?\d{1,30}\s*", value)
        whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if not (text or whole) or not low <= int(value) <= high:
            raise ValueError(f"a whole number from {low}" + (f" to {high}" if high < math.inf else " up"))
        return int(value)

    return check


def _real(low: float, high: float, *, above: bool = False) -> Check:
    def check(value: Any) -> float:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not low <= number <= high or (above and number == low):
            raise ValueError(f"a number {'above' if above else 'from'} {low:g} and up to {high:g}")
        return number

    return check


def _such_that(holds: Callable[[Any], bool], wanted: str) -> Check:
    def check(value: Any) -> Any:
        if not holds(value):
            raise ValueError(wanted)
        return value

    return check


def _one_of(*choices: str) -> Check:
    return lambda value: _such_that(choices.__contains__, "one of " + ", ".join(choices))(str(value).lower())


def _auto_or(check: Check) -> Check:
    def either(value: Any) -> Any:
        try:
            return value if isinstance(value, str) and value == "auto" else check(value)
        except ValueError as error:
            raise ValueError(f"auto or {error}") from error

    return either


def _list_of(check: Check) -> Check:
    def each(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = value.split(",")
        return tuple(map(check, value if isinstance(value, Sequence) and value else [value]))

    return each


def _size(value: Any) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|b)?\s*", str(value), re.IGNORECASE)
    if not match:
        raise ValueError("a size such as 12GiB or 500MB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower()))


def _tokens(value: Any) -> int:
    in_kibi = isinstance(value, str) and re.fullmatch(r"\s*(\d{1,20})\s*k\s*", value, re.IGNORECASE)
    try:
        return _whole(2)(1024 * int(in_kibi[1]) if in_kibi else value)
    except ValueError as error:
        raise ValueError(f"{error}, or thousands as in 128k, which is 131072") from error


def _layer_split(value: Any) -> Any:
    if isinstance(value, str) and value in ("auto", "none"):
        return value
    try:
        return _list_of(_whole(1))(value)
    except ValueError as error:
        raise ValueError(f"auto, none or {error}") from error


def _stop_strings(value: Any) -> tuple[str, ...]:
    strings = value if isinstance(value, list | tuple) else [value]
    return tuple(
        map(_such_that(lambda each: isinstance(each, str) and each != "", "strings that are not empty"), strings)
    )


def _biases(value: Any) -> dict[int, float]:
    try:
        given = json.loads(value) if isinstance(value, str) else value
        if isinstance(given, Mapping) and len(given) <= MOST_BIASES:
            return {_whole(0)(token): _real(-100, 100)(bias) for token, bias in given.items()}
    except (ValueError, RecursionError):
        pass
    raise ValueError(f'up to {MOST_BIASES} token ids, each with a number from -100 to 100, as in {{"42": -5}}')


def _policy(value: Any) -> Any:
    if all(hasattr(value, method) for method in ("start", "observe", "priority")) and not isinstance(value, type):
        return value
    try:
        return _one_of("auto", "ema", "lfru", "lru")(value)
    except ValueError as error:
        raise ValueError(f"{error}, or an object with start, observe and priority") from error


def is_proposer(value: Any) -> bool:
    return hasattr(value, "start") and hasattr(value, "propose")


def _is_drafter(value: Any) -> bool:
    return not isinstance(value, type) if is_proposer(value) else callable(value)


_switch = _such_that(lambda value: value in (True, False), "true or false")
_path = _such_that(lambda value: isinstance(value, str | os.PathLike), "a path")
_device = _such_that(lambda value: isinstance(value, str | numbers.Integral), "a device such as 1, gpu:1 or cpu:0")


def _option(default: Any, check: Check, text: str) -> Any:
    return dataclasses.field(default=default, metadata={"check": check, "help": text})


@dataclass(frozen=True)
class _Checked:
    @classmethod
    def of[T: _Checked](cls: type[T], **given: Any) -> T:
        """Check the values given. None stands for the default."""
        fields, values = {field.name: field for field in dataclasses.fields(cls)}, {}
        for name, value in given.items():
            if name not in fields:
                raise StrataError(f"unknown option {name!r}; the options are {', '.join(fields)}")
            try:
                values[name] = fields[name].default if value is None else fields[name].metadata["check"](value)
            except ValueError as error:
                raise StrataError(f"{name} ({flag_name(name)}) must be {error}, not {value!r:.80}") from error
        return cls(**values)


@dataclass(frozen=True)
class LoadOptions(_Checked):
    """The keywords of `Engine.load`."""

    quantize: str = _option(
        "none", _one_of("none", "q8_0", "q4_0"), "Quantise a Hugging Face model at load: q8_0, q4_0 or none."
    )
    lora: Any = _option(None, _path, "A LoRA adapter: a folder in PEFT's layout.")
    mmproj: Any = _option(None, _path, "The picture encoder's GGUF; none for no pictures. Default: the model's own.")
    image_max_tokens: int = _option(
        2048, _whole(4, 16384), "Larger pictures are scaled down to this many tokens, each of 32 x 32 pixels."
    )
    max_context: int | str = _option(
        "auto", _auto_or(_tokens), "Tokens that a sequence can hold, such as 32768 or 128k. auto: as many as fit."
    )
    kv: str = _option("bf16", _one_of("f32", "bf16", "int8"), "Type of the K/V cache: f32, bf16 or int8.")
    prefill: int | str = _option(
        "auto", _auto_or(_whole(8, 16384)), "Tokens in a prompt chunk. auto: the most that fit, up to 4096."
    )
    invariant: bool = _option(
        True,
        _switch,
        "Give a position the same bits in a prompt as in decoding. Off, prompts are quicker and round otherwise.",
    )
    kernels: str = _option(
        "auto",
        _one_of("auto", "reference", "interpret"),
        "auto: Pallas where it runs. reference: jax.numpy. interpret: the kernels, slowly, on a CPU.",
    )
    compilation_cache: Any = _option(
        "auto", _path, "Folder for compiled programs, or off. auto: strata-jax in the user's cache folder."
    )
    mtp: Any = _option(
        None, _path, "A draft head: a sidecar GGUF or Strata's directory; none for no head. Default: the model's own."
    )
    mtp_joint_norm: bool = _option(
        False, _switch, "qwen4exp: the draft head takes one norm over all streams, as vLLM and Strata do."
    )
    draft_vocab: Any = _option(None, _path, "A file of token ids: the only ones that the head drafts.")
    draft_head_type: str | None = _option(None, str, "Requantise the draft head's output rows, for example to q4_0.")
    spec: int = _option(4, _whole(0, 8), "Rows in a verify window: the current token and up to spec - 1 drafts.")
    spec_min_p: float = _option(0.0, _real(0, 1), "Keep drafts up to the first whose own probability is under this.")
    spec_adapt: bool | None = _option(
        None, _switch, "Verify only the drafts that are worth their rows. Default: on with an expert cache on a GPU."
    )
    suffix_draft: int = _option(3, _whole(0, 32), "Draft from an earlier repeat of this many tokens or more; 0 is off.")
    draft_chain_batch: bool = _option(True, _switch, "Run all draft steps in one scan. Off, the host waits for each.")
    draft_prefill_parallel: bool = _option(
        False, _switch, "Let the drafter's prompt fill overlap the main device's next chunk."
    )
    cpu_devices: int | None = _option(None, _whole(1, 64), "Make this many CPU devices.")
    main_device: int | str | None = _option(None, _device, "The model's device: 1, gpu:1 or cpu:0. Default: the first.")
    draft_device: int | str | None = _option(
        None, _device, "The draft head's device. Default: with the model's last layer."
    )
    auto_roles: bool = _option(False, _switch, "The model on device 0 and the draft head on the best other one.")
    layer_split: Any = _option(
        None,
        _layer_split,
        "The first layer of each later stage, such as 16,32; auto; or none. "
        "Default: auto if experts do not fit one card and there is another of its kind.",
    )
    split_device: Any = _option(None, _list_of(_device), "The devices of the later stages. Default: the next ones.")
    device_processes: str = _option(
        "auto",
        _one_of("auto", "always", "never"),
        "Worker processes. auto: for each card of another architecture. always: for the drafter and later stages. "
        "never: refuse such cards.",
    )
    expert_cache: int | str = _option(
        "auto",
        _auto_or(_whole(0)),
        "Expert slots on each stage's device. auto: all experts if they fit, else as many as do.",
    )
    expert_policy: Any = _option(
        "auto",
        _policy,
        "Which expert a full cache evicts: ema, lfru or lru. auto: ema.",
    )
    expert_profile: Any = _option(None, _path, "A saved order of experts that fills the cache at start.")
    expert_dir: Any = _option(
        None, _path, "Folder for the experts' prepared copy, where RAM cannot hold them. Default: beside the model."
    )
    vram_limit: Any = _option(
        None, _list_of(_size), "Use no more than this of a device, such as 12GiB; or one value for each device."
    )
    ram_limit: int | None = _option(None, _size, "Use no more than this of host memory, such as 28GiB.")
    ngram_table: str = _option(
        "auto", _one_of("auto", "device", "host", "disk"), "Where the n-gram table lives: auto, device, host or disk."
    )
    batch: int = _option(1, _whole(1, 8), "Conversations decoded together.")
    batch_mtp: bool = _option(False, _switch, "Every slot drafts. Otherwise only a request that is alone does.")
    reuse: bool = _option(True, _switch, "Start a prompt from the longest snapshot that begins it.")
    reuse_memory: int | str = _option(
        "auto", _auto_or(_size), "Host memory for snapshots and their K/V. auto: up to half of what the model leaves."
    )
    reuse_dir: Any = _option(None, _path, "Also keep conversations in this folder, so that they outlast a restart.")
    reuse_disk: int | str = _option(
        "auto", _auto_or(_size), "The most that --reuse-dir holds. auto: half the disk's room, up to 32GiB."
    )

    def __post_init__(self) -> None:
        if self.reuse_dir is None and self.reuse_disk != "auto":
            raise StrataError("--reuse-disk needs a folder; name one with --reuse-dir")
        if self.reuse_dir is not None and not (self.reuse and os.fspath(self.reuse_dir)):
            raise StrataError("--reuse-dir needs a folder's name, and cannot go with --noreuse")


@dataclass(frozen=True)
class InspectOptions(_Checked):
    assume_gpus: Any = _option(
        None, _list_of(_size), "Plan for cards with this much free, such as 12GiB,24GiB, in place of this machine's."
    )


@dataclass(frozen=True)
class GenerateOptions(_Checked):
    """The keywords of `Engine.generate` and its kin."""

    max_new_tokens: int = _option(256, _whole(0), "The most tokens to generate.")
    temperature: float = _option(0.0, _real(0, 100), "0 picks the likeliest token.")
    top_k: int = _option(0, _whole(0, 2**31 - 1), "Sample from this many of the likeliest tokens; 0 is all.")
    top_p: float = _option(
        1.0, _real(0, 1, above=True), "Sample from the likeliest tokens that together have this probability."
    )
    min_p: float = _option(0.0, _real(0, 1), "Drop tokens less likely than this share of the likeliest.")
    presence_penalty: float = _option(
        0.0, _real(-100, 100), "Taken off the logit of each token that the reply has used."
    )
    frequency_penalty: float = _option(0.0, _real(-100, 100), "Taken off once for each use in the reply.")
    repetition_penalty: float = _option(
        1.0, _real(0.01, 100), "Divides the logit of each token in the prompt or the reply."
    )
    logit_bias: Any = _option(None, _biases, 'Added to these tokens\' logits, as in {"42": -5}.')
    seed: int = _option(0, _whole(-(2**63), 2**64 - 1), "Seed of the sampling noise.")
    stop: tuple[str, ...] = _option((), _stop_strings, "End the reply before this text.")
    ignore_eos: bool = _option(False, _switch, "Go on past end tokens.")
    logprobs: int = _option(0, _whole(0, 20), "Also report this many of the likeliest tokens at each position.")
    record: bool = _option(False, _switch, "Keep each round's drafts and time, and the experts of every token.")
    time_drafts: bool = _option(False, _switch, "Measure drafting time, at the price of two more waits a round.")
    json_schema: Any = _option(
        None, _such_that(lambda value: isinstance(value, dict), "a JSON schema"), "Constrain the reply to this schema."
    )
    drafter: Any = _option(
        None,
        _such_that(_is_drafter, "a function, or an object with start and propose"),
        "Your own drafts: a Python function of the ids so far, or a proposer that runs inside the step.",
    )


@dataclass(frozen=True)
class RequestOptions(GenerateOptions):
    """With the keywords that are no flags. The engine checks those, as it knows the model's points."""

    adapter: bool = _option(True, _switch, "Whether the loaded LoRA adapter is applied.")
    hooks: Any = _option(None, lambda value: value, "Functions that change the activations at named points.")
    capture: Any = _option(None, lambda value: value, "The points whose activations the result is to keep.")
