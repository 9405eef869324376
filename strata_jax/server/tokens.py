"""/tokenize and /detokenize, in llama.cpp's shape."""

from typing import ClassVar

from strata_jax.server.errors import ApiError
from strata_jax.server.replies import Json, Served
from strata_jax.server.requests import StrictObject


class TokenizeRequest(StrictObject):
    WITHOUT_EFFECT = frozenset({"model"})
    SPELLINGS: ClassVar[dict[str, str]] = {"prompt": "content", "add_special_tokens": "add_special"}  # vLLM's

    content: str
    add_special: bool = False  # a BOS, if the model's files ask for one
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(StrictObject):
    WITHOUT_EFFECT = frozenset({"model"})

    tokens: list[int]


def tokenize(body: Json, served: Served) -> Json:
    request, tokenizer = TokenizeRequest.of(body), served.engine.tokenizer
    ids = tokenizer.encode(request.content, special=request.parse_special, bos=request.add_special)
    pieces = [{"id": id, "piece": tokenizer.token_text(id)} for id in ids] if request.with_pieces else None
    return {"tokens": pieces or ids, "count": len(ids)}


def detokenize(body: Json, served: Served) -> Json:
    """Control tokens are spelled out, so that it undoes `tokenize`."""
    ids, tokenizer, vocab = DetokenizeRequest.of(body).tokens, served.engine.tokenizer, served.engine.config.vocab
    if unknown := [id for id in ids if not 0 <= id < vocab]:
        raise ApiError(400, f"{unknown[0]!r:.40} is not a token id: the model has ids 0 to {vocab - 1}", param="tokens")
    data = b"".join(tokenizer.token_bytes(id) or tokenizer.token_text(id).encode() for id in ids)
    return {"content": data.decode(errors="replace")}
