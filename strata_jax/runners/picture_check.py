"""The part of `strata-jax check` that shows both engines a picture, and compares their logits for a text about it."""

import contextlib
import ctypes
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from strata_jax import Engine
from strata_jax.checkpoint import EncoderCheckpoint
from strata_jax.runners.divergence import Divergence
from strata_jax.text import Picture, PlacedPicture, Prompt, Tokenizer

_BEFORE = "A drawing:"
_AFTER = "It shows a red circle on the left, a blue square at the top right, and a green triangle below the square."


# llama.cpp's logging callback: the level, the text and user data. It must outlive every call.
_SAY_NOTHING = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)


class NotCompared(Exception):
    """Why llama.cpp cannot be shown the picture."""


class Sample(NamedTuple):
    before: list[int]
    picture: Picture
    after: list[int]  # whose logits are compared
    encoder: EncoderCheckpoint

    @classmethod
    def of(cls, tokenizer: Tokenizer, encoder: EncoderCheckpoint) -> "Sample":
        """The picture needs no resizing, in which the two engines differ."""
        image = Image.new("RGB", (320, 224), "white")
        draw = ImageDraw.Draw(image)
        draw.ellipse((20, 50, 140, 170), "red")
        draw.rectangle((200, 15, 285, 100), "blue")
        draw.polygon([(190, 210), (300, 210), (245, 120)], "green")
        return cls(tokenizer.encode(_BEFORE), Picture(np.asarray(image)), tokenizer.encode(_AFTER), encoder)

    def prompt(self, picture: Picture) -> Prompt:
        marks = self.encoder.tokens
        ids = [*self.before, marks.start, *[marks.pad] * picture.tokens, marks.end, *self.after]
        return Prompt(ids, (PlacedPicture(len(self.before) + 1, picture),))

    @property
    def length(self) -> int:
        return len(self.prompt(self.picture).ids)


def compare(engine: Engine, sample: Sample, peer_logits: np.ndarray) -> tuple[Divergence, Divergence]:
    """With the picture; and for scale with its negative, which llama.cpp was not shown."""

    def with_picture(picture: Picture) -> Divergence:
        logits = engine.logits(sample.prompt(picture))[-len(sample.after) :]
        return Divergence.of(logits, peer_logits, sample.after)

    return with_picture(sample.picture), with_picture(Picture(255 - sample.picture.pixels))


def ask_llama_cpp(model: str, sample: Sample) -> np.ndarray:
    """Its logits at the tokens after the picture."""
    try:
        from llama_cpp import Llama, mtmd_cpp
    except (ImportError, OSError) as error:
        raise NotCompared(f"this llama-cpp-python has no picture support ({type(error).__name__})") from error
    with contextlib.closing(Llama(model, n_ctx=sample.length + 1, logits_all=True, verbose=False)) as llama:
        llama.eval(sample.before)
        position = llama.n_tokens = _show(mtmd_cpp, llama, sample)
        llama.eval(sample.after)
        return np.array(llama.scores[position : position + len(sample.after)])


def _show(mtmd: Any, llama: Any, sample: Sample) -> int:
    """Have `llama` read the picture and the marks around it. Returns the rotary position of the next token."""
    file, pixels = sample.encoder.tensors["mm.2"].files[0].local, np.ascontiguousarray(sample.picture.pixels)
    assert file is not None
    mtmd.mtmd_helper_log_set(_SAY_NOTHING, None)
    settings = mtmd.mtmd_context_params_default()
    settings.use_gpu = settings.warmup = settings.print_timings = False
    with contextlib.ExitStack() as held:
        context = mtmd.mtmd_init_from_file(bytes(file.path), llama.model, settings)
        if not context:
            raise NotCompared(f"llama.cpp cannot load a picture encoder from {file.path.name}")
        held.callback(mtmd.mtmd_free, context)
        height, width, _ = pixels.shape
        bitmap = mtmd.mtmd_bitmap_init(width, height, pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)))
        held.callback(mtmd.mtmd_bitmap_free, bitmap)
        chunks = mtmd.mtmd_input_chunks_init()
        held.callback(mtmd.mtmd_input_chunks_free, chunks)

        marker, position = mtmd.mtmd_default_marker(), ctypes.c_int32()
        text = mtmd.mtmd_input_text(text=marker, text_len=len(marker), add_special=False, parse_special=True)
        failed = mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1)
        if failed or mtmd.mtmd_helper_get_n_tokens(chunks) != sample.picture.tokens + 2:
            raise NotCompared(f"llama.cpp does not make {sample.picture.tokens} tokens and two marks of the picture")
        where = llama.n_tokens, 0, llama.n_batch  # the first position, the sequence, and the rows at a time
        if mtmd.mtmd_helper_eval_chunks(context, llama.ctx, chunks, *where, False, ctypes.byref(position)):
            raise NotCompared("llama.cpp failed to read the picture")
    return position.value
