"""Mistakes, Ctrl-C and closed pipes."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from strata_jax.engine import loading


@pytest.fixture(autouse=True)
def nothing_loads(monkeypatch):
    monkeypatch.setattr(loading, "build_runner", lambda *_: pytest.fail("the refusal came after loading"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run", "not a command"),
        ("generate --prompt hi", "needs --model"),
        ("generate M", "exactly one of"),
        ("generate M --prompt a --prompt-ids 1", "exactly one of"),
        ("generate M --prompt hello there", "'there' follows no flag"),
        ("generate M --prompt", "--prompt needs a value"),
        ("generate M --prompt --json", "--prompt needs a value"),
        ("generate M --prompt=", "is empty"),
        ("generate M --prompt a --temprature 1", "did you mean --temperature"),
        ("generate M --prompt a --port 1", "a flag of serve, not of generate"),
        ("generate M --prompt a --spec 9", "from 0 to 8"),
        ("generate M --prompt a --max-new many", "whole number"),
        ("generate M --prompt a --json=maybe", "maybe"),
        ("generate M --prompt a --noreuse=1", "reuse"),
        ("generate M --prompt a --raw --system b", "need the chat template"),
        ("generate M --prompt a --logprobs 2", "only with --json"),
        ("generate M --prompt a --json-schema {", "--json-schema must be JSON"),
        ("generate M --prompt a --main-device 7", "no such device"),
        ("generate M --prompt a --save-expert-profile absent/file", "a folder that exists"),
        ("generate M --prompt a --save-expert-profile file", "add --expert-cache"),
        ("generate M --prompt-ids 1,x", "'x' is not a token id"),
        ("generate M --prompt-ids 1,1024", "ids 0 to 1023"),
        ("generate M --prompt 123456789 --raw --max-context 8", "9 tokens, past the context of 8"),
        ("generate M --prompt-file absent.txt", "absent.txt"),
        ("chat --model ./absent.gguf", "no such file"),
        ("chat M --json", "not of chat"),
        ("inspect M --expert-cache 1", "minimum of 16"),
        ("inspect M --vram-limit 1kB", "does not fit"),
        ("devices M", "not of devices"),
        ("serve M --port 70000", "65535"),
        ("serve M --api-key=", "--api-key"),
        ("serve M --top-p 2", "--top-p"),
    ],
)
def test_a_mistake_is_one_message(run, model, tmp_path, monkeypatch, line, cause):
    monkeypatch.chdir(tmp_path)
    status, out, err = run(*(f"--model={model}" if word == "M" else word for word in line.split()))
    assert (status, out) == (2, "")
    assert err.startswith("strata-jax: ")
    assert cause in err.splitlines()[0]


def test_a_port_in_use(run, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = run("serve", "--model", model, "--port", taken.getsockname()[1])
    assert status == 2
    assert "in use" in err


def test_serve_names_the_missing_extra(run, model, monkeypatch):
    monkeypatch.delitem(sys.modules, "strata_jax.server.running", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    status, _, err = run("serve", "--model", model, "--port", 0)
    assert status == 2
    assert "strata-jax[server]" in err


def test_headers_need_neither_jax_nor_the_server(model):
    blocked = "import sys; sys.modules.update(jax=None, fastapi=None); import strata_jax.__main__"
    done = subprocess.run([sys.executable, "-c", blocked, "inspect", "--model", model], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "qwen35moe" in done.stdout


def test_a_closed_pipe():
    read, write = os.pipe()
    os.close(read)
    with open(write) as closed:
        done = subprocess.run([sys.executable, "-m", "strata_jax", "--help"], stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c(model, tmp_path):
    os.mkfifo(prompt := tmp_path / "prompt")
    # A background job starts with SIGINT ignored.
    start = "import signal as s; s.signal(s.SIGINT, s.default_int_handler); import strata_jax.__main__"
    command = [sys.executable, "-c", start, "generate", "--model", model, "--prompt-file", prompt]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process, prompt.open("w"):  # once the command reads it
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1].strip(), process.returncode) == (b"", 130)
