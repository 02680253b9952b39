"""Gemma 4's per-layer embeddings: a narrow input for each layer, made from the token alone."""

from torch import Tensor, nn

from logitpack.layers.architecture import Architecture
from logitpack.layers.basic import ACTIVATIONS, Linear, Norm
from logitpack.layers.sharding import Sharding
from logitpack.layers.vocabulary import Table


class LayerEmbedding(nn.Module):
    """Mixes a second embedding table with a projection of the first."""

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


class LayerInput(nn.Module):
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
