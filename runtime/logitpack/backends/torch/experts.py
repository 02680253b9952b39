"""Experts on the `torch` back end, where each one computes only the tokens that chose it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from logitpack.backends.torch.kernels import ACTIVATIONS, Kernels
from logitpack.backends.torch.packed import Panels
from logitpack.layers.architecture import Activation
from logitpack.layers.basic import Linear
from logitpack.layers.experts import ExpertLinear, Experts, MixtureOfExperts, gated
from logitpack.layers.quantization import Values, select_expert
from logitpack.layers.sharding import Sharding
from logitpack.layers.transformer import Transformer


class _SortedExperts(nn.Module):
    def __init__(self, like: Experts) -> None:
        super().__init__()
        self.clamped_gate, self.dtype = like.clamped_gate, like.down.weight.dtype
        self.activation: Activation = like.activation

    def run_expert(self, expert: int, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if len(x) == 0:  # The last layer computes only the wanted slots, and there may be none.
            return x
        x, order = x.to(self.dtype), chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount().tolist()
        groups = torch.split(order // chosen.shape[1], counts)
        outputs = [
            self.run_expert(expert, x.index_select(0, tokens))
            for expert, tokens in enumerate(groups)
            if counts[expert]
        ]
        # Each token sums its experts in its own order, whatever the other tokens chose.
        rows, table = order.argsort().view_as(chosen), torch.cat(outputs).float()
        return functional.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)


class _PlainExperts(_SortedExperts):
    def __init__(self, like: Experts) -> None:
        super().__init__(like)
        self.gate, self.up, self.down = like.gate, like.up, like.down

    def run_expert(self, expert: int, x: Tensor) -> Tensor:
        def project(linear: ExpertLinear, x: Tensor) -> Tensor:
            y = x @ linear.weight[expert]
            return y if linear.bias is None else y + linear.bias[expert]

        gate, up = project(self.gate, x), project(self.up, x)
        return project(self.down, gated(gate, up, self.activation, self.clamped_gate))


class PackedExpertLinear(nn.Module):
    def __init__(self, panels: list[Panels], part: int = 0) -> None:
        super().__init__()
        self.panels, self.part = panels, part  # There are panels for each expert.

    def install(self, kind: str, stacked: Values, in_bfloat16: bool) -> None:
        for expert, panels in enumerate(self.panels):
            panels.install(kind, self.part, select_expert(stacked, expert), in_bfloat16)


class _PackedExperts(_SortedExperts):
    """The C kernels apply an ordinary gate themselves. A clamped one is left to PyTorch."""

    def __init__(self, like: Experts, kernels: Kernels, sharding: Sharding) -> None:
        super().__init__(like)

        def panels(linear: ExpertLinear, parts: int = 1) -> list[Panels]:
            count, inputs, outputs = linear.weight.shape
            one = Linear(sharding, inputs, outputs, linear.bias is not None)
            return [Panels(kernels, one, parts) for _ in range(count)]

        self.is_fused = like.clamped_gate is None and like.activation in ACTIVATIONS
        self.gate = PackedExpertLinear(panels(like.gate, 2 if self.is_fused else 1))
        if self.is_fused:
            self.up = PackedExpertLinear(self.gate.panels, part=1)
        else:
            self.up = PackedExpertLinear(panels(like.up))
        self.down = PackedExpertLinear(panels(like.down))

    def run_expert(self, expert: int, x: Tensor) -> Tensor:
        gate, up = self.gate.panels[expert], self.up.panels[expert]
        if self.is_fused:
            inner = up.multiply(x, self.activation)
        else:
            inner = gated(gate.multiply(x), up.multiply(x), self.activation, self.clamped_gate)
        return self.down.panels[expert].multiply(inner)


def replace_experts(model: Transformer, kernels: Kernels | None) -> None:
    for module in list(model.modules()):
        if not isinstance(module, MixtureOfExperts):
            continue
        like = module.experts
        if isinstance(like, Experts) and like.kernel == "experts":
            if kernels:
                module.experts = _PackedExperts(like, kernels, model.sharding)
            else:
                module.experts = _PlainExperts(like)
