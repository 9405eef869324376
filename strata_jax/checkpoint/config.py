"""A model's geometry, whatever file it came from. Frozen and hashable, so it can be static under `jax.jit`."""

from dataclasses import dataclass

USUAL_ROPE_SECTIONS = (11, 11, 10)  # transformers' default


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies the scores
    rope_dims: int  # RoPE turns the pairs (j, j + rope_dims / 2)
    rope_base: float
    rope_divisors: tuple[float, ...] | None = None  # per pair, divides its frequency (for long contexts)
    gated: bool = False  # each head of attn_q is its query rows, then its gate rows
    qk_norm: bool = False
    rope_magnitude: float = 1.0  # multiplies RoPE's cosines and sines (YaRN)
    rope_sections: tuple[int, ...] = USUAL_ROPE_SECTIONS  # pairs that turn by a picture token's time, row and column


@dataclass(frozen=True)
class DeltaConfig:
    """Gated DeltaNet."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    sigmoid_gate: bool  # SiLU otherwise
    grouped: bool = False  # neighbouring value heads share a key head; otherwise head h reads h mod key_heads

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    used: int
    width: int
    shared_width: int  # 0 without a shared expert
    renormalized: bool = True  # the chosen experts' weights sum to 1; otherwise all experts' do


@dataclass(frozen=True)
class HyperConfig:
    """Hyper-connections: the residual is several streams, mixed before each sublayer."""

    streams: int
    rank: int


@dataclass(frozen=True)
class IndexerConfig:
    """Sparse attention: a query reads its best `budget / block` blocks of tokens."""

    heads: int
    dim: int
    block: int
    budget: int  # in tokens


@dataclass(frozen=True)
class NgramConfig:
    """The hashed n-gram table, added to the residual at the start of one layer."""

    layer: int  # counted from 0
    size: int  # the longest n-gram; heads are ordered by n-gram length, from 2
    heads_per_ngram: int
    row_width: int
    conv_taps: int  # dilated by `size`
    reset_token: int
    multipliers: tuple[int, ...]
    head_sizes: tuple[int, ...]
    head_offsets: tuple[int, ...]
    table_scale: float = 1.0  # multiplies the table's values


@dataclass(frozen=True)
class EncoderConfig:
    """The picture encoder: a vision transformer over patches, whose last layer merges 2 x 2 of them into a token."""

    blocks: int
    width: int
    heads: int
    ffn_width: int
    out_width: int  # the language model's
    table_side: int  # the learned positions are a square of so many patches a side
    eps: float = 1e-6
    rope_base: float = 10000.0
    pixel_mean: tuple[float, ...] = (0.5, 0.5, 0.5)  # of red, green and blue, on a scale from 0 to 1
    pixel_std: tuple[float, ...] = (0.5, 0.5, 0.5)

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class ModelConfig:
    architecture: str  # the name of a file in architectures/
    vocab: int
    width: int
    context_length: int
    eps: float
    recurrent: tuple[bool, ...]  # per trunk layer: DeltaNet or attention
    sparse: tuple[bool, ...]  # per trunk layer: whether attention uses the indexer
    attention: AttentionConfig
    ffn_width: int = 0  # of a dense model
    delta: DeltaConfig | None = None
    moe: MoeConfig | None = None
    hyper: HyperConfig | None = None
    indexer: IndexerConfig | None = None
    ngram: NgramConfig | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each sublayer's output
    logit_scale: float = 1.0  # multiplies the logits

    @property
    def layers(self) -> int:
        return len(self.recurrent)

    @property
    def streams(self) -> int:
        return self.hyper.streams if self.hyper else 1
