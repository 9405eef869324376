"""Write the goldens that come from transformers (see README.md). Needs torch and transformers; the tests do not.

python make_transformers_goldens.py [NAME ...]    # by default, all
"""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
REAL = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
MESSAGES = [
    {"role": "system", "content": "You are a patient teacher. Answer in plain words."},
    {
        "role": "user",
        "content": "My café opens at 7:30, and by noon the bread has gone hard. Why does bread go stale, and what can I"
        " do about it?",
    },
]

# fmt: off
RESET, PROMPT_LENGTH = 5, 48
COMMON = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 32,
          "num_key_value_heads": 2, "max_position_embeddings": 512, "bos_token_id": 4, "eos_token_id": RESET}
QWEN = COMMON | {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16,
                 "linear_value_head_dim": 16,
                 "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5,
                                     "mrope_section": [3, 3, 2], "mrope_interleaved": True}}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
HYPER = {"output_gate_type": "sigmoid", "hc_lowrank": 8, "indexer_kv_heads": 1, "indexer_head_dim": 64,
         "indexer_budget": 16, "indexer_compress_ratio": 4}
TINY = {
    "qwen3": ("qwen3", COMMON | {"num_hidden_layers": 2, "intermediate_size": 64, "tie_word_embeddings": True}),
    "qwen3moe": ("qwen3_moe", COMMON | {"num_hidden_layers": 2, "num_experts": 4, "num_experts_per_tok": 2,
                                        "moe_intermediate_size": 32, "norm_topk_prob": True}),
    "qwen3next": ("qwen3_next", QWEN | MOE | {
        "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}}),
    "qwen4": ("qwen4_text", QWEN | HYPER | {
        "num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"], "intermediate_size": 64,
        "indexer_n_heads": 16, "output_gate_type": None}),
    "qwen4moe": ("qwen4_moe_text", QWEN | MOE | HYPER | {
        "num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"], "indexer_n_heads": 8,
        "ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 4}),
    "qwen35": ("qwen3_5_text", QWEN | {"intermediate_size": 64, "tie_word_embeddings": True}),
    "qwen35moe": ("qwen3_5_moe_text", QWEN | MOE),
    "qwen4exp": ("qwen4_exp_text", QWEN | MOE | {
        "output_gate_type": "sigmoid", "hc_lowrank": 8, "ple_layer_ids": [2], "heads_per_ngram": 2,
        "ngram_vocab_size_base": 50, "split_ngram_parts": 4, "indexer_n_heads": 8, "indexer_kv_heads": 1,
        "indexer_head_dim": 32, "indexer_budget": 16, "indexer_compress_ratio": 4}),
    "llama": ("llama", COMMON | {
        "num_hidden_layers": 2, "intermediate_size": 64,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0,
                            "high_freq_factor": 4.0, "original_max_position_embeddings": 64}}),
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
# The weights of a tiny model under other settings.
VARIANTS = {
    "yarn": ("qwen3", {"rope_parameters": YARN}),
    "yarn-tuned": ("qwen3", {"rope_parameters": YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}}),
    "yarn-attention-factor": ("qwen3", {"rope_parameters": YARN | {"attention_factor": 0.9}}),
    "yarn-indexer": ("qwen4", {"rope_parameters": QWEN["rope_parameters"] | YARN}),
    "unnormalised-experts": ("qwen3moe", {"norm_topk_prob": False}),
}
# fmt: on


def load(name, **options):
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", **options
    ).eval()


def real_golden(key, repo):
    tokenizer, model = AutoTokenizer.from_pretrained(repo), load(repo)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=False)])
    logits = model(ids).logits[0]
    top = logits.topk(32)
    greedy = model.generate(ids, do_sample=False, max_new_tokens=16, output_logits=True, return_dict_in_generate=True)
    best_two = torch.cat(greedy.logits).topk(2).values
    np.savez_compressed(
        HERE / f"{key}.npz",
        model=repo,
        messages=json.dumps(MESSAGES),
        prompt=prompt,
        ids=ids[0].int(),
        top_ids=top.indices.int(),
        top_logits=top.values,
        logsumexp=logits.logsumexp(-1),
        greedy_ids=greedy.sequences[0, ids.shape[1] :].int(),
        greedy_margins=best_two[:, 0] - best_two[:, 1],
    )


def randomise(model):
    """The default initialisation leaves norms at 1 and some layers at 0, which would hide mistakes."""
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            weight.uniform_(-2, 0)
        elif weight.ndim == 1:
            weight.add_(torch.empty_like(weight).uniform_(-0.3, 0.3))
        else:
            weight.normal_(0, 1 if "ngram_embedding" in name else weight.shape[-1] ** -0.5)


def tiny_golden(key, model_type, settings):
    torch.manual_seed(0)
    model, folder = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)), HERE / f"hf-{key}"
    randomise(model)
    shutil.rmtree(folder, ignore_errors=True)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    ids = torch.randint(RESET + 1, settings["vocab_size"], (1, PROMPT_LENGTH))
    ids[0, 17] = RESET
    model = load(folder)
    inv_freq = model.model.rotary_emb.inv_freq
    np.savez_compressed(HERE / f"hf-{key}.npz", ids=ids[0].int(), logits=logits_of(model, ids), inv_freq=inv_freq)
    if key == "qwen3next":
        add_mtp_layer(folder)


def add_mtp_layer(folder):
    """transformers drops a checkpoint's mtp.* tensors, so these are for llama.cpp to judge."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    last = "model.layers.1."
    shapes = {name.replace(last, "layers.0."): each.shape for name, each in tensors.items() if name.startswith(last)}
    shapes |= {f"{name}.weight": (64,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    for name, shape in (shapes | {"fc.weight": (64, 128)}).items():
        tensors[f"mtp.{name}"] = (torch.randn(shape) * shape[-1] ** -0.5).bfloat16()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def variant_golden(key, base, changes):
    settings = json.loads((HERE / f"hf-{base}" / "config.json").read_text()) | changes
    model = load(HERE / f"hf-{base}", config=AutoConfig.for_model(**settings))
    ids = np.load(HERE / f"hf-{base}.npz")["ids"]
    logits = logits_of(model, torch.tensor(ids[None]).long())
    np.savez_compressed(HERE / f"hf-{key}.npz", base=base, changes=json.dumps(changes), ids=ids, logits=logits)


def logits_of(model, ids):
    module = sys.modules[type(model).__module__]
    if not hasattr(module, "select_compression_indices"):
        return model(ids).logits[0]
    with mock.patch.object(module, "select_compression_indices", wraps=module.select_compression_indices) as spy:
        logits = model(ids).logits[0]
    check_no_ties(spy.call_args.args[0][0], model.config.to_dict())
    return logits


def check_no_ties(scores, settings):
    """Engines may break a tie between the last block kept and the first dropped in different ways."""
    block = settings["indexer_compress_ratio"]
    kept = settings["indexer_budget"] // block
    positions = range((kept + 1) * block - 1, PROMPT_LENGTH)
    ranked = [scores[t, : (t + 1) // block].sort(descending=True).values for t in positions]
    assert min(row[kept - 1] - row[kept] for row in ranked) > 1e-3


if __name__ == "__main__":
    print("transformers", transformers.__version__, "torch", torch.__version__)
    torch.set_grad_enabled(False)
    for key in sys.argv[1:] or [*TINY, *VARIANTS, *REAL]:
        if key in TINY:
            tiny_golden(key, *TINY[key])
        elif key in VARIANTS:
            variant_golden(key, *VARIANTS[key])
        else:
            real_golden(key, REAL[key])
