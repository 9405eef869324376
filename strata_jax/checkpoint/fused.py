"""Matrices that a file stores as one, cut into those that the model multiplies by."""

from strata_jax.checkpoint import views
from strata_jax.checkpoint.config import ModelConfig
from strata_jax.checkpoint.tensor import Tensor


def unfused(name: str, tensor: Tensor, config: ModelConfig, recurrent: bool) -> dict[str, Tensor]:
    """One tensor of a block, which is DeltaNet's if `recurrent`. Any that is not fused comes back as it is."""
    attention, delta = config.attention, config.delta
    if name == "attn_qkv" and not recurrent:
        query_rows = attention.heads * attention.head_dim * (2 if attention.gated else 1)
        queries, rest = views.split_rows(name, tensor, query_rows)
        keys, values = views.split_rows(name, rest, attention.kv_heads * attention.head_dim)
        return {"attn_q": queries, "attn_k": keys, "attn_v": values}
    if delta and name == "ssm_in":  # for each key head: its query, its key, its values and their gates
        value_rows = delta.value_heads // delta.key_heads * delta.value_dim
        runs = (delta.key_dim, delta.key_dim, value_rows, value_rows)
        *convolved, gates = views.deinterleave_rows(name, tensor, delta.key_heads, runs)
        return {"attn_qkv": views.join_rows(name, convolved), "attn_gate": gates}
    if delta and name == "ssm_ba":
        runs_of_heads = [delta.value_heads // delta.key_heads] * 2
        beta, alpha = views.deinterleave_rows(name, tensor, delta.key_heads, runs_of_heads)
        return {"ssm_beta": beta, "ssm_alpha": alpha}
    if pair := _pairs(config).get(name):
        first, second, first_rows = pair
        return dict(zip((first, second), views.split_rows(name, tensor, first_rows), strict=True))
    return {name: tensor}


def _pairs(config: ModelConfig) -> dict[str, tuple[str, str, int]]:
    """Fused name: its two parts, and the rows of the first."""
    pairs = {}
    if config.moe:
        pairs["ffn_gate_up_exps"] = ("ffn_gate_exps", "ffn_up_exps", config.moe.width)
    if config.delta:
        pairs["attn_qkv_gate"] = ("attn_qkv", "attn_gate", config.delta.channels)
        pairs["ssm_beta_alpha"] = ("ssm_beta", "ssm_alpha", config.delta.value_heads)
    if config.hyper:
        for side in ("hc_attn", "hc_ffn"):
            pairs[f"{side}_down_inject"] = (f"{side}_down", f"{side}_inject", config.hyper.rank)
    if config.indexer:
        pairs["indexer.qk_proj"] = ("indexer.q_proj", "indexer.k_proj", config.indexer.heads * config.indexer.dim)
    return pairs
