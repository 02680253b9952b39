"""A whole model, on the meta device until a back end gives it weights."""

import torch
from torch import Tensor, nn

from logitpack.layers.architecture import Architecture
from logitpack.layers.basic import Linear, optional_norm
from logitpack.layers.block import Block
from logitpack.layers.layer_inputs import LayerEmbedding
from logitpack.layers.positions import Positions
from logitpack.layers.quantization import Quantization
from logitpack.layers.sharding import Sharding
from logitpack.layers.vocabulary import Embedding, Head


class Final(nn.Module):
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
        self.blocks = nn.ModuleList(self.layers)  # registers them; the plain list keeps their type
        self.final = Final(architecture, sharding)
        # For each layer, the layer whose part of the KV cache it reads. Only those have a row.
        self.cache_indices = [block.attention.cache_index for block in self.layers]
        self.cache_rows = {i: self.layers[i].attention.cache_row for i in self.cache_indices}


class Transformer(nn.Module):
    """Only holds the parts: back ends call them, since they cut a forward in different places."""

    def __init__(
        self,
        architecture: Architecture,
        ranks: int,
        dtype: torch.dtype,
        max_length: int,
        quantization: Quantization | None = None,
        pads_shards: bool = False,
        keeps_int8: bool = False,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.sharding = sharding = Sharding(
            architecture, ranks, dtype, quantization, pads_shards, keeps_int8
        )
        self.embedding = Embedding(architecture, sharding)
        narrow = architecture.layer_input_width
        self.layer_embedding = LayerEmbedding(architecture, sharding, narrow) if narrow else None
        encoder = architecture.encoder
        self.encoder = Stack(encoder, sharding, max_length) if encoder else None
        self.decoder = Stack(architecture, sharding, max_length)
        self.head = Head(architecture, sharding)
        self.weights = sharding.weights_of(self)
