"""The core under every chat protocol: a `TurnRequest` goes in, and blocks of reasoning, text and calls come out."""

import secrets
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from strata_jax import Finished, Handle, Result, Token
from strata_jax.server.errors import ApiError
from strata_jax.server.replies import Json, Served
from strata_jax.server.tickets import Ticket
from strata_jax.text import Content, Grammar, Reasoning, ToolCall
from strata_jax.text.lark import Calls
from strata_jax.text.messages import function_of
from strata_jax.text.reply import END_THINK, CallAbandoned, CallArguments, CallStart, EventParser, ReplyEvent

_CLOSE_REASONING = f"\n{END_THINK}\n\n"

type BlockKind = Literal["reasoning", "text", "call"]
type StopReason = Literal["end", "calls", "stop_string", "length"]


@dataclass(frozen=True)
class TurnRequest:
    """What a client asks of the assistant's next turn. None leaves the choice to the server."""

    messages: Any  # in the shape of OpenAI's chat, as are the tools; the template checks both
    tools: list[Any] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the one function that must be called
    parallel_calls: bool = True
    json_schema: Json | None = None
    thinking: bool | None = None
    effort: str | None = None
    reasoning_budget: int | None = None
    template_variables: Json = field(default_factory=dict)
    reply_start: str = ""  # text that the reply continues
    options: Json = field(default_factory=dict)  # for `Engine.submit`
    count: int = 1  # of alternative turns


@dataclass(eq=False)
class Block:
    kind: BlockKind
    index: int
    name: str = ""  # of a call's function
    text: str = ""  # for a call, its arguments as JSON
    abandoned: bool = False  # a call that was never completed; a text block follows with what was written
    id: str = field(default_factory=lambda: secrets.token_hex(12))


class BlockStart(NamedTuple):
    block: Block


class BlockDelta(NamedTuple):
    block: Block
    text: str


class BlockEnd(NamedTuple):
    block: Block


type BlockEvent = BlockStart | BlockDelta | BlockEnd


class Update(NamedTuple):
    """What one token, or the end, adds to a turn."""

    number: int  # of the turn
    events: list[BlockEvent]
    token: Token | None = None


def _offered_tools(request: TurnRequest) -> list[Any]:
    return [] if request.tool_choice == "none" else request.tools


def _variables(request: TurnRequest, served: Served) -> Json:
    variables, template = dict(served.template_variables), served.engine.template
    if request.effort is not None:
        variables["enable_thinking"] = request.effort != "none"
        if request.effort != "none":
            variables["reasoning_effort"] = template.nearest_effort(request.effort)
    if request.thinking is not None:
        variables["enable_thinking"] = request.thinking
    if request.reasoning_budget == 0:
        variables["enable_thinking"] = False
    return variables | request.template_variables


def prompt_ids(request: TurnRequest, served: Served) -> list[int]:
    engine = served.engine
    ids = engine.template.encode(request.messages, tools=_offered_tools(request), **_variables(request, served))
    return ids + (engine.template.encode_reply(request.reply_start) if request.reply_start else [])


def _functions(request: TurnRequest) -> list[Json]:
    """Those that may be called. A forced call is held to its schema, as a strict one is."""
    functions = [dict(function_of(tool, f"tools[{index}]")) for index, tool in enumerate(_offered_tools(request))]
    if request.tool_choice != "required":
        return functions
    forced = [each | {"strict": True} for each in functions if request.tool_name in (None, each["name"])]
    if not forced:
        wanted = "a call" if request.tool_name is None else f"a call of {request.tool_name!r:.60}"
        raise ApiError(400, f"tool_choice asks for {wanted}, but tools offers no such function", param="tool_choice")
    return forced


class Turn:
    """One reply. It takes a second request to the engine if its reasoning has to be closed."""

    def __init__(self, request: TurnRequest, served: Served, prompt: list[int], options: Json) -> None:
        self._request, self._engine, self._options = request, served.engine, options
        self._functions = _functions(request)
        self._ids = list(prompt)
        self._parser = EventParser(
            in_reasoning=served.engine.template.starts_in_reasoning(prompt), tools=self._functions
        )
        self._open: Block | None = None
        self._satisfied = False  # it has the one call that it may make
        self._over_budget = False
        self._has_closed_reasoning = False
        self._blocks: list[Block] = []
        self.prompt_tokens = len(prompt)
        self.reused_tokens = self.generated_tokens = self.reasoning_tokens = 0
        self.result = Result()  # of the last request to the engine
        self.stop_reason: StopReason | None = None
        self.stop_string: str | None = None

    @property
    def blocks(self) -> list[Block]:
        return [block for block in self._blocks if not block.abandoned]

    @property
    def wants_tokens(self) -> bool:
        return not (self._satisfied or self._over_budget)

    def submit(self, **listener: Any) -> Handle[Result]:
        engine, request = self._engine, self._request
        grammar = None
        if request.json_schema is not None or any(function.get("strict") for function in self._functions):
            if request.reply_start:
                raise ApiError(400, "a reply that is held to a schema cannot continue an assistant's message")
            calls = Calls(
                self._functions,
                tagged=engine.template.mentions("<function="),
                required=request.tool_choice == "required",
                parallel=request.parallel_calls and request.tool_name is None,
            )
            grammar = Grammar(
                engine.tokenizer,
                engine.config.vocab,
                request.json_schema,
                after_reasoning=self._parser.in_reasoning,
                calls=calls if self._functions else None,
            )
        options = self._options | {"max_new_tokens": self._options["max_new_tokens"] - self.generated_tokens}
        return engine.submit(self._ids, grammar=grammar, **listener, **options)

    def push(self, token: Token) -> list[BlockEvent]:
        self._ids.append(token.id)
        self.generated_tokens += 1
        self.reasoning_tokens += self._parser.in_reasoning
        events = self._record(self._parser.push(token.text))
        budget = self._request.reasoning_budget
        if budget is not None and self._parser.in_reasoning and self.reasoning_tokens >= budget:
            self._over_budget = bool(token.text)  # not inside a character
        return events

    def finish(self, end: Finished) -> list[BlockEvent]:
        """`stop_reason` stays None if the turn has to be submitted again."""
        self.result = end.result
        if not self._has_closed_reasoning:
            self.reused_tokens = end.result.reused_tokens
        reason: str = end.reason
        if self._over_budget and (reason == "cancelled" or len(end.result.tokens) > self.generated_tokens):
            closing = self._engine.template.encode_reply(_CLOSE_REASONING)
            if len(self._ids) + len(closing) < self._engine.plan.max_context:
                self._ids += closing
                self._over_budget, self._has_closed_reasoning = False, True
                return self._record(self._parser.push(_CLOSE_REASONING))
            reason = "length"
        events = self._record(self._parser.finish()) + self._close_block()
        has_calls = any(block.kind == "call" for block in self.blocks)
        if self._satisfied or (has_calls and reason != "length"):
            self.stop_reason = "calls"
        elif reason == "stop_string":
            self.stop_reason, self.stop_string = "stop_string", end.stop_string
        else:
            self.stop_reason = "end" if reason == "eos" else "length"
        return events

    def _close_block(self) -> list[BlockEvent]:
        block, self._open = self._open, None
        return [BlockEnd(block)] if block else []

    def _start_block(self, kind: BlockKind, name: str = "") -> list[BlockEvent]:
        events = self._close_block()
        self._open = Block(kind, len(self._blocks), name)
        self._blocks.append(self._open)
        return [*events, BlockStart(self._open)]

    def _extend_block(self, kind: BlockKind, text: str) -> list[BlockEvent]:
        events = [] if self._open and self._open.kind == kind else self._start_block(kind)
        assert self._open is not None
        self._open.text += text
        return [*events, BlockDelta(self._open, text)]

    def _record(self, parsed: Iterable[ReplyEvent]) -> list[BlockEvent]:
        events: list[BlockEvent] = []
        for event in parsed:
            if self._satisfied:
                break
            match event:
                case Reasoning(text):
                    events += self._extend_block("reasoning", text)
                case Content(text):
                    events += self._extend_block("text", text)
                case CallStart(name):
                    events += self._start_block("call", name)
                case CallArguments(text):
                    events += self._extend_block("call", text)
                case CallAbandoned():
                    self._blocks[-1].abandoned = True
                    events += self._close_block()
                case ToolCall():
                    events += self._close_block()
                    self._satisfied = not self._request.parallel_calls
        return events


def prepare_turns(request: TurnRequest, served: Served) -> list[Turn]:
    served.check_choices(request.count)
    ids = prompt_ids(request, served)
    served.check_length(len(ids))
    settings = served.settings(request.options, request.count, served.engine.plan.max_context)
    return [Turn(request, served, ids, options) for options in settings]


async def updates(turns: Sequence[Turn], ticket: Ticket) -> AsyncIterator[Update]:
    """Of turns that the ticket has submitted. A turn's last update is the one that finds its `stop_reason` set."""
    async for number, event in ticket.events():
        turn = turns[number]
        if isinstance(event, Finished):
            yield Update(number, turn.finish(event))
            if turn.stop_reason is None:
                await ticket.submit_again(number, turn.submit)
        elif turn.wants_tokens:
            events = turn.push(event)
            if not turn.wants_tokens:
                ticket.cancel_one(number)
            yield Update(number, events, event)
