"""What a model computes, in terms that are the same for every family.

Add a new field at the end of its class, since tuned settings are keyed on the values in order.
If a fast kernel would ignore the field, turn that kernel off: see `Replaceable` in basic.py.
"""

from dataclasses import dataclass, replace
from typing import Literal

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]
Bias = Literal["qkv", "output", "feed_forward", "head", "head_transform"]


@dataclass(frozen=True)
class Rotary:
    """Rotates the first `dims` of each head, pairing entry i with entry i + dims / 2."""

    dims: int
    theta: float
    magnitude: float = 1.0
    # Each pair's speed is divided by this, or by its own entry of it.
    factor: float | tuple[float, ...] = 1.0
    # Pairs that turn more often than `turns[1]` in `trained_length` positions keep their speed,
    # and those below `turns[0]` get the whole factor. `blend` says what happens between.
    blend: Literal["llama3", "yarn", "yarn_unrounded"] | None = None
    turns: tuple[float, float] = (0.0, 0.0)
    trained_length: int = 0
    still_pairs: int = 0  # This many of the slowest pairs do not turn at all.


@dataclass(frozen=True)
class DeltaNet:
    """The sizes of gated DeltaNet. Each key head serves an equal run of the value heads."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int  # The tokens that its convolution covers.


@dataclass(frozen=True)
class RelativeBias:
    """T5's learned bias, by bucket of distance."""

    buckets: int
    max_distance: int
    bidirectional: bool


@dataclass(frozen=True)
class QueryGrowth:
    """Queries are multiplied by 1 + rate * log(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True)
class ClampedGate:
    """gpt-oss's activation: g * sigmoid(alpha * g) * (up + 1), with g and up cut off at `limit`."""

    limit: float
    alpha: float


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """Gated feed-forward networks, of which a router chooses `top_k` for each token."""

    experts: int
    top_k: int
    inner: int  # the width inside each expert
    renormalised: bool = True  # The softmax is over the chosen experts, not over all of them.
    biased: bool = False  # The router and the experts have biases.
    clamped_gate: ClampedGate | None = None
    # The layer's ordinary feed-forward network may stay, as an expert that all tokens share.
    # "gated" scales its output by a learned sigmoid (Qwen3.5). "normed" gives it and the routed
    # experts their own norms, and gives the router learned scales (Gemma 4).
    shared: Literal["gated", "normed"] | None = None


@dataclass(frozen=True)
class Layer:
    """What may differ between the layers of one model."""

    scale: float  # Multiplies the attention scores.
    rotary: Rotary | None = None
    window: int | None = None  # A token sees only those that are fewer than this many away.
    cap: float | None = None  # Attention scores are squashed into (-cap, cap).
    query_growth: QueryGrowth | None = None
    # Each of these sizes, if set, replaces the architecture's.
    kv_heads: int | None = None
    head_dim: int | None = None
    inner: int | None = None
    keys_as_values: bool = False  # The values are the keys, taken before their norm and rotation.
    kv_source: int | None = None  # The earlier layer whose keys and values this one attends to.
    routed: bool = False  # Whether it has the architecture's mixture of experts.
    linear: bool = False  # Whether gated DeltaNet takes the place of attention.
    attention_norm: bool = True  # ModernBERT's first layer reads the normed embedding as it is.


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A stack of layers, with its embedding and head."""

    vocab: int
    width: int
    inner: int  # The width inside the feed-forward network.
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[Layer, ...]
    max_positions: int
    stretches: bool = False  # Whether the model is defined beyond `max_positions` too.

    norm: Literal["rms", "layer"]
    norm_eps: float
    # Norms sit on each branch's input, on its output, on both, or on the sum with the residual.
    norm_at: Literal["input", "output", "both", "sum"] = "input"
    qk_norm: Literal["per_head", "all_heads"] | None = None
    sinks: bool = False  # Each head has a learned score that joins its softmax, with no value.
    value_norm: bool = False  # Each head's values are normed, without a learned weight.
    branch_scale: float = 1.0  # Multiplies each branch's output before it joins the residual.
    layer_scalars: bool = False  # A learned number multiplies each layer's output.
    attention_gate: bool = False  # A sigmoid of the layer's input scales attention's result.
    delta_net: DeltaNet | None = None  # For the layers that are `linear`.
    final_norm: bool = True
    bidirectional: bool = False  # It is an encoder: each token also sees the later ones.
    # Attention and the feed-forward network read the same residual, through one norm or two.
    parallel: Literal["one_norm", "two_norms"] | None = None

    activation: Activation
    gated: bool = False
    mixture: Mixture | None = None
    biases: tuple[Bias, ...] = ()

    embedding_scale: float = 1.0
    embedding_norm: bool = False
    embedding_width: int | None = None  # If set, projections lead to `width` and back.
    layer_input_width: int | None = None  # If set, a token also has an embedding for each layer.
    learned_positions: bool = False
    alibi: bool = False
    relative_bias: RelativeBias | None = None

    logit_scale: float = 1.0
    logit_cap: float | None = None

    encoder: "Architecture | None" = None  # A second stack, which the layers attend to.

    norm_bias: bool = True  # Whether a LayerNorm has one.
    token_types: int = 0  # The rows of a table that tells the two texts of a pair apart.
    # RoBERTa's learned positions count from the row after this id, and do not count that token.
    padding_id: int | None = None
    # A masked language model's head starts with a dense layer, this activation and a norm.
    head_transform: Activation | None = None

    @property
    def position_rows(self) -> int:
        """The size of the table of learned positions."""
        return self.max_positions + (0 if self.padding_id is None else self.padding_id + 1)

    @property
    def output_width(self) -> int:
        """The width of the last hidden state, which the head reads."""
        return self.embedding_width or self.width

    @property
    def local_layers(self) -> frozenset[int]:
        """The layers that need only the end of a sequence: recurrent ones, or else windowed ones.

        A layer that shares its keys and values with one that has no window is not among them.
        """
        layers = dict(enumerate(self.layers))
        if recurrent := frozenset(index for index, layer in layers.items() if layer.linear):
            return recurrent
        sources = {i: i if each.kv_source is None else each.kv_source for i, each in layers.items()}
        whole = {sources[index] for index, layer in layers.items() if layer.window is None}
        return frozenset(index for index in layers if sources[index] not in whole)

    def of_layer(self, index: int) -> "Architecture":
        """This architecture with the sizes that one of its layers has."""
        layer = self.layers[index]
        return replace(
            self,
            kv_heads=layer.kv_heads or self.kv_heads,
            head_dim=layer.head_dim or self.head_dim,
            inner=layer.inner or self.inner,
        )
