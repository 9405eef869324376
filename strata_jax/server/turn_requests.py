"""What every chat protocol asks of the assistant's next turn, and the prompt that says it."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from strata_jax.server.history import mended
from strata_jax.server.replies import Json, Served
from strata_jax.text import PlacedPicture, Prompt
from strata_jax.text.messages import normalize_messages
from strata_jax.text.reply import END_THINK
from strata_jax.text.sandbox import TemplateRefusal

CLOSE_REASONING = f"\n{END_THINK}\n\n"


@dataclass(frozen=True)
class TurnRequest:
    """None leaves the choice to the server."""

    messages: Any  # in the shape of OpenAI's chat, as are the tools; the template checks both
    tools: list[Any] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the one function that must be called
    parallel_calls: bool = True
    json_schema: Json | None = None
    gbnf: str | None = None
    thinking: bool | None = None
    effort: str | None = None
    reasoning_budget: int | None = None
    template_variables: Json = field(default_factory=dict)
    continues: bool = False  # whether the reply goes on with the text of a last message that is the assistant's
    options: Json = field(default_factory=dict)  # for `Engine.submit`
    count: int = 1  # of alternative turns


class TurnPrompt(NamedTuple):
    ids: list[int]
    pictures: tuple[PlacedPicture, ...]
    answer_start: list[int]  # its end: the text that the reply continues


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


def shown_tools(request: TurnRequest, served: Served) -> list[Any]:
    """They stay in the prompt when none may be called, or nothing after them could be reused."""
    return [] if request.tool_choice == "none" and not served.engine.template.mentions("tools") else request.tools


def _is_unfinished_answer(message: Json) -> bool:
    only_reasoned = message.get("reasoning_content") and not message["content"]
    return message["role"] == "assistant" and "tool_calls" not in message and not only_reasoned


def prompt_of(request: TurnRequest, served: Served, scope: str, most_tokens: int | None = None) -> TurnPrompt:
    template, variables = served.engine.template, _variables(request, served)
    given = served.gallery.shown(request.messages, template, scope)
    numbered, begun = normalize_messages(given), {}
    if request.continues and numbered[-1].number == len(given) - 1 and _is_unfinished_answer(numbered[-1].message):
        given, begun = given[:-1], numbered.pop().message
    answer, reasoning = begun.get("content", ""), begun.get("reasoning_content", "")
    if most_tokens is not None:
        served.engine.tokenizer.refuse_if_far_past(reasoning + answer, most_tokens)
    if answer:
        variables["enable_thinking"] = bool(reasoning)

    def encode(messages: Any) -> Prompt:
        return template.prompt(messages, tools=shown_tools(request, served), most_tokens=most_tokens, **variables)

    messages = [each.message for each in numbered]
    # Qwen's template takes a result that comes first, but leaves its turn unopened.
    if not messages or next((each["role"] for each in messages if each["role"] != "system"), None) == "tool":
        prompt = encode(mended(messages))
    else:
        try:
            prompt = encode(given)
        except TemplateRefusal as refusal:
            try:
                prompt = encode(mended(messages))
            except TemplateRefusal:
                raise refusal from None
    ids = prompt.ids
    if not answer:
        return TurnPrompt(ids, prompt.pictures, [])
    if template.starts_in_reasoning(ids):
        ids += template.encode_reply(reasoning + CLOSE_REASONING)
    elif reasoning:
        ids += template.encode_reply(f"<think>\n{reasoning}{CLOSE_REASONING}")
    answer_start = template.encode_reply(answer)
    return TurnPrompt(ids + answer_start, prompt.pictures, answer_start)
