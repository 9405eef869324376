"""The real server over an engine that says what a script tells it, to test and time the server without a model."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from strata_jax import Engine, Finished, Result, Token
from strata_jax.checkpoint.vocabulary import Vocabulary
from strata_jax.engine.results import EndReason, Progress, Stats
from strata_jax.server import access
from strata_jax.server.options import ServerOptions
from strata_jax.server.running import Server
from strata_jax.text import ChatTemplate, Grammar, PictureLimits, Prompt, TextStream, Tokenizer

type Script = str | Callable[[str], str]  # the reply, or a function of the prompt's text that gives it

# Qwen's format. It refuses what Qwen's own templates refuse, and like them it shows no call's id.
TEMPLATE = Path(__file__).with_suffix(".jinja").read_text()


class ScriptedEngine:
    """Has as much of `Engine` as the server uses. The tokenizer, the template and any grammar are real."""

    name = "scripted"

    def __init__(
        self,
        vocabulary: Vocabulary,
        script: Script,
        max_context: int,
        template: str = TEMPLATE,
        picture_limits: PictureLimits | None = None,
    ) -> None:
        self.script = script
        self.prompt_seconds = 0.0  # in which nothing is heard of a request
        self.failure: str | None = None
        self.recommended_sampling: dict[str, Any] = {}
        self.tokenizer = Tokenizer(vocabulary)
        self.template = ChatTemplate(vocabulary, self.tokenizer, picture_limits).with_source(template)
        added = [*self.tokenizer.control_tokens.values(), *self.tokenizer.user_defined_tokens.values()]
        self.config = SimpleNamespace(vocab=max(len(vocabulary.tokens), max(added) + 1, 1 << 16))
        self.plan = SimpleNamespace(max_context=max_context, uses=[])

    def stats(self) -> Stats:
        return Stats(
            waiting=0,
            running=0,
            slots=2,
            prefix_cache_bytes=0,
            expert_hits=0,
            expert_misses=0,
            expert_bytes_moved=0,
            failure=self.failure,
        )

    def encode(self, ids: list[int]) -> list[int]:
        return ids

    def submit(self, prompt: Prompt | list[int], **request: Any) -> SimpleNamespace:
        ids, cancelled = prompt.ids if isinstance(prompt, Prompt) else prompt, threading.Event()
        threading.Thread(target=self._reply, args=[list(ids), cancelled], kwargs=request, daemon=True).start()
        return SimpleNamespace(cancel=cancelled.set)

    def _text_for(self, prompt: list[int]) -> str:
        script = self.script
        return script if isinstance(script, str) else script("".join(map(self.tokenizer.token_text, prompt)))

    def _reply(
        self,
        prompt: list[int],
        cancelled: threading.Event,
        *,
        on_event: Callable[[Token | Finished], None],
        on_progress: Callable[[Progress], None],
        grammar: Grammar | None,
        max_new_tokens: int,
        **_: Any,
    ) -> None:
        result, room = Result(prompt_tokens=len(prompt)), min(max_new_tokens, self.plan.max_context - len(prompt))

        def speak() -> EndReason:
            on_progress(Progress(0, len(prompt), 0))
            text = TextStream(self.tokenizer)
            reply = self.template.encode_reply(self._text_for(prompt))
            cancelled.wait(self.prompt_seconds)
            for id in reply[:room]:
                if cancelled.is_set():
                    return "cancelled"
                if grammar:
                    grammar.advance(id)  # which raises if the script breaks it
                result.tokens.append(id)
                on_event(Token(id, text.push(id), 0.0, []))
            return "length" if len(reply) >= room else "eos"

        try:
            end = Finished(speak(), result)
        except Exception as error:
            end = Finished("error", result, error)
        result.finish_reason = "stop" if end.reason == "eos" else end.reason
        on_event(end)


@contextlib.contextmanager
def serving(engine: ScriptedEngine, **given: Any) -> Iterator[int]:
    """On loopback, in a thread. Gives the port."""
    options = ServerOptions.of(port=0, **given)
    server = Server(cast(Engine, engine), options, {}, {})
    with access.listen(options) as listener:
        thread = threading.Thread(target=server.serve_on, args=[listener], daemon=True)
        port = listener.getsockname()[1]
        thread.start()
        try:
            while not server.started and thread.is_alive():
                time.sleep(0.01)
            yield port
        finally:
            server.should_exit = True
            thread.join()
