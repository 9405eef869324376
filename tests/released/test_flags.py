"""Every command takes each of its flags in every spelling, and keeps their defaults."""

import re

import pytest

from tests.released.options import ALIASES, COMMANDS, PROMPTS

CHOICES = {
    "quantize": ["q8_0", "q4_0", "none"],
    "kv": ["f32", "bf16", "int8"],
    "kernels": ["auto", "reference", "interpret"],
    "ngram_table": ["auto", "device", "host", "disk"],
    "layer_split": ["auto", "16"],
    "main_device": ["1", "gpu:1", "cpu:0"],
    "vram_limit": ["12GiB", "500MB", "1000000", "12GiB,8GiB"],
    "spec": ["0", "1", "8"],
}


def spellings(name, option):
    for written in {name, name.replace("_", "-"), ALIASES.get(name, name), ALIASES.get(name, name).replace("_", "-")}:
        if isinstance(option.default, bool):
            yield from ([f"--{written}"], [f"--no{written}"], [f"--no-{written}"], [f"--{written}=false"])
        else:
            yield from ([f"--{written}", option.example], [f"--{written}={option.example}"])
    if option.default is not None:
        yield [f"--{name}={option.default}"]
    yield from ([f"--{name}", choice] for choice in CHOICES.get(name, []))


def other_words(name, flag):
    """What else the command needs in order to get as far as opening its model."""
    needed = {"model": "--model=absent.gguf"}
    if name == "generate":
        needed |= {"json": "--json"} | ({} if flag in PROMPTS else {"prompt": "--prompt=Hello"})
    if name == "serve":
        needed |= {"port": "--port=0"}
    return [word for key, word in needed.items() if key != flag]


@pytest.mark.parametrize("name", ["generate", "chat", "serve", "inspect"])
def test_every_spelling_gets_as_far_as_the_model(command, tmp_path, name):
    (tmp_path / "ids.txt").write_text("1,2,3")
    refused = {}
    for flag, option in COMMANDS[name].items():
        if flag == "port":
            option = option._replace(default=None)  # the usual port may be someone else's
        for words in spellings(flag, option):
            outcome = command(name, *other_words(name, flag), *words)
            if outcome.status != 2 or "absent.gguf" not in outcome.err:
                refused[" ".join(map(str, words))] = outcome.err
    assert refused == {}


def test_every_spelling_of_devices(command):
    for flag, option in COMMANDS["devices"].items():
        for words in spellings(flag, option):
            assert command("devices", *words).status == 0


@pytest.mark.parametrize("name", COMMANDS)
def test_help_gives_each_flag_and_its_default(command, name):
    outcome = command(name, "--help")
    assert outcome.status == 0
    entries = re.findall(r"^ {1,4}--(?:\[no\])?([\w-]+)(.*(?:\n {5,}.*)*)", outcome.out, re.MULTILINE)
    described = {flag.replace("-", "_"): " ".join(text.split()) for flag, text in entries}
    assert described.keys() >= COMMANDS[name].keys()
    for flag, option in COMMANDS[name].items():
        if isinstance(option.default, bool):
            assert ("Default: on" in described[flag]) == option.default, flag
        elif option.default is not None:
            assert re.search(rf"Default: {re.escape(str(option.default))}\.?(\s|$)", described[flag]), flag
