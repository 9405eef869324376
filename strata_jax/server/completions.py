"""/v1/completions."""

import functools
from collections.abc import Sequence
from typing import Any

from strata_jax import Engine, Token
from strata_jax.server.errors import ApiError
from strata_jax.server.replies import Choice, Json, Reply, Served, finite
from strata_jax.server.requests import CompletionRequest
from strata_jax.server.tickets import Submit
from strata_jax.text import TextStream, Tokenizer

_DEFAULT_LENGTH = 16  # OpenAI's
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

type Prompt = str | list[int]


def _echoed(tokenizer: Tokenizer, prompt: Prompt, ids: list[int]) -> list[str]:
    """Each token's share of the prompt's text. Unlike in a reply, control tokens are spelled out."""
    stream = TextStream(tokenizer)
    pieces = [stream.push(id) if tokenizer.token_bytes(id) else tokenizer.token_text(id) for id in ids]
    pieces[-1] += stream.finish()
    if isinstance(prompt, str) and not tokenizer.token_bytes(ids[0]) and not prompt.startswith(pieces[0]):
        pieces[0] = ""  # the tokenizer's own BOS
    return pieces


class TextChoice(Choice):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, generation: Submit, request: CompletionRequest, engine: Engine, prompt: Prompt, ids: list[int]
    ) -> None:
        super().__init__(generation)
        self._request, self._tokenizer, self._prompt, self._ids = request, engine.tokenizer, prompt, ids
        self._pieces = _echoed(engine.tokenizer, prompt, self._ids) if request.echo else []
        self._text = ""
        self._rows: list[tuple[Any, ...]] = []
        if request.echo and request.logprobs is not None and len(self._ids) > 1:
            self.scoring = functools.partial(engine.submit_score, ids, logprobs=request.logprobs)

    def _row(self, id: int, logprob: float | None, alternatives: Sequence[tuple[int, float]], offset: int) -> tuple:
        spell = self._tokenizer.token_text
        if logprob is None:
            return spell(id), None, None, offset
        top: dict[str, float] = {}
        for each, value in (*alternatives, (id, logprob)):
            top.setdefault(spell(each), finite(value))
        return spell(id), finite(logprob), top, offset

    def _part(self, text: str, rows: Sequence[tuple[Any, ...]]) -> Json:
        columns = {name: [row[number] for row in rows] for number, name in enumerate(_COLUMNS)}
        return {"text": text, "logprobs": None if self._request.logprobs is None else columns}

    def opening(self) -> Json | None:
        if not self._request.echo:
            return None
        self._text = self._prompt if isinstance(self._prompt, str) else "".join(self._pieces)
        if self._request.logprobs is not None:
            self._rows.append(self._row(self._ids[0], None, (), 0))
        if score := self.score:
            offset = 0
            for number, id in enumerate(self._ids[1:]):
                offset = min(offset + len(self._pieces[number]), len(self._text))
                alternatives = score.top_logprobs[number] if score.top_logprobs else ()
                self._rows.append(self._row(id, score.logprobs[number], alternatives, offset))
        return self._part(self._text, self._rows)

    def push(self, token: Token) -> Json | None:
        rated = self._request.logprobs is not None
        rows = [self._row(token.id, token.logprob, token.alternatives, len(self._text))] if rated else []
        self._rows += rows
        self._text += token.text
        return self._part(token.text, rows) if token.text or rated else None

    def closing(self) -> Json:
        self.finish_reason = self.result.finish_reason
        return self._part("", [])

    def whole(self) -> Json:
        return self._part(self._text, self._rows)


def _prompts(given: Any) -> list[Prompt]:
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if several else [given]
    if not all(isinstance(each, str) or (isinstance(each, list) and {*map(type, each)} <= {int}) for each in prompts):
        raise ApiError(400, "prompt must be text, a list of token ids, or a list of either", param="prompt")
    return prompts


def prepare(body: Json, served: Served) -> Reply:
    request, engine = CompletionRequest.of(body), served.engine
    prompts = _prompts(request.prompt)
    served.check_choices(len(prompts) * request.n)
    encoded = [engine.tokenizer.encode(each) if isinstance(each, str) else each for each in prompts]
    options = {"max_new_tokens": request.max_tokens, "logprobs": request.logprobs}
    generations = served.generations(request, encoded, _DEFAULT_LENGTH, **options)
    checked = [engine.encode(ids) for ids in encoded]
    choices = [
        TextChoice(generation, request, engine, prompts[number // request.n], checked[number // request.n])
        for number, generation in enumerate(generations)
    ]
    return Reply(served.name, request, choices)
