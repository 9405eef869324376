"""Text in and out: the tokenizer, chat templates, streamed replies and JSON grammars."""

from strata_jax.text.chat import ChatTemplate
from strata_jax.text.grammar import Grammar
from strata_jax.text.pictures import Picture, PictureLimits, PlacedPicture, Prompt
from strata_jax.text.prompts import parse_ids, read_prompt_file
from strata_jax.text.reply import Content, Reasoning, ReplyParser, ReplyPart
from strata_jax.text.stream import TextStream
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.text.tool_calls import ToolCall

__all__ = [
    "ChatTemplate",
    "Content",
    "Grammar",
    "Picture",
    "PictureLimits",
    "PlacedPicture",
    "Prompt",
    "Reasoning",
    "ReplyParser",
    "ReplyPart",
    "TextStream",
    "Tokenizer",
    "ToolCall",
    "parse_ids",
    "read_prompt_file",
]
