"""/v1/chat/completions."""

import json
import secrets
from collections.abc import Iterable

from strata_jax import Token
from strata_jax.server.errors import ApiError
from strata_jax.server.replies import Choice, Json, Reply, Served, finite
from strata_jax.server.requests import ChatRequest
from strata_jax.server.tickets import Submit
from strata_jax.text import Reasoning, ReplyParser, ReplyPart, Tokenizer, ToolCall
from strata_jax.text.messages import function_of

_NOT_VARIABLES = ("self", "messages", "tools")


class ChatChoice(Choice):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, generation: Submit, request: ChatRequest, tokenizer: Tokenizer, parser: ReplyParser) -> None:
        super().__init__(generation)
        self._request, self._tokenizer, self._parser = request, tokenizer, parser
        self._texts: dict[str, str] = {}
        self._calls: list[Json] = []
        self._rated: list[Json] = []

    def _delta(self, parts: Iterable[ReplyPart]) -> Json:
        delta: Json = {}
        for part in parts:
            if self.satisfied:
                break
            if isinstance(part, ToolCall):
                function = {"name": part.name, "arguments": json.dumps(part.arguments, ensure_ascii=False)}
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
                delta.setdefault("tool_calls", []).append({"index": len(self._calls), **call})
                self._calls.append(call)
                self.satisfied = not self._request.parallel_tool_calls
            else:
                key = "reasoning_content" if isinstance(part, Reasoning) else "content"
                for texts in (delta, self._texts):
                    texts[key] = texts.get(key, "") + part.text
        return delta

    def _rate(self, id: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(id))
        return {"token": self._tokenizer.token_text(id), "logprob": finite(logprob), "bytes": data or None}

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def push(self, token: Token) -> Json | None:
        delta = self._delta(self._parser.push(token.text))
        if not self._request.logprobs:
            return {"delta": delta, "logprobs": None} if delta else None
        alternatives = [self._rate(*each) for each in token.alternatives]
        self._rated.append(self._rate(token.id, token.logprob) | {"top_logprobs": alternatives})
        return {"delta": delta, "logprobs": {"content": self._rated[-1:]}}

    def closing(self) -> Json:
        delta, reason = self._delta(self._parser.finish()), self.result.finish_reason
        self.finish_reason = "tool_calls" if self.satisfied or (self._calls and reason == "stop") else reason
        return {"delta": delta, "logprobs": None}

    def whole(self) -> Json:
        rest = {"content": None, "tool_calls": self._calls} if self._calls else {"content": ""}
        logprobs = {"content": self._rated} if self._request.logprobs else None
        return {"message": {"role": "assistant", **rest, **self._texts}, "logprobs": logprobs}


def _tools(request: ChatRequest) -> list[Json]:
    if request.tool_choice not in ("auto", "none"):
        raise ApiError(400, "a call cannot be forced: tool_choice must be auto or none", param="tool_choice")
    for index, tool in enumerate(request.tools):
        if function_of(tool, f"tools[{index}]").get("strict"):
            message = f"tools[{index}] is strict, but arguments are not held to their schema; leave strict out"
            raise ApiError(400, message, param="tools")
    return request.tools if request.tool_choice == "auto" else []


def _schema(request: ChatRequest, tools: list[Json]) -> Json | None:
    wanted = request.response_format
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError(400, "json_schema and the type json_schema go together", param="response_format")
    if wanted.type == "text":
        return None
    if tools:
        raise ApiError(400, "a JSON reply leaves no room for calls; set tool_choice to none", param="response_format")
    return wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"}


def _variables(request: ChatRequest, served: Served) -> Json:
    if taken := request.chat_template_kwargs.keys() & _NOT_VARIABLES:
        raise ApiError(400, f"chat_template_kwargs cannot set {min(taken)}", param="chat_template_kwargs")
    variables, effort = dict(served.template_variables), request.reasoning_effort
    if effort is not None:
        variables["enable_thinking"] = effort != "none"
    if effort not in (None, "none"):
        if not served.engine.template.mentions("reasoning_effort"):
            message = "this model's chat template has no levels of reasoning_effort; give none, or leave it out"
            raise ApiError(400, message, param="reasoning_effort")
        variables["reasoning_effort"] = effort
    if request.enable_thinking is not None:
        variables["enable_thinking"] = request.enable_thinking
    return variables | request.chat_template_kwargs


def prepare(body: Json, served: Served) -> Reply:
    request, engine = ChatRequest.of(body), served.engine
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    served.check_choices(request.n)
    tools = _tools(request)
    schema = _schema(request, tools)
    ids = engine.template.encode(request.messages, tools=tools, **_variables(request, served))
    length = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    options = {"max_new_tokens": length, "logprobs": request.top_logprobs, "json_schema": schema}
    reasoning = engine.template.starts_in_reasoning(ids)
    choices = [
        ChatChoice(generation, request, engine.tokenizer, ReplyParser(in_reasoning=reasoning, tools=tools))
        for generation in served.generations(request, [ids], engine.plan.max_context, **options)
    ]
    return Reply(served.name, request, choices)
