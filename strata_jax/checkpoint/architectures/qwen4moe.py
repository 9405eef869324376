"""Qwen4 with experts: Flash-Next's layers, with wider index heads."""

from dataclasses import replace

from strata_jax.checkpoint.architectures.qwen4exp import ARCHITECTURE as FLASH_NEXT

_INDEXER = {"indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}

ARCHITECTURE = replace(
    FLASH_NEXT,
    name="qwen4moe",
    transformers=replace(
        FLASH_NEXT.transformers, model_type="qwen4_moe", defaults={**FLASH_NEXT.transformers.defaults, **_INDEXER}
    ),
    gguf=None,
)
