"""Write the gradients and the adapters of the tiny models (see README.md). Needs torch, transformers and peft.

python make_training_goldens.py
"""

import json
import shutil

import numpy as np
import peft
import torch
import transformers
from make_transformers_goldens import HERE, load

GRADIENTS = ["llama", "qwen3moe", "qwen35", "qwen4moe"]  # between them, every kind of sublayer
ADAPTERS = {
    "qwen35": {"use_rslora": True},
    "qwen3next": {"rank_pattern": {"in_proj_qkvz": 3}, "alpha_pattern": {"layers.1.self_attn.[qk]_proj": 1}},
    "qwen4": {},
}


def ids_of(key):
    return torch.tensor(np.load(HERE / f"hf-{key}.npz")["ids"][None]).long()


def gradient_golden(key):
    model, ids = load(HERE / f"hf-{key}"), ids_of(key)
    loss = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:])
    loss.backward()
    shapes, norms, projections = {}, [], []
    for number, (name, weight) in enumerate(model.named_parameters()):
        gradient = np.zeros(weight.shape) if weight.grad is None else weight.grad.double().numpy()
        signs = np.random.RandomState(number).choice([-1, 1], weight.shape)
        shapes[name] = list(weight.shape)
        norms.append(np.linalg.norm(gradient))
        projections.append((gradient * signs).sum())
    np.savez_compressed(
        HERE / f"gradients-{key}.npz", loss=loss.item(), shapes=json.dumps(shapes), norms=norms, projections=projections
    )


def adapter_golden(key, settings):
    torch.manual_seed(0)
    model, folder = load(HERE / f"hf-{key}"), HERE / f"peft-{key}"
    linear = {name.rpartition(".")[2] for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    if key == "qwen3next":  # PEFT takes these names to mean the routed experts too
        linear -= {"gate_proj", "up_proj", "down_proj"}
    config = peft.LoraConfig(
        r=2, lora_alpha=0.5, target_modules=sorted(linear - {"lm_head"}), init_lora_weights=False, **settings
    )
    model = peft.get_peft_model(model, config).eval()
    model.peft_config["default"].base_model_name_or_path = f"hf-{key}"
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    with torch.no_grad():
        np.savez_compressed(HERE / f"peft-{key}.npz", logits=model(ids_of(key)).logits[0])


if __name__ == "__main__":
    print("transformers", transformers.__version__, "torch", torch.__version__, "peft", peft.__version__)
    for key in GRADIENTS:
        gradient_golden(key)
    for key, settings in ADAPTERS.items():
        adapter_golden(key, settings)
