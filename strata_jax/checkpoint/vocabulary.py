"""What a model's files say about its tokenizer and chat template."""

from collections.abc import Sequence
from dataclasses import dataclass, field

CONTROL, USER_DEFINED, UNUSED = 3, 4, 5  # GGUF token types; 1 is an ordinary token


@dataclass(frozen=True)
class Vocabulary:
    """Either `tokenizer_json` (a Hugging Face folder) or the GGUF fields after it describe the tokenizer."""

    tokenizer_json: str | None = field(default=None, repr=False)
    model: str = ""  # tokenizer.ggml.model
    pre: str = ""  # tokenizer.ggml.pre: the split rule
    tokens: Sequence[str] = field(default=(), repr=False)
    token_types: Sequence[int] = field(default=(), repr=False)
    merges: Sequence[str] = field(default=(), repr=False)
    scores: Sequence[float] = field(default=(), repr=False)
    bos_id: int | None = None
    end_ids: tuple[int, ...] = ()  # every end token that the files name, the main one first
    add_bos: bool = False
    chat_template: str | None = field(default=None, repr=False)
    tool_template: str | None = field(default=None, repr=False)  # replaces the chat template when there are tools
    add_eos: bool = False  # raw text is followed by the main end token
    unknown_id: int | None = None  # for text that SentencePiece has no token for
    add_space_prefix: bool = True  # SentencePiece puts a space before the text
    nfc: bool | None = None  # whether text is first normalised; None leaves that to the split rule
