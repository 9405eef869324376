"""The operations over whole sequences, in forms that JAX can differentiate and batch, on any device.

They keep no cache, and their activations stay float32. Each recomputes in the backward pass what would be too large to
keep: dequantised weights, attention scores and recurrent states.
"""

from pallas_kernels.differentiable.attention import causal_attention
from pallas_kernels.differentiable.deltanet import gated_delta
from pallas_kernels.differentiable.full_attention import full_attention
from pallas_kernels.differentiable.products import apply_experts, product

__all__ = ["apply_experts", "causal_attention", "full_attention", "gated_delta", "product"]
