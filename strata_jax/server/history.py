"""Builds the messages that a chat template takes from a protocol's blocks or items."""

from typing import Any

from strata_jax.server.replies import Json


def function_tool(name: str, description: str, parameters: Json | None, *, strict: bool) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value}}


class History:
    def __init__(self, messages: list[Json] | None = None) -> None:
        self.messages: list[Json] = messages or []

    def add_system(self, text: str) -> None:
        """Most templates take a system message only at the start. A later one joins the user's side.

        It makes no message of its own where it need not, as templates drop the reasoning before a user's message.
        """
        if not text:
            return
        if all(message["role"] == "system" for message in self.messages):
            self.messages.append({"role": "system", "content": text})
        elif self.messages[-1]["role"] == "assistant":
            self.add_user(text)
        else:
            self.messages[-1]["content"] += f"\n\n{text}"

    def add_user(self, text: str) -> None:
        self.messages.append({"role": "user", "content": text})

    def add_result(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def add_reasoning(self, text: str) -> None:
        message = self._assistant()
        message["reasoning_content"] = message.get("reasoning_content", "") + text

    def add_answer(self, text: str) -> None:
        self._assistant()["content"] += text

    def add_call(self, call_id: str, name: str, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def _assistant(self) -> Json:
        """Neighbouring parts of the assistant's are one turn."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]
