"""Takes the real Claude Code, Codex and OpenCode through sessions with a scripted model. Exits with 1 if one fails.

    python -m experiments.agent_sessions [--claude PATH] [--codex PATH] [--opencode PATH] [--sessions told,slow]

told      The model reads long files until the agent, which knows the context's length, compacts its history.
overflow  The same, but the agent believes in a longer context, so only the server's refusal tells it. Codex
          ends its turn at that. So it is told the length, and parallel calls take it past that in one step.
slow      A prompt takes three times the agent's idle timeout.
control   The same without the server's idle events. The agent must give up, or `slow` has shown nothing.

Each agent gets an empty home folder, and runs nothing but `cat` on one file there.
"""

import contextlib
import json
import logging
import os
import random
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from absl import flags

from experiments.scripted_server import ScriptedEngine, serving
from strata_jax.checkpoint import open_checkpoint
from strata_jax.checkpoint.vocabulary import Vocabulary
from strata_jax.errors import StrataError
from strata_jax.runners.command_line import Command
from strata_jax.server import exchange, request_log

SESSIONS = ("told", "overflow", "slow", "control")

_CONTEXT, _BELIEVED_CONTEXT = 100_000, 1_000_000
_IDLE_SECONDS = 10
_MOST_REQUESTS = 100
_MANY_CALLS = 28
_PATIENCE_SECONDS = 600
_TASK, _SUMMARY, _ANSWER = "Read notes.txt again and again.", "SUMMARY-OF-THE-WORK", "FINAL-ANSWER"


class Settings(NamedTuple):
    port: int
    home: Path
    context: int
    idle_ms: int


class Launch(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


def _claude(settings: Settings) -> Launch:
    environment = {
        "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{settings.port}",
        "ANTHROPIC_AUTH_TOKEN": "none",
        "ANTHROPIC_MODEL": "local",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(settings.context),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(settings.idle_ms),
        "CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS": str(settings.idle_ms),
        "CLAUDE_CODE_MAX_RETRIES": "0",
    }
    return Launch(["-p", _TASK, "--allowedTools", "Bash(cat:*)"], environment)


def _codex(settings: Settings) -> Launch:
    (settings.home / ".codex").mkdir()
    (settings.home / ".codex" / "config.toml").write_text(f"""
model = "local"
model_provider = "strata"
model_context_window = {settings.context}
web_search = "disabled"
sandbox_mode = "danger-full-access"  # its sandbox does not start in every container
check_for_update_on_startup = false
analytics.enabled = false

[model_providers.strata]
name = "strata-jax"
base_url = "http://127.0.0.1:{settings.port}/v1"
wire_api = "responses"
stream_idle_timeout_ms = {settings.idle_ms}
stream_max_retries = 0
""")
    return Launch(["exec", "--skip-git-repo-check", _TASK], {})


def _opencode(settings: Settings) -> Launch:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {
            "baseURL": f"http://127.0.0.1:{settings.port}/v1",
            "apiKey": "none",
            "chunkTimeout": settings.idle_ms,
        },
        "models": {"local": {"limit": {"context": settings.context, "output": 32768}}},
    }
    (settings.home / "opencode.json").write_text(
        json.dumps({"model": "strata/local", "provider": {"strata": provider}})
    )
    offline = ["OPENCODE_DISABLE_AUTOUPDATE", "OPENCODE_DISABLE_MODELS_FETCH", "OPENCODE_DISABLE_DEFAULT_PLUGINS"]
    return Launch(["run", _TASK], dict.fromkeys(offline, "1") | {"npm_config_offline": "true"})


class Agent(NamedTuple):
    launch: Callable[[Settings], Launch]
    shell_tool: str
    command_key: str
    compacts_when_refused: bool = True


AGENTS = {
    "claude": Agent(_claude, "Bash", "command"),
    "codex": Agent(_codex, "exec_command", "cmd", compacts_when_refused=False),
    "opencode": Agent(_opencode, "bash", "command"),
}


class Model:
    """Reads the file until its history has been replaced by its summary, or with `once`, one time."""

    def __init__(self, agent: Agent, *, once: bool, calls_at_once: int) -> None:
        self._agent, self._once, self._calls_at_once = agent, once, calls_at_once
        self.requests = self.calls = self.summaries = 0

    def __call__(self, prompt: str) -> str:
        self.requests += 1
        return ("Hm.\n</think>\n\n" if prompt.endswith("<think>\n") else "") + self._answer(prompt)

    def _answer(self, prompt: str) -> str:
        last_turn = prompt.rpartition("<|im_start|>user\n")[2]
        if _SUMMARY in prompt or (self._once and "</tool_response>" in prompt):
            return _ANSWER
        if self.calls and re.search(r"(?i)\bsummar(y|ize)", last_turn):
            self.summaries += 1
            return f"<summary>{_SUMMARY}</summary>"
        if f'"name": "{self._agent.shell_tool}"' not in prompt or self.requests > _MOST_REQUESTS:
            return "A title"
        return "\n".join(self._call() for _ in range(self._calls_at_once))

    def _call(self) -> str:
        self.calls += 1
        command = f"cat notes.txt # {self.calls}"  # agents stop a model that repeats one call
        arguments = f"<parameter={self._agent.command_key}>\n{command}\n</parameter>\n"
        return f"<tool_call>\n<function={self._agent.shell_tool}>\n{arguments}</function>\n</tool_call>"


class _Statuses(logging.Handler):
    """The server's own log, for requests that it did not answer with 200."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if re.match(r"POST \S+ (?!200)", line := record.getMessage()):
            self.lines.append(line)

    def count(self, pattern: str) -> int:
        return sum(bool(re.search(pattern, line)) for line in self.lines)


def _notes() -> str:
    words = ["river", "stone", "window", "garden", "letter", "market", "winter", "bridge"]
    rng = random.Random(0)
    return "\n".join(" ".join(rng.choices(words, k=12)) for _ in range(300))


def _output(program: str, launch: Launch, home: Path, seconds: float) -> str:
    try:
        output = subprocess.run(
            [program, *launch.arguments],
            cwd=home,
            env={"HOME": str(home), "PATH": os.environ["PATH"], "SHELL": "/bin/bash", **launch.environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
        ).stdout
    except subprocess.TimeoutExpired as expired:
        output = expired.stdout or b""
    return output.decode(errors="replace")


def session(name: str, program: str, kind: str, vocabulary: Vocabulary) -> bool:
    agent, is_slow = AGENTS[name], kind in ("slow", "control")
    is_misled = kind == "overflow" and agent.compacts_when_refused
    model = Model(agent, once=is_slow, calls_at_once=_MANY_CALLS if kind == "overflow" and not is_misled else 1)
    engine, statuses = ScriptedEngine(vocabulary, model, _CONTEXT), _Statuses()
    engine.prompt_seconds = 3 * _IDLE_SECONDS * is_slow
    with contextlib.ExitStack() as stack:
        request_log.logger.addHandler(statuses)
        stack.callback(request_log.logger.removeHandler, statuses)
        if kind == "control":
            stack.enter_context(mock.patch.object(exchange, "_HEARTBEAT_SECONDS", _PATIENCE_SECONDS))
        home, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), stack.enter_context(serving(engine))
        (home / "notes.txt").write_text(_notes())
        launch = agent.launch(Settings(port, home, _BELIEVED_CONTEXT if is_misled else _CONTEXT, 1000 * _IDLE_SECONDS))
        output = _output(program, launch, home, 8 * _IDLE_SECONDS if kind == "control" else _PATIENCE_SECONDS)
    waits = map(float, re.findall(r" 499 in ([\d.]+)", " ".join(statuses.lines)))
    given_up = sum(abs(seconds - _IDLE_SECONDS) < _IDLE_SECONDS / 2 for seconds in waits)
    refusals, answered = statuses.count("maximum context length"), _ANSWER in output
    passed = {
        "told": answered and model.summaries > 0,
        "overflow": answered and model.summaries > 0 and refusals > 0,
        "slow": answered and not statuses.lines,
        "control": given_up > 0,
    }[kind]
    counts = f"{model.calls} calls, {refusals} prompts too long, {model.summaries} summaries"
    print(f"{'ok  ' if passed else 'FAIL'} {name} {kind}: {f'{given_up} streams given up' if is_slow else counts}")
    if not passed:
        print("\n".join([*statuses.lines[-10:], output[-2000:]]))
    return passed


def main(_: Sequence[str]) -> bool:
    given = flags.FLAGS
    if not set(given.sessions) <= set(SESSIONS):
        raise StrataError(f"--sessions takes {', '.join(SESSIONS)}")
    logging.getLogger("strata_jax").setLevel(logging.ERROR)
    request_log.logger.setLevel(logging.INFO)
    request_log.logger.propagate = False
    vocabulary, outcomes = open_checkpoint(given.tokenizer, mtp="none").vocabulary, []
    for name in AGENTS:
        if program := given[name].value:
            version = subprocess.run([program, "--version"], capture_output=True, text=True, check=True).stdout
            print(name, version.strip(), flush=True)
            outcomes += [session(name, program, kind, vocabulary) for kind in given.sessions]
    if not outcomes:
        print("no agent was named, and none is on PATH")
    return bool(outcomes) and all(outcomes)


if __name__ == "__main__":  # flags are global, so importing this module defines none
    for each in AGENTS:
        flags.DEFINE_string(each, shutil.which(each), "The agent's program. Default: the one on PATH, if any.")
    flags.DEFINE_list("sessions", list(SESSIONS), "The sessions to run.")
    flags.DEFINE_string("tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct", "A model whose tokenizer counts tokens.")
    Command(__doc__, main).run_as_script()
