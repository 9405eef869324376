"""The core under every chat protocol: a `TurnRequest` goes in, and blocks of reasoning, text and calls come out."""

import secrets
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from strata_jax import Finished, Handle, Result, Token
from strata_jax.errors import StrataError
from strata_jax.server.errors import ApiError
from strata_jax.server.replies import Json, Served
from strata_jax.server.tickets import Ticket
from strata_jax.server.turn_requests import CLOSE_REASONING, TurnPrompt, TurnRequest, prompt_of, shown_tools
from strata_jax.text import Content, Grammar, Prompt, Reasoning, ToolCall
from strata_jax.text.lark import Calls
from strata_jax.text.messages import function_of
from strata_jax.text.reply import CallAbandoned, CallArguments, CallStart, EventParser, ReplyEvent
from strata_jax.text.tool_calls import CALL

_GRANITE_CALL = "<|tool_call|>"  # a control token, which has no text of its own

type BlockKind = Literal["reasoning", "text", "call"]
type StopReason = Literal["end", "calls", "stop_string", "length", "context"]


@dataclass(eq=False)
class Block:
    kind: BlockKind
    index: int
    name: str = ""  # of a call's function
    pieces: list[str] = field(default_factory=list)
    abandoned: bool = False  # a call that was never completed; a text block follows with what was written
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return "".join(self.pieces)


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


def _functions(request: TurnRequest) -> list[Json]:
    """Those that may be called. A forced call is held to its schema, as a strict one is."""
    if request.tool_choice == "none":
        return []
    functions = [dict(function_of(tool, f"tools[{index}]")) for index, tool in enumerate(request.tools)]
    if request.tool_choice != "required":
        return functions
    forced = [each | {"strict": True} for each in functions if request.tool_name in (None, each["name"])]
    if not forced:
        wanted = "a call" if request.tool_name is None else f"a call of {request.tool_name!r:.60}"
        raise ApiError(400, f"tool_choice asks for {wanted}, but tools offers no such function", param="tool_choice")
    return forced


class Turn:
    """One reply. It takes a second request to the engine if its reasoning has to be closed."""

    def __init__(self, request: TurnRequest, served: Served, prompt: TurnPrompt, options: Json) -> None:
        self._request, self._engine, self._options = request, served.engine, options
        self._functions = _functions(request)
        sees_forbidden_tools = request.tool_choice == "none" and bool(shown_tools(request, served))
        self._masks_calls = sees_forbidden_tools and not options.get("ignore_eos")  # which no grammar can go with
        self._ids, self._pictures, self._answer_start = list(prompt.ids), prompt.pictures, prompt.answer_start
        in_reasoning = not prompt.answer_start and served.engine.template.starts_in_reasoning(prompt.ids)
        self._parser = EventParser(in_reasoning=in_reasoning, tools=self._functions)
        self._call_token = served.engine.tokenizer.control_tokens.get(_GRANITE_CALL) if self._functions else None
        self._open: Block | None = None
        self._satisfied = False  # it has the one call that it may make
        self._over_budget = False
        self._has_closed_reasoning = False
        self._blocks: list[Block] = []
        self.prompt_tokens = len(prompt.ids)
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

    def submit(self, **listeners: Any) -> Handle[Result]:
        options = self._options | {"max_new_tokens": self._options["max_new_tokens"] - self.generated_tokens}
        prompt = Prompt(self._ids, self._pictures)
        return self._engine.submit(prompt, grammar=self._grammar(), **listeners, **options)

    def _grammar(self) -> Grammar | None:
        engine, request = self._engine, self._request
        has_format = request.json_schema is not None or request.gbnf is not None
        if not (has_format or self._masks_calls or any(function.get("strict") for function in self._functions)):
            return None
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
            gbnf=request.gbnf,
            after_reasoning=self._parser.in_reasoning,
            calls=calls if self._functions or self._masks_calls else None,
        )
        if has_format or calls.required:  # any other reply begins with free text
            try:
                for id in self._answer_start:
                    grammar.advance(id)
            except StrataError:
                raise ApiError(400, "the assistant's last message does not begin what the reply is held to") from None
        return grammar

    def push(self, token: Token) -> list[BlockEvent]:
        self._ids.append(token.id)
        self.generated_tokens += 1
        self.reasoning_tokens += self._parser.in_reasoning
        events = self._record(self._parser.push(token.text + CALL * (token.id == self._call_token)))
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
            closing = self._engine.template.encode_reply(CLOSE_REASONING)
            if len(self._ids) + len(closing) < self._engine.plan.max_context:
                self._ids += closing
                self._over_budget, self._has_closed_reasoning = False, True
                return self._record(self._parser.push(CLOSE_REASONING))
            reason = "context"
        elif reason == "length" and self.generated_tokens < self._options["max_new_tokens"]:
            reason = "context"
        events = self._record(self._parser.finish()) + self._close_block()
        has_calls = any(block.kind == "call" for block in self.blocks)
        if self._satisfied or (has_calls and reason not in ("length", "context")):
            self.stop_reason = "calls"
        elif reason == "stop_string":
            self.stop_reason, self.stop_string = "stop_string", end.stop_string
        else:
            self.stop_reason = "end" if reason == "eos" else "context" if reason == "context" else "length"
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
        self._open.pieces.append(text)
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


def prepare_turns(request: TurnRequest, served: Served, scope: str) -> list[Turn]:
    served.check_choices(request.count)
    with served.refusing_huge_texts() as context:
        prompt = prompt_of(request, served, scope, context)
    served.check_length(len(prompt.ids))
    settings = served.settings(request.options, request.count, served.engine.plan.max_context)
    return [Turn(request, served, prompt, options | {"scope": scope}) for options in settings]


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
