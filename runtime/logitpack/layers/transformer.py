"""A whole model and its layers, on the meta device until a back end gives it weights.

The residual stream is float32, whatever the weights' type.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from logitpack.layers.architecture import Architecture, Layer
from logitpack.layers.attention import CrossAttention, GatedDeltaNet, SelfAttention, View
from logitpack.layers.basic import (
    ACTIVATIONS,
    KERNEL_ACTIVATIONS,
    FeedForward,
    Linear,
    Norm,
    Replaceable,
    optional_norm,
)
from logitpack.layers.experts import MixtureOfExperts
from logitpack.layers.positions import Positions
from logitpack.layers.quantization import Quantization
from logitpack.layers.sharding import Sharding, Weight
from logitpack.layers.vocabulary import Embedding, Head, HeadTransform, Table


class Residual(nn.Module):
    """The norms around one branch."""

    def __init__(self, architecture: Architecture, sharding: Sharding, normed: bool = True) -> None:
        super().__init__()
        at = architecture.norm_at if normed else None
        self.dtype, self.scale = sharding.dtype, architecture.branch_scale
        self.input = optional_norm(at in ("input", "both"), architecture, sharding)
        self.output = optional_norm(at in ("output", "both"), architecture, sharding)
        self.sum = optional_norm(at == "sum", architecture, sharding)

    def enter(self, hidden: Tensor) -> Tensor:
        normed: Tensor = self.input(hidden)
        return normed.to(self.dtype)

    def leave(self, hidden: Tensor, branch: Tensor) -> Tensor:
        branch = self.output(branch).float()
        total: Tensor = self.sum(hidden + (branch if self.scale == 1 else branch * self.scale))
        return total


class _LayerEmbedding(nn.Module):
    """Gemma 4's narrow input for each layer, which is made from the token alone.

    It mixes a second embedding table with a projection of the first.
    """

    def __init__(self, architecture: Architecture, sharding: Sharding, width: int) -> None:
        super().__init__()
        self.width, self.projection_scale = width, architecture.width**-0.5
        total = len(architecture.layers) * width
        self.tokens = Table(sharding, "vocab", total)
        self.projection = Linear(sharding, architecture.width, total)
        self.norm = Norm(architecture, sharding, width)

    def forward(self, ids: Tensor, embedded: Tensor) -> list[Tensor]:
        """Float32 [tokens, width] for each layer."""
        projected = self.projection(embedded).float() * self.projection_scale
        normed = self.norm(projected.unflatten(1, (-1, self.width))).flatten(1)
        inputs: Tensor = (normed + self.tokens(ids) * self.width**0.5) * 0.5**0.5
        return [inputs[:, at : at + self.width] for at in range(0, inputs.shape[1], self.width)]


class _LayerInput(nn.Module):
    """A layer's last branch, in which the residual stream gates that layer's input."""

    def __init__(self, architecture: Architecture, sharding: Sharding, width: int) -> None:
        super().__init__()
        self.activation = architecture.activation
        self.gate = Linear(sharding, architecture.width, width)
        self.output = Linear(sharding, width, architecture.width)
        self.norm = Norm(architecture, sharding, architecture.width)

    def forward(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        gated = ACTIVATIONS[self.activation](self.gate(hidden).float()) * inputs
        outputs: Tensor = self.norm(self.output(gated))
        return outputs


class Block(Replaceable):
    """One transformer layer."""

    def __init__(self, architecture: Architecture, sharding: Sharding, index: int) -> None:
        super().__init__()
        layer, architecture = architecture.layers[index], architecture.of_layer(index)
        sharding = sharding.of_layer(architecture)
        self.index, self.parallel = index, architecture.parallel
        mixer = GatedDeltaNet if layer.linear else SelfAttention
        self.attention: GatedDeltaNet | SelfAttention = mixer(architecture, sharding, index)
        self.attention_norms = Residual(architecture, sharding, layer.attention_norm)
        self.cross = CrossAttention(architecture, sharding, index) if architecture.encoder else None
        self.cross_norms = Residual(architecture, sharding, self.cross is not None)
        mixture = architecture.mixture if layer.routed else None
        self.mixture = MixtureOfExperts(architecture, mixture, sharding) if mixture else None
        is_dense = mixture is None or mixture.shared is not None
        self.feed_forward = FeedForward(architecture, sharding) if is_dense else None
        self.feed_forward_norms = Residual(architecture, sharding, self.parallel != "one_norm")
        narrow, scalar = architecture.layer_input_width, Weight((1,), torch.float32)
        self.layer_input = _LayerInput(architecture, sharding, narrow) if narrow else None
        self.layer_scalar = sharding.declare(scalar) if architecture.layer_scalars else None

        # kernels/cpu/block.c runs a whole layer: self-attention or gated DeltaNet, a feed-forward
        # network or experts, and their norms, gates and biases, in any arrangement.
        known = Layer(layer.scale, layer.rotary, layer.window, layer.cap)
        known = replace(known, attention_norm=layer.attention_norm)
        has_extras = (
            layer != replace(known, routed=layer.routed, linear=layer.linear)
            or (mixture and mixture.shared == "normed")
            or architecture.activation not in KERNEL_ACTIVATIONS
            or architecture.encoder
            or architecture.value_norm
            or architecture.layer_input_width
            or architecture.layer_scalars
        )
        if not has_extras and self.parts_have_kernels():
            self.kernel = "block"

    def forward(self, hidden: Tensor, view: View, inputs: Tensor | None = None) -> Tensor:
        """`inputs` are this layer's embeddings of all the tokens, if the model has such."""
        hidden = self._attend_and_feed_forward(hidden, view)
        if self.layer_input is not None:
            assert inputs is not None
            hidden = hidden + self.layer_input(hidden, view.wanted(self.index, inputs))
        return hidden if self.layer_scalar is None else hidden * self.layer_scalar

    def _attend_and_feed_forward(self, hidden: Tensor, view: View) -> Tensor:
        normed = self.attention_norms.enter(hidden)
        before = view.wanted(self.index, hidden)
        hidden = self.attention_norms.leave(before, self.attention(normed, view))
        if self.cross is not None:
            attended = self.cross(self.cross_norms.enter(hidden), view)
            hidden = self.cross_norms.leave(hidden, attended)
        if self.parallel == "one_norm":
            normed = view.wanted(self.index, normed)
        else:
            normed = self.feed_forward_norms.enter(before if self.parallel else hidden)
        return self.feed_forward_norms.leave(hidden, self._feed_forward(hidden, normed, view))

    def _feed_forward(self, hidden: Tensor, normed: Tensor, view: View) -> Tensor:
        outputs = None if self.feed_forward is None else self.feed_forward(normed)
        if self.mixture is not None:
            outputs = self.mixture(hidden, normed, outputs, partial(view.top_experts, self.index))
        assert isinstance(outputs, Tensor)
        return outputs


class _Final(nn.Module):
    """From the last layer's output to the last hidden state."""

    def __init__(self, architecture: Architecture, sharding: Sharding) -> None:
        super().__init__()
        width, narrow = architecture.width, architecture.embedding_width
        self.norm = optional_norm(architecture.final_norm, architecture, sharding)
        self.projection = Linear(sharding, width, narrow) if narrow else nn.Identity()

    def forward(self, hidden: Tensor) -> Tensor:
        last: Tensor = self.projection(self.norm(hidden))
        return last.float()


class Stack(nn.Module):
    def __init__(self, architecture: Architecture, sharding: Sharding, max_length: int) -> None:
        super().__init__()
        self.positions = Positions(architecture, sharding, max_length)
        depth = len(architecture.layers)
        self.layers = [Block(architecture, sharding, index) for index in range(depth)]
        # This registers the layers, and the plain list keeps their type.
        self.blocks = nn.ModuleList(self.layers)
        self.final = _Final(architecture, sharding)
        # These say whose part of the KV cache each layer reads. Only those layers have a row.
        self.cache_indices = [block.attention.cache_index for block in self.layers]
        self.cache_rows = {i: self.layers[i].attention.cache_row for i in self.cache_indices}
        self.local_layers = architecture.local_layers
        mixers = (block.attention for block in self.layers)
        self.delta_nets = {each.index: each for each in mixers if isinstance(each, GatedDeltaNet)}


class Transformer(Replaceable):
    """It only holds the parts. Back ends call them, as each cuts a forward in its own places."""

    def __init__(
        self,
        architecture: Architecture,
        ranks: int,
        dtype: torch.dtype,
        max_length: int,
        quantization: Quantization | None = None,
        pads_shards: bool = False,
        keeps_int8: bool = False,
        ties_head: bool = False,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.sharding = sharding = Sharding(
            architecture, ranks, dtype, quantization, pads_shards, keeps_int8
        )
        self.embedding = Embedding(architecture, sharding)
        narrow = architecture.layer_input_width
        self.layer_embedding = _LayerEmbedding(architecture, sharding, narrow) if narrow else None
        encoder = architecture.encoder
        self.encoder = Stack(encoder, sharding, max_length) if encoder else None
        self.decoder = Stack(architecture, sharding, max_length)
        is_masked = architecture.head_transform is not None
        self.head_transform = HeadTransform(architecture, sharding) if is_masked else nn.Identity()
        self.head = Head(architecture, sharding)
        self.weights = sharding.weights_of(self)
        if ties_head:  # `weights` still lists the head's, since a checkpoint may part the two.
            self.head.tie(self.embedding.tokens)

        # One call goes from the tokens to the last hidden state, through the embedding's table and
        # scale, every block, and the last norm.
        has_extras = (
            architecture.embedding_width
            or architecture.learned_positions
            or architecture.embedding_norm
            or architecture.token_types
        )
        if architecture.final_norm and not has_extras and self.parts_have_kernels():
            self.kernel = "decode_step"
