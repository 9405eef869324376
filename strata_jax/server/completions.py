"""/v1/completions."""

import asyncio
import functools
import io
from collections.abc import AsyncIterator, Sequence
from typing import Any

from strata_jax import Engine, Finished, Handle, Result, Score, Token
from strata_jax.server.choices import ChoicesReply, usage
from strata_jax.server.errors import ApiError
from strata_jax.server.replies import Json, Served, finite
from strata_jax.server.requests import Alternatives, OpenAIRequest
from strata_jax.server.tickets import Submit, Ticket
from strata_jax.text import Grammar, TextStream, Tokenizer

_DEFAULT_LENGTH = 16  # OpenAI's
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

type Prompt = str | list[int]


class CompletionRequest(OpenAIRequest):
    prompt: Any
    echo: bool = False
    logprobs: Alternatives | None = None


def _echoed(tokenizer: Tokenizer, prompt: Prompt, ids: list[int]) -> list[str]:
    """Each token's share of the prompt's text. Unlike in a reply, control tokens are spelled out."""
    stream = TextStream(tokenizer)
    pieces = [stream.push(id) if tokenizer.token_bytes(id) else tokenizer.token_text(id) for id in ids]
    pieces[-1] += stream.finish()
    if isinstance(prompt, str) and not tokenizer.token_bytes(ids[0]) and not prompt.startswith(pieces[0]):
        pieces[0] = ""  # the tokenizer's own BOS
    return pieces


def _generate(engine: Engine, ids: list[int], gbnf: str | None, **options: Any) -> Handle[Result]:
    grammar = None if gbnf is None else Grammar(engine.tokenizer, engine.config.vocab, None, gbnf=gbnf)
    return engine.submit(ids, grammar=grammar, **options)


def _score(engine: Engine, ids: list[int], logprobs: int, *, on_event: Any, **_: Any) -> Handle[Score]:
    """A score reports no progress."""
    return engine.submit_score(ids, logprobs=logprobs, on_event=on_event)


class TextChoice:
    """`opening`, `push` and `nothing` each give a part for a stream."""

    def __init__(
        self, generation: Submit, request: CompletionRequest, engine: Engine, prompt: Prompt, ids: list[int]
    ) -> None:
        self.generation = generation
        self.scoring: Submit | None = None  # to be run first
        self.score: Score | None = None  # its result, before `opening`
        self.result = Result()  # the generation's, once it has ended
        self._request, self._tokenizer, self._prompt, self._ids = request, engine.tokenizer, prompt, ids
        self._pieces = _echoed(engine.tokenizer, prompt, self._ids) if request.echo else []
        self._text = io.StringIO(newline="")
        self._rows: list[tuple[Any, ...]] = []
        if request.echo and request.logprobs is not None and len(self._ids) > 1:
            self.scoring = functools.partial(_score, engine, ids, request.logprobs)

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
        text = self._prompt if isinstance(self._prompt, str) else "".join(self._pieces)
        self._text.write(text)
        if self._request.logprobs is not None:
            self._rows.append(self._row(self._ids[0], None, (), 0))
        if score := self.score:
            offset = 0
            for number, id in enumerate(self._ids[1:]):
                offset = min(offset + len(self._pieces[number]), len(text))
                alternatives = score.top_logprobs[number] if score.top_logprobs else ()
                self._rows.append(self._row(id, score.logprobs[number], alternatives, offset))
        return self._part(text, self._rows)

    def push(self, token: Token) -> Json | None:
        rated = self._request.logprobs is not None
        rows = [self._row(token.id, token.logprob, token.alternatives, self._text.tell())] if rated else []
        self._rows += rows
        self._text.write(token.text)
        return self._part(token.text, rows) if token.text or rated else None

    def nothing(self) -> Json:
        return self._part("", [])

    def whole(self) -> Json:
        return self._part(self._text.getvalue(), self._rows)


def _prompts(given: Any) -> list[Prompt]:
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if several else [given]
    if not all(isinstance(each, str) or (isinstance(each, list) and {*map(type, each)} <= {int}) for each in prompts):
        raise ApiError(400, "prompt must be text, a list of token ids, or a list of either", param="prompt")
    return prompts


class CompletionReply(ChoicesReply):
    ID_PREFIX = "cmpl"

    def __init__(self, body: Json, served: Served) -> None:
        self._request = request = CompletionRequest.of(body)
        engine, prompts = served.engine, _prompts(request.prompt)
        served.check_choices(len(prompts) * request.n)
        with served.refusing_huge_texts() as context:
            for text in (each for each in prompts if isinstance(each, str)):
                engine.tokenizer.refuse_if_far_past(text, context)
        encoded = [engine.tokenizer.encode(each) if isinstance(each, str) else each for each in prompts]
        served.check_length(max(map(len, encoded)))
        given = request.sampling() | {"max_new_tokens": request.max_tokens, "logprobs": request.logprobs}
        settings = served.settings(given, request.n, _DEFAULT_LENGTH)
        generate = functools.partial(_generate, engine, gbnf=request.grammar, scope=served.scope(request))
        self._choices = [
            TextChoice(functools.partial(generate, ids, **options), request, engine, prompt, ids)
            for prompt, ids in zip(prompts, map(engine.encode, encoded), strict=True)
            for options in settings
        ]
        scorings = [choice.scoring for choice in self._choices if choice.scoring]
        first_work = scorings or [choice.generation for choice in self._choices]
        super().__init__(served.name, request, len(self._choices), first_work)

    def _around(self, parts: dict[int, Json]) -> Json:
        choices = [
            {"index": index, **part, "finish_reason": self._choices[index].result.finish_reason or None}
            for index, part in parts.items()
        ]
        return self.envelope("text_completion", choices)

    def _usage(self) -> Json:
        results = [choice.result for choice in self._choices]
        of_each_prompt = results[:: self._request.n]
        return usage(
            prompt=sum(each.prompt_tokens for each in of_each_prompt),
            reused=sum(each.reused_tokens for each in of_each_prompt),
            generated=sum(len(each.tokens) for each in results),
        )

    async def events(self, ticket: Ticket) -> AsyncIterator[Json]:
        choices = self._choices
        if scored := [choice for choice in choices if choice.scoring]:
            async for number, event in ticket.events():
                assert isinstance(event, Finished)
                scored[number].score = event.result
            await ticket.submit([choice.generation for choice in choices])
        for index, choice in enumerate(choices):
            if part := (await asyncio.to_thread(choice.opening) if choice.scoring else choice.opening()):
                yield self._around({index: part})
        async for index, event in ticket.events():
            choice = choices[index]
            if isinstance(event, Finished):
                choice.result = event.result
                yield self.timed(self._around({index: choice.nothing()}))
            elif part := choice.push(event):
                yield self._around({index: part})
        if self._request.stream_options.include_usage:
            yield self.timed(self._around({})) | {"usage": self._usage()}

    def idle_event(self) -> Json:
        running = [index for index, choice in enumerate(self._choices) if not choice.result.finish_reason]
        return self._around({index: self._choices[index].nothing() for index in running[:1]})

    def whole(self) -> Json:
        parts = {index: choice.whole() for index, choice in enumerate(self._choices)}
        return self.timed(self._around(parts)) | {"usage": self._usage()}
