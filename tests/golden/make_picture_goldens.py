"""Write the goldens of pictures (see README.md). Needs torch, transformers and Pillow; the tests need only Pillow.

python make_picture_goldens.py LLAMA_CPP_SOURCE_FOLDER [NAME ...]    # by default, all
"""

import hashlib
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import torch
import transformers
from make_transformers_goldens import RESET, TINY, randomise
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2VLImageProcessorPil

HERE = Path(__file__).parent
START, PAD, END = 1, 2, 3
SPELLINGS = {START: "<|vision_start|>", PAD: "<|image_pad|>", END: "<|vision_end|>"}
GRIDS = [(2, 5), (4, 3)]  # rows and columns of tokens. The position table is both stretched and shrunk.
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SMALL = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_value_heads": 4}
# name: what differs from its text model. Each has other sections, and in some they end before the pairs do.
MODELS = {
    "qwen35": (TWO_LAYERS, [3, 3, 2]),
    "qwen35moe": (TWO_LAYERS, [4, 2, 2]),
    "qwen4exp": (TWO_LAYERS | {"ple_layer_ids": [1]}, [3, 3, 2]),
    "qwen4": ({}, [5, 2, 1]),
    "qwen4moe": ({}, [3, 3, 2]),
}
CONVERTED = ("qwen35", "qwen35moe", "qwen4exp")  # the others have no GGUF form
ENCODER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "num_position_embeddings": 49}
# height, width, least tokens, most tokens
SIZES = [
    (1080, 1920, 64, 2048),
    (2160, 3840, 64, 2048),
    (480, 640, 64, 2048),
    (1000, 751, 64, 256),
    (512, 512, 64, 2048),  # needs no resizing
    (272, 336, 64, 2048),  # each side is half way between two multiples, and goes down to the even one
    (304, 368, 64, 2048),  # likewise, and goes up
    (17, 23, 64, 2048),
    (40, 3000, 64, 2048),
    (333, 97, 4, 2048),
]


def noise(height, width):
    """The tests make the same pictures, so that none is stored."""
    return np.random.RandomState(height + width).randint(0, 256, (height, width, 3), np.uint8)


def processor(least_tokens=1, most_tokens=2048, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)):
    size = {"shortest_edge": least_tokens * 32**2, "longest_edge": most_tokens * 32**2}
    return Qwen2VLImageProcessorPil(size=size, patch_size=16, image_mean=list(mean), image_std=list(std))


def pixels_golden():
    found = []
    for height, width, least, most in SIZES:
        output = processor(least, most)([Image.fromarray(noise(height, width))], return_tensors="np")
        _, rows, columns = (output["image_grid_thw"][0] // 2).tolist()
        first_frame = output["pixel_values"].reshape(-1, 3, 2, 16, 16)[:, :, 0]
        patches = np.round((first_frame + 1) * 127.5).astype(np.uint8)
        limits = {"least_tokens": least, "most_tokens": most}
        digest = hashlib.sha256(patches.tobytes()).hexdigest()
        found.append({"height": height, "width": width, **limits, "rows": rows, "columns": columns, "sha256": digest})
    (HERE / "prepared-pixels.json").write_text("[\n" + ",\n".join(map(json.dumps, found)) + "\n]\n")


def prompt(vocab):
    """Text, a picture, text, another picture and text. No picture begins or ends with an index block."""
    text = iter(torch.randint(RESET + 1, vocab, (3, 7)).tolist())
    ids = next(text)[:5]
    for rows, columns in GRIDS:
        ids += [START, *[PAD] * (rows * columns), END, *next(text)]
    return torch.tensor([ids])


def tiny_golden(name, changes, sections):
    torch.manual_seed(0)
    model_type, text = TINY[name]
    text = text | SMALL | changes | {"rope_parameters": text["rope_parameters"] | {"mrope_section": sections}}
    config = AutoConfig.for_model(
        model_type.removesuffix("_text"),
        text_config=text,
        vision_config=ENCODER | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=text.get("tie_word_embeddings", False),
        vision_start_token_id=START,
        image_token_id=PAD,
        vision_end_token_id=END,
        video_token_id=0,
    )
    model, folder = AutoModelForImageTextToText.from_config(config), HERE / f"sees-{name}"
    with torch.no_grad():
        randomise(model)
        model.model.visual.patch_embed.proj.weight.normal_(0, 1536**-0.5)
    shutil.rmtree(folder, ignore_errors=True)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    scale = {"mean": (0.4, 0.5, 0.6), "std": (0.3, 0.25, 0.5)} if name == "qwen35moe" else {}
    processor(**scale).save_pretrained(folder)

    ids = prompt(text["vocab_size"])
    pictures = [Image.fromarray(noise(32 * rows, 32 * columns)) for rows, columns in GRIDS]
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == PAD).int()}
    inputs |= processor(**scale)(pictures, return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        features = model.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
        positions, _ = model.model.get_rope_index(ids, inputs["mm_token_type_ids"], inputs["image_grid_thw"])
        found = {"logits": model(**inputs).logits[0], "features": torch.cat(features), "positions": positions[:, 0].T}
    if name == "qwen35":
        found |= gradient_norms(model, inputs) | adapter_logits(model, inputs, HERE / f"peft-sees-{name}")
    np.savez_compressed(HERE / f"sees-{name}.npz", ids=ids[0].int(), grids=GRIDS, **found)


def gradient_norms(model, inputs):
    model(**inputs, labels=inputs["input_ids"]).loss.backward()
    norms = {name: each.grad.norm().item() for name, each in model.model.visual.named_parameters()}
    return {"gradient_norms": json.dumps(norms)}


def adapter_logits(model, inputs, folder):
    """Here "proj" is the encoder's attention output, and also its convolution."""
    targets = ["qkv", "proj", "linear_fc1", "linear_fc2", "q_proj"]
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    )
    shutil.rmtree(folder, ignore_errors=True)
    adapted.peft_config["default"].base_model_name_or_path = "random weights"
    adapted.save_pretrained(folder)
    (folder / "README.md").unlink()
    with torch.no_grad():
        return {"adapter_logits": adapted(**inputs).logits[0]}


def convert(source, name):
    """The tiny models have no tokenizer, so they get a list of tokens that has those of pictures."""
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion import get_model_class

    def list_tokens(model):
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_token_list([SPELLINGS.get(i, f"[{i}]") for i in range(model.hparams["vocab_size"])])

    settings = json.loads((HERE / f"sees-{name}" / "config.json").read_text())
    get_model_class(settings["architectures"][0]).set_vocab = list_tokens
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(HERE / f"sees-{name}", Path(scratch, "tiny"))
        for prefix, options in (("", ["--no-mtp"]), ("mmproj-", ["--mmproj"])):
            out = HERE / f"{prefix}converted-sees-{name}.gguf"
            arguments = [str(folder), "--outfile", str(out), "--outtype", "f32", "--model-name", "random weights"]
            with mock.patch("sys.argv", ["convert", *arguments, *options]):
                runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    print("transformers", transformers.__version__, "torch", torch.__version__)
    for key in sys.argv[2:] or ["pixels", *MODELS]:
        if key == "pixels":
            pixels_golden()
            continue
        tiny_golden(key, *MODELS[key])
        if key in CONVERTED:
            convert(Path(sys.argv[1]), key)
