"""A conversation to prompt ids, through the model's own chat template.

The template's control tokens must become tokens, and the same spellings in the caller's text must not. So the
caller's are marked before the template runs; the tokenizer then passes over marked spellings and drops the marks.

A picture goes through the template as a numbered mark in its message's text, so any template can carry one.
"""

import dataclasses
import functools
import heapq
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from strata_jax.checkpoint.contents import Checkpoint
from strata_jax.checkpoint.vocabulary import Vocabulary
from strata_jax.errors import StrataError
from strata_jax.text.interruption import stop_if_abandoned
from strata_jax.text.messages import Message, Numbered, check_tools, function_of, normalize_messages
from strata_jax.text.pictures import Picture, PictureError, PictureLimits, PlacedPicture, Prompt, prepare
from strata_jax.text.sandbox import Template, TemplateRefusal
from strata_jax.text.tokenizer import AS_TEXT, Tokenizer, any_of, require_unicode

type Messages = Sequence[Mapping[str, Any]]

_TAG = re.compile(r"<.+>|\[.+\]")  # other user-defined tokens, such as runs of spaces, are ordinary text
_WRAPPED_RESULTS = re.compile(r"\s*<tool_response>.*</tool_response>\s*", re.DOTALL)
_WRAPPING = re.compile(r"(\A\s*<tool_response>|</tool_response>\s*(?:<tool_response>|\Z))")
# Of a message, these are shown by every template, left out on purpose, or mean nothing to a model.
_EXPECTED_FIELDS = {"role", "content", "tool_calls", "tool_call_id", "reasoning_content", "cache_control"}
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_READ_FIELD = re.compile(r"""message(?:\.|\[['"])(\w+)""")
_MOST_FIELDS_NAMED = 3
_PROBE = re.compile(r"@@(\d+)@@")

VISION_START, IMAGE_PAD, VISION_END = _VISION_TOKENS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
_AROUND_PICTURE = "\udbfe"  # a lone surrogate, which no valid text holds
_PICTURE_MARK = re.compile(rf"{_AROUND_PICTURE}(\d+){_AROUND_PICTURE}")


class _Rendered(NamedTuple):
    texts: list[str]  # before, between and after the pictures
    pictures: list[Picture]


class ChatTemplate:
    def __init__(
        self,
        vocabulary: Vocabulary,
        tokenizer: Tokenizer,
        picture_limits: PictureLimits | None = None,
        why_no_encoder: str = "it has no picture encoder",
    ) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self.picture_limits = picture_limits  # None if the model cannot see
        self.why_no_encoder = why_no_encoder

    @classmethod
    def of(cls, checkpoint: Checkpoint, tokenizer: Tokenizer, image_max_tokens: int) -> Self:
        limits = PictureLimits(most_tokens=image_max_tokens) if checkpoint.encoder else None
        return cls(checkpoint.vocabulary, tokenizer, limits, checkpoint.why_no_encoder)

    def prompt(
        self, messages: Messages, *, tools: Messages | None = None, most_tokens: int | None = None, **variables: Any
    ) -> Prompt:
        """The conversation and the start of the reply. `variables` go to the template.

        A conversation that is far past `most_tokens` raises `TooManyTokens`; a nearer miss is the caller's to find.
        """
        texts, pictures = self._render_marked(messages, tools, variables)
        if most_tokens is not None:
            self._tokenizer.refuse_if_far_past("".join(texts), most_tokens)
        ids, placed = self._tokenizer.encode_marked(texts[0]), []
        for picture, following in zip(pictures, texts[1:], strict=True):
            placed.append(PlacedPicture(len(ids), picture))
            ids += [self._pad_id] * picture.tokens + self._tokenizer.encode_marked(following)
        return Prompt(ids, tuple(placed))

    def encode(self, messages: Messages, **arguments: Any) -> list[int]:
        """The ids of `prompt`, for a conversation of text alone."""
        return self.prompt(messages, **arguments).text_ids()

    def picture(self, source: Any) -> Picture:
        """Prepared for this model. A message that holds the result is not decoded again at each turn."""
        if self.picture_limits is None:
            raise PictureError(f"this model cannot see, as {self.why_no_encoder}")
        return prepare(source, self.picture_limits)

    def encode_reply(self, text: str) -> list[int]:
        """The ids of text that is put into the model's reply. Its tags become tokens; control tokens stay text."""
        return self._tokenizer.encode(text, special=False, bos=False)

    def render(self, messages: Messages, *, tools: Messages | None = None, **variables: Any) -> str:
        """The same prompt as text, for reading: in it, a user's <|im_end|> looks like the template's."""
        return IMAGE_PAD.join(self._render_marked(messages, tools, variables).texts).replace(AS_TEXT, "")

    def starts_in_reasoning(self, prompt_ids: Sequence[int]) -> bool:
        """Whether the prompt ends by opening the reasoning, so that the reply holds only the closing tag."""
        return "".join(map(self._tokenizer.token_text, prompt_ids[-16:])).rstrip().endswith("<think>")

    def mentions(self, variable: str) -> bool:
        """Whether the template's source has this name, without which the variable can have no effect."""
        return any(
            variable in (each or "") for each in (self._vocabulary.chat_template, self._vocabulary.tool_template)
        )

    @property
    def source(self) -> str | None:
        return self._vocabulary.chat_template

    def with_source(self, source: str, tool_source: str | None = None) -> Self:
        """Another template for the same model. It also replaces the one that some models have for tools."""
        for each in filter(None, (source, tool_source)):
            Template(each)  # so that a bad one is refused now
        vocabulary = dataclasses.replace(self._vocabulary, chat_template=source, tool_template=tool_source)
        return type(self)(vocabulary, self._tokenizer, self.picture_limits, self.why_no_encoder)

    def nearest_effort(self, effort: str) -> str:
        """The closest `reasoning_effort` that the template takes; of two, the higher. Other names stay as they are."""
        if effort not in _EFFORTS:
            return effort
        wanted = _EFFORTS.index(effort)
        return min(reversed(self._efforts), key=lambda each: abs(_EFFORTS.index(each) - wanted), default=effort)

    @functools.cached_property
    def user_opening(self) -> list[int]:
        """The ids from the token that ends one turn to the text of a user's message; none if there is no such token."""
        return self._opening(after="@@reply@@", before="@@question@@")

    @functools.cached_property
    def reply_opening(self) -> list[int]:
        """Likewise to the text of an old reply."""
        return self._opening(after="@@first@@", before="@@reply@@")

    def _opening(self, *, after: str, before: str) -> list[int]:
        turns = [("user", "@@first@@"), ("assistant", "@@reply@@"), ("user", "@@question@@")]
        try:
            text = self.render([{"role": role, "content": content} for role, content in turns])
            ids = self._tokenizer.encode_marked(text.partition(after)[2].partition(before)[0])
        except StrataError:  # the model cannot chat
            return []
        ends = [index for index, id in enumerate(ids) if id in self._tokenizer.end_ids]
        return ids[ends[-1] :] if ends else []

    @functools.cached_property
    def _efforts(self) -> list[str]:
        def takes(effort: str) -> bool:
            try:
                self.render([{"role": "user", "content": "?"}], enable_thinking=True, reasoning_effort=effort)
            except StrataError:
                return False
            return True

        return list(filter(takes, _EFFORTS))

    @functools.cached_property
    def _template(self) -> Template:
        if not self._vocabulary.chat_template:
            raise StrataError("the model's files hold no chat template; give the prompt as raw text (--raw)")
        return Template(self._vocabulary.chat_template)

    @functools.cached_property
    def _tool_template(self) -> Template:
        return Template(self._vocabulary.tool_template) if self._vocabulary.tool_template else self._template

    @functools.cached_property
    def _pad_id(self) -> int:
        added = self._tokenizer.control_tokens | self._tokenizer.user_defined_tokens
        if missing := [name for name in _VISION_TOKENS if name not in added]:
            raise PictureError(f"the model's tokenizer has no {missing[0]}, so its prompts cannot hold a picture")
        return added[IMAGE_PAD]

    @functools.cached_property
    def _control(self) -> "_Marker":
        vision = [name for name in _VISION_TOKENS if name in self._tokenizer.user_defined_tokens]
        return _Marker([*self._tokenizer.control_tokens, *vision])

    @functools.cached_property
    def _control_and_tags(self) -> "_Marker":
        return _Marker([*self._tokenizer.control_tokens, *filter(_TAG.fullmatch, self._tokenizer.user_defined_tokens)])

    def _render_marked(self, messages: Messages, tools: Messages | None, variables: dict[str, Any]) -> _Rendered:
        template = self._tool_template if tools else self._template
        numbered = normalize_messages(messages)
        check_tools(() if tools is None else tools)
        named = {"bos_token": self._vocabulary.bos_id, "eos_token": next(iter(self._tokenizer.end_ids), None)}
        pictures: list[Picture] = []
        numbers_pictures = bool(variables.get("add_vision_id"))
        try:
            context = {
                "add_generation_prompt": True,
                "documents": None,
                **{name: self._tokenizer.token_text(id) for name, id in named.items() if id is not None},
                **self._control_and_tags.mark(variables),
                "tools": self._control_and_tags.mark(tools or None),
                "messages": [self._mark_numbered(each, pictures, numbers_pictures) for each in numbered],
            }
        except RecursionError:
            raise StrataError("the messages, tools or template variables are nested too deeply") from None
        text = template.render(context)
        _check_nothing_is_dropped(template, context, [each.number for each in numbered])
        self._warn_of_unread({str(field) for each in numbered for field, value in each.message.items() if value})
        pieces = _PICTURE_MARK.split(text)
        shown = list(map(int, pieces[1::2]))
        if sorted(shown) != list(range(len(pictures))):
            raise TemplateRefusal("this model's chat template does not show each picture once")
        return _Rendered(pieces[::2], [pictures[index] for index in shown])

    def _warn_of_unread(self, fields: set[str]) -> None:
        if unread := fields - _EXPECTED_FIELDS - set(_READ_FIELD.findall(self.source or "")):
            named = ", ".join(f"{field!r:.60}" for field in heapq.nsmallest(_MOST_FIELDS_NAMED, unread))
            others = f" and {len(unread) - _MOST_FIELDS_NAMED:,} more" if len(unread) > _MOST_FIELDS_NAMED else ""
            _warn_once(f"this model's chat template does not read the field {named}{others} of a message")

    def _mark_numbered(self, numbered: Numbered, pictures: list[Picture], numbers_pictures: bool) -> Message:
        """Adds the message's pictures to `pictures`. If `numbers_pictures`, each has a caption, as in Qwen's format."""
        if isinstance(numbered.message["content"], str):
            return self._mark_message(numbered.message)
        pieces = []
        for part in numbered.message["content"]:
            if part["type"] == "text":
                pieces.append(self._control_and_tags.mark(part["text"]))
                continue
            try:
                picture = self.picture(part["image"])
            except PictureError as error:
                raise PictureError(f"messages[{numbered.number}]: {error}") from error
            caption = f"Picture {len(pictures) + 1}: " if numbers_pictures else ""
            pieces.append(f"{caption}{VISION_START}{_AROUND_PICTURE}{len(pictures)}{_AROUND_PICTURE}{VISION_END}")
            pictures.append(picture)
        return self._mark_message(numbered.message | {"content": ""}) | {"content": "".join(pieces)}

    def _mark_message(self, message: Message) -> Message:
        # The model itself wrote <think> and <tool_call> as tokens, and templates look for them in its old replies.
        written = ("content", "reasoning_content") if message["role"] == "assistant" else ()
        marked = self._control_and_tags.mark({key: value for key, value in message.items() if key not in written})
        if message["role"] == "user" and _WRAPPED_RESULTS.fullmatch(message["content"]):
            # Templates tell a tool's result from a question by these tags.
            pieces = _WRAPPING.split(message["content"])
            pieces[::2] = self._control_and_tags.mark(pieces[::2])
            marked["content"] = "".join(pieces)
        return marked | {key: self._control.mark(message[key]) for key in written if key in message}


@functools.lru_cache(maxsize=64)
def _warn_once(text: str) -> None:
    logging.getLogger(__name__).warning("%s", text)


class _Marker:
    """Marks some tokens' spellings as text, in every string of a JSON-like value."""

    def __init__(self, spellings: Iterable[str]) -> None:
        spellings = list(spellings)
        self._whole = any_of(spellings)
        self._beginnings = {spelling[:cut] for spelling in spellings for cut in range(1, len(spelling))}
        self._longest = max(map(len, spellings), default=0)

    def mark(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._mark_text(value)
        if isinstance(value, Mapping):
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mark(item) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise StrataError(f"a chat template takes only JSON values, not a {type(value).__name__}")

    def _mark_text(self, text: str) -> str:
        stop_if_abandoned()
        require_unicode(text)
        text = self._whole.sub(lambda match: AS_TEXT.join(match[0]) + AS_TEXT, text)
        # What the template writes next could complete a spelling: it puts ">" after a function named "<|im_end|".
        end = len(text.rstrip())
        if any(text[start:end] in self._beginnings for start in range(max(end - self._longest, 0), end)):
            return text[:end] + AS_TEXT + text[end:]
        return text


def _check_nothing_is_dropped(template: Template, context: dict[str, Any], indices: list[int]) -> None:
    """Many templates skip what they do not know. So render once more with labels for texts, and look for each."""
    labels: list[str] = []

    def label(name: str) -> str:
        labels.append(name)
        return f"@@{len(labels) - 1}@@"

    def renamed(item: Mapping[str, Any], name: str) -> dict[str, Any]:
        function = {**function_of(item, name), "name": label(name)}
        return {**item, "function": function} if "function" in item else function

    def labelled(message: Message, name: str) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [renamed(call, f"the calls in {name}") for call in message["tool_calls"]]}
        return message | {"content": label(f"{name} (role {message['role']})") if message["content"] else ""}

    tools = [renamed(tool, "the tools") for tool in context["tools"] or ()] or None
    messages = [labelled(message, f"messages[{n}]") for n, message in zip(indices, context["messages"], strict=True)]
    shown = set(_PROBE.findall(template.render(context | {"messages": messages, "tools": tools})))
    for number, name in enumerate(labels):
        if str(number) not in shown:
            raise TemplateRefusal(f"this model's chat template has no place for {name}, so the model would not see it")
