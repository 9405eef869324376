"""What a model's files say about its tokenizer and chat template."""

from collections.abc import Sequence
from dataclasses import dataclass, field

CONTROL, USER_DEFINED, UNUSED = 3, 4, 5  # GGUF token types; 1 is an ordinary token
QWEN_END_TOKENS = ("<|im_end|>", "<|endoftext|>")  # both end a reply, though most files name only one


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
