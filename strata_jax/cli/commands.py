"""The commands, the flags that each takes, and their help."""

from collections.abc import Iterable
from typing import NamedTuple

from strata_jax.flag_parser import FLAGFILE_HELP, help_row
from strata_jax.flags import Flag, Kind, flags_of
from strata_jax.options import GenerateOptions, InspectOptions, LoadOptions
from strata_jax.server.options import DEFAULT_BATCH, ServerOptions


class Command(NamedTuple):
    summary: str
    usage: str
    groups: dict[str, Iterable[Flag]]

    @property
    def flags(self) -> dict[str, Flag]:
        return {flag.name: flag for group in self.groups.values() for flag in group}


class Runner(NamedTuple):
    """A command that defines its own flags and writes its own help."""

    summary: str
    module: str  # in strata_jax.runners


_GENERATE = flags_of(GenerateOptions)
_LOADING = list(flags_of(LoadOptions).values())
_FOR_ONE_REPLY = ("logit_bias", "logprobs", "record", "time_drafts", "json_schema")
_SAMPLING = {name: flag for name, flag in _GENERATE.items() if name not in (*_FOR_ONE_REPLY, "drafter")}
_UNTIL_FULL = _SAMPLING["max_new_tokens"]._replace(default="until the context is full")
_REQUEST_DEFAULTS = [
    _SAMPLING[name]._replace(default="the model's own" if name in ("temperature", "top_k", "top_p") else "")
    for name in _SAMPLING
    if name not in ("max_new_tokens", "stop", "ignore_eos", "seed")
]

_MODEL = Flag("model", "A GGUF (any shard), a Hugging Face folder, or owner/repo[:QUANT] on the hub.")
_JSON = Flag("json", "Print one JSON object.", Kind.SWITCH)
_SYSTEM = Flag("system", "A system message.")
_THINKING = Flag("thinking", "Whether the model reasons first, if its chat template has that switch.", Kind.SWITCH)
_RUNNING = [
    Flag("save_expert_profile", "At the end, write the experts in order of use to this file, for --expert-profile."),
    Flag("quiet", "Log only warnings and errors.", Kind.SWITCH),
]

COMMANDS = {
    "generate": Command(
        "Write one reply, then report speed and acceptance.",
        "--model M (--prompt TEXT | --prompt-file F | --prompt-ids 1,2,3)",
        {
            "Input": [
                _MODEL,
                Flag("prompt", "The user's message."),
                Flag("prompt_file", "A text file that holds the message."),
                Flag("image", "A picture to put before the message. May be repeated.", Kind.REPEATED),
                Flag("prompt_ids", "The whole prompt as token ids, such as 1,2,3."),
                Flag("prompt_ids_file", "A text file that holds such ids."),
                Flag("raw", "Continue the text as it is, without the chat template.", Kind.SWITCH),
                _SYSTEM,
                _THINKING,
            ],
            "Output": [
                _JSON,
                *(_GENERATE[name] for name in _FOR_ONE_REPLY if name != "json_schema"),
                Flag("json_schema", "Constrain the reply to a JSON schema: the schema itself, or a file."),
                Flag("profile", "Write a trace for XProf and Perfetto to this folder."),
                *_RUNNING,
            ],
            "Sampling": _SAMPLING.values(),
            "Loading": _LOADING,
        },
    ),
    "chat": Command(
        "Talk with a model. /image FILE adds a picture, /retry writes the last reply again, /reset starts over.",
        "--model M",
        {
            "Conversation": [_MODEL, _SYSTEM, _THINKING, *_RUNNING],
            "Sampling": (_SAMPLING | {"max_new_tokens": _UNTIL_FULL}).values(),
            "Loading": _LOADING,
        },
    ),
    "serve": Command(
        "Serve OpenAI's and Anthropic's interfaces, and a page to chat on.",
        "--model M [--host H] [--port P]",
        {
            "Server": [_MODEL, *flags_of(ServerOptions).values(), *_RUNNING],
            "Defaults for requests": [_UNTIL_FULL, *_REQUEST_DEFAULTS, _THINKING],
            "Chat template": [
                Flag("chat_template", "Another chat template: a Jinja file, or a JSON file of transformers'."),
                Flag("template_variables", "A JSON object of variables for the template. A request's own win."),
            ],
            "Loading": [
                flag._replace(default=str(DEFAULT_BATCH)) if flag.name == "batch" else flag for flag in _LOADING
            ],
        },
    ),
    "inspect": Command(
        "Show a model's geometry, types and sizes from its headers, and its memory plan without loading it.",
        "--model M [--plan]",
        {
            "Output": [
                _MODEL,
                Flag("plan", "Show the memory plan; any flag that affects it does too.", Kind.SWITCH),
                *flags_of(InspectOptions).values(),
                _JSON,
            ],
            "Loading": _LOADING,
        },
    ),
    "devices": Command(
        "Show what each device can do, and which can reach each other's memory.",
        "[--json]",
        {"Output": [_JSON, flags_of(LoadOptions)["cpu_devices"]]},
    ),
}

RUNNERS = {
    "train-head": Runner("Train a draft head for a model, from the model's own replies.", "train_draft_head"),
    "check": Runner("Compare a model's tokens and logits with llama.cpp's, and write a report.", "check_model"),
    "placement-test": Runner("Check on this machine that placement never changes a token.", "hetero_test"),
    "bench": Runner("Time prompts and decoding, on a model or on random weights of full size.", "bench"),
}


def overview() -> str:
    rows = "\n".join(help_row(name, command.summary, 18) for name, command in (COMMANDS | RUNNERS).items())
    return f"usage: strata-jax COMMAND [flags]\n\n{rows}\n\nstrata-jax COMMAND --help lists a command's flags."


def help_for(name: str) -> str:
    def described(flag: Flag) -> str:
        label = flag.shown.replace("--", "--[no]") if flag.default == "on" or flag is _THINKING else flag.shown
        default = f" Default: {flag.default}." if flag.default not in ("", "off") else ""
        return help_row(label if flag.kind is Kind.SWITCH else f"{label} X", flag.help + default)

    command = COMMANDS[name]
    groups = (f"{title}:\n" + "\n".join(map(described, flags)) for title, flags in command.groups.items())
    return "\n\n".join([f"usage: strata-jax {name} {command.usage} [flags]", command.summary, *groups, FLAGFILE_HELP])
