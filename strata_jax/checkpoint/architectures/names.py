"""What transformers calls the tensors of each kind of sublayer, and what we do. Architectures combine these."""


def mixer(module: str, prefix: str) -> dict[str, str]:
    """One hyper-connection."""
    return {
        f"{module}.hc_norm": f"{prefix}_norm",
        f"{module}.input_mix_weight_down": f"{prefix}_down",
        f"{module}.input_mix_weight_up": f"{prefix}_up",
        f"{module}.block_inject_weight": f"{prefix}_inject",
    }


def _network(module: str, suffix: str) -> dict[str, str]:
    return {f"{module}.{part}_proj": f"ffn_{part}{suffix}" for part in ("gate", "up", "down")}


NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
HYPER_CONNECTIONS = mixer("attn_hyper_connection", "hc_attn") | mixer("mlp_hyper_connection", "hc_ffn")
ATTENTION = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}
INDEXER = {
    "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
    "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
}
DELTANET = {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
DENSE = _network("mlp", "")
EXPERTS = _network("mlp.experts", "_exps") | {
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
}
SHARED_EXPERT = _network("mlp.shared_expert", "_shexp") | {"mlp.shared_expert_gate": "ffn_gate_inp_shexp"}
NGRAM = {
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "ple.conv1d": "ple_conv1d",
    "ple.norm_key": "ple_norm_key",
    "ple.norm_query": "ple_norm_query",
    "ple.norm_conv": "ple_norm_conv",
}
