"""Gated DeltaNet, which takes the place of attention. The back end supplies its recurrence."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from logitpack.layers.architecture import Architecture
from logitpack.layers.attention import CacheRow, View
from logitpack.layers.basic import Linear, Norm
from logitpack.layers.delta_rule import LEAST_LOG_DECAY, DeltaInputs, row_sizes
from logitpack.layers.sharding import Sharding, Weight


class GatedDeltaNet(nn.Module):
    def __init__(self, architecture: Architecture, sharding: Sharding, index: int) -> None:
        super().__init__()
        whole, width = architecture.delta_net, architecture.width
        assert whole
        self.index = self.cache_index = index
        self.shape = replace(
            whole,
            key_heads=sharding.size("delta_key_heads"),
            value_heads=sharding.size("delta_value_heads"),
        )
        self.cache_row = CacheRow(sum(row_sizes(self.shape)), sharding.dtype)
        self.query_key_value = Linear(sharding, width, "delta_channels")
        taps = sharding.declare(Weight(("delta_channels", 1, whole.taps), torch.float32))
        self.convolution = nn.ParameterDict({"weight": taps})
        self.strength = Linear(sharding, width, "delta_value_heads")
        self.time_step = Linear(sharding, width, "delta_value_heads")
        self.dt_bias = sharding.declare(Weight(("delta_value_heads",), torch.float32))
        self.A_log = sharding.declare(Weight(("delta_value_heads",), torch.float32))
        self.gate = Linear(sharding, width, "delta_value")
        self.norm = Norm(architecture, sharding, whole.value_dim)
        self.output = Linear(sharding, "delta_value", width)

    def forward(self, x: Tensor, view: View) -> Tensor:
        time_step = functional.softplus(self.time_step(x).float() + self.dt_bias)
        inputs = DeltaInputs(
            self.shape,
            self.query_key_value(x),
            self.convolution["weight"][:, 0],
            torch.sigmoid(self.strength(x).float()),
            (-torch.exp(self.A_log) * time_step).clamp(min=LEAST_LOG_DECAY),
        )
        mixed = view.wanted(self.index, view.delta_rule(self.index, inputs))
        normed = self.norm(mixed.unflatten(1, (-1, self.shape.value_dim))).flatten(1)
        gate = functional.silu(self.gate(view.wanted(self.index, x)).float())
        outputs: Tensor = self.output(normed * gate)
        return outputs
