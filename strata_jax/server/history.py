"""Builds the messages that a chat template takes from a protocol's blocks or items, and mends those it refuses."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from strata_jax.server.replies import Json
from strata_jax.text.interruption import stop_if_abandoned
from strata_jax.text.messages import MessageContent, joined_content, text_of

LEFT_OUT = "(The conversation before this point is not shown.)"


def function_tool(name: str, description: str, parameters: Json | None, *, strict: bool) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value}}


def stand_in_for(attachment: str) -> str:
    """For what a tool returned. It stays in the client's history, so a refusal would end the session."""
    return f"(The tool returned {attachment} here, which this server cannot show you.)"


@dataclass
class _Draft:
    role: str
    content: list[MessageContent]
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    other_fields: Json = field(default_factory=dict)

    @classmethod
    def of(cls, message: Json) -> "_Draft":
        rest = dict(message)
        reasoning = [rest.pop("reasoning_content")] if "reasoning_content" in rest else []
        return cls(rest.pop("role"), [rest.pop("content")], reasoning, list(rest.pop("tool_calls", ())), rest)

    def message(self) -> Json:
        message = {"role": self.role, **self.other_fields, "content": joined_content(self.content)}
        if self.reasoning:
            message["reasoning_content"] = "".join(self.reasoning)
        return message | {"tool_calls": list(self.calls)} if self.calls else message


class History:
    def __init__(self, messages: Iterable[Json] = ()) -> None:
        self._drafts = list(map(_Draft.of, messages))

    @property
    def messages(self) -> list[Json]:
        return [draft.message() for draft in self._drafts]

    @property
    def _last_role(self) -> str | None:
        stop_if_abandoned()
        return self._drafts[-1].role if self._drafts else None

    def add_system(self, text: str) -> None:
        """Most templates take a system message only at the start. A later one joins the user's side.

        It makes no message of its own where it need not, as templates drop the reasoning before a user's message.
        """
        if not text:
            return
        if self._last_role is None:
            self._drafts.append(_Draft("system", [text]))
        elif self._last_role == "assistant":
            self.add_user(text)
        else:
            self._drafts[-1].content += ["\n\n", text]

    def add_user(self, content: MessageContent) -> None:
        self._drafts.append(_Draft("user", [content]))

    def add_result(self, call_id: str, content: MessageContent) -> None:
        self._drafts.append(_Draft("tool", [content], other_fields={"tool_call_id": call_id}))

    def add_reasoning(self, text: str) -> None:
        self._assistant().reasoning.append(text)

    def add_answer(self, text: str) -> None:
        self._assistant().content.append(text)

    def add_call(self, call_id: str, name: str, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant().calls.append(call)

    def _assistant(self) -> _Draft:
        """Neighbouring parts of the assistant's are one turn."""
        if self._last_role != "assistant":
            self._drafts.append(_Draft("assistant", []))
        return self._drafts[-1]

    def add_in_turn(self, message: Json) -> None:
        """So that a user speaks first, the two sides alternate, and results follow calls, as the strictest want."""
        draft = _Draft.of(message)
        if draft.role == "system":
            return self.add_system(message["content"])
        is_question = draft.role == "user" and not text_of(message["content"]).lstrip().startswith("<tool_response>")
        if not is_question:
            self.ensure_question()
        last = self._drafts[-1] if self._drafts else None
        if draft.role == "tool" and not (last and (last.calls or last.role == "tool")):
            draft = _Draft("user", ["The result of an earlier call:\n", *draft.content])
        if last is None or last.role != draft.role or draft.role == "tool":
            self._drafts.append(draft)
        else:
            last.content += ["\n\n", *draft.content] if message["content"] else []
            last.reasoning += draft.reasoning
            last.calls += draft.calls

    def ensure_question(self) -> None:
        if self._last_role in (None, "system"):
            self.add_user(LEFT_OUT)


def mended(messages: Iterable[Json]) -> list[Json]:
    """Normalised messages, in a shape that templates take. Compaction leaves others, as it cuts anywhere."""
    history = History()
    for message in messages:
        history.add_in_turn(message)
    history.ensure_question()
    return history.messages
