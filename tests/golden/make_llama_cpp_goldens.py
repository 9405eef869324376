"""Convert the tiny folders with llama.cpp's converter, and write llama.cpp's logits for those files (see README.md).

    python make_llama_cpp_goldens.py LLAMA_CPP_SOURCE_FOLDER

Needs torch, transformers and llama-cpp-python; the tests do not.
"""

import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import llama_cpp as lc
import numpy as np

HERE = Path(__file__).parent
# name: the golden of transformers that it is made from, and the converter's options
FILES = {
    "qwen3": ("qwen3", []),
    "qwen3moe": ("qwen3moe", ["--fuse-qkv"]),
    "qwen3next": ("qwen3next", ["--fuse-gate-up-exps"]),
    "yarn": ("yarn", []),
}


def convert(source, folder, out, options):
    """The tiny models have no tokenizer, which the converter has no option for."""
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion.qwen import Qwen2MoeModel, Qwen3Model, Qwen3MoeModel

    def no_vocabulary(model):
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])

    for kind in (Qwen2MoeModel, Qwen3Model, Qwen3MoeModel):
        kind.set_vocab = no_vocabulary
    arguments = [str(folder), "--outfile", str(out), "--outtype", "f32", "--model-name", "random weights", *options]
    with mock.patch("sys.argv", ["convert", *arguments]):
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def logits_of(path, ids):
    """With a float32 cache and no flash attention. `draft_logits` pairs the state at i with token i + 1."""
    model_settings, settings = lc.llama_model_default_params(), lc.llama_context_default_params()
    model_settings.load_mtp = True
    model = lc.llama_model_load_from_file(bytes(path), model_settings)
    settings.n_ctx = settings.n_batch = settings.n_ubatch = 256
    settings.n_threads = settings.n_threads_batch = 1
    settings.type_k = settings.type_v = lc.GGML_TYPE_F32
    settings.flash_attn_type = lc.LLAMA_FLASH_ATTN_TYPE_DISABLED
    trunk, drafter = lc.llama_init_from_model(model, settings), None
    if lc.llama_model_n_layer_nextn(model):
        settings.ctx_type, settings.ctx_other = lc.LLAMA_CONTEXT_TYPE_MTP, trunk
        drafter = lc.llama_init_from_model(model, settings)
        lc.llama_set_embeddings_nextn(trunk, True, False)
    vocab, width = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model)), lc.llama_model_n_embd_out(model)

    def read(context, tokens, states=None):
        batch = lc.llama_batch_ext_init(context)
        for position, token in enumerate(tokens):
            row = lc.llama_batch_ext_add_token(batch, 0, int(token))
            if states is not None:
                state = lc.llama_embd(np.ctypeslib.as_ctypes(states[position]), 1, width)
                lc.llama_batch_ext_set_embd_state(batch, row, state)
            lc.llama_batch_ext_set_pos(batch, row, lc.llama_pos(position))
            lc.llama_batch_ext_set_output_logits(batch, row, True)
        assert lc.llama_process(context, lc.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        return np.ctypeslib.as_array(lc.llama_get_logits(context), (len(tokens), vocab)).copy()

    found = {"logits": read(trunk, ids)}
    if drafter:
        states = np.ctypeslib.as_array(lc.llama_get_embeddings_nextn(trunk), (len(ids), width)).copy()
        found["draft_logits"] = read(drafter, ids[1:], states)
    return found


def write_golden(source, name, origin, options):
    golden, out = np.load(HERE / f"hf-{origin}.npz"), HERE / f"converted-{name}.gguf"
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(HERE / f"hf-{golden.get('base', origin)}", Path(scratch, "tiny"))
        settings = json.loads((folder / "config.json").read_text()) | json.loads(str(golden.get("changes", "{}")))
        (folder / "config.json").write_text(json.dumps(settings))
        convert(source, folder, out, options)
    found = logits_of(out, golden["ids"])
    print(name, "differs from transformers by", np.abs(found["logits"] - golden["logits"]).max())
    np.savez_compressed(out.with_suffix(".npz"), ids=golden["ids"], **found)


if __name__ == "__main__":
    lc.llama_backend_init()
    for name, (origin, options) in FILES.items():
        write_golden(Path(sys.argv[1]), name, origin, options)
