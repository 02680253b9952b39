"""Experts on the `torch` back end, where each one computes only the tokens that chose it."""

from dataclasses import astuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from logitpack.backends.torch.kernels import ACTIVATIONS, Handle, Kernels, array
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
        self.gate, self.up, self.down = like.gate, like.up, like.down

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if len(x) == 0:  # The last layer computes only the wanted slots, and there may be none.
            return x
        x, order = x.to(self.dtype), chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount().tolist()
        groups = torch.split(order // chosen.shape[1], counts)
        outputs = [
            self._run_expert(expert, x.index_select(0, tokens))
            for expert, tokens in enumerate(groups)
            if counts[expert]
        ]
        # Each token sums its experts in its own order, whatever the other tokens chose.
        rows, table = order.argsort().view_as(chosen), torch.cat(outputs).float()
        return functional.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)

    def _run_expert(self, expert: int, x: Tensor) -> Tensor:
        def project(linear: ExpertLinear, x: Tensor) -> Tensor:
            y = x @ linear.weight[expert]
            return y if linear.bias is None else y + linear.bias[expert]

        gate, up = project(self.gate, x), project(self.up, x)
        return project(self.down, gated(gate, up, self.activation, self.clamped_gate))


class PackedExpertLinear(nn.Module):
    def __init__(self, like: ExpertLinear, kernels: Kernels, sharding: Sharding) -> None:
        super().__init__()
        count, inputs, outputs = like.weight.shape
        one = Linear(sharding, inputs, outputs, like.bias is not None)
        self._panels = [Panels(kernels, one) for _ in range(count)]

    def install(self, kind: str, stacked: Values, in_bfloat16: bool) -> None:
        for expert, panels in enumerate(self._panels):
            panels.install(kind, 0, select_expert(stacked, expert), in_bfloat16)

    def handles(self) -> tuple[Handle, ...]:
        return tuple(panels.handles[0] for panels in self._panels)


class PackedExperts(nn.Module):
    def __init__(self, like: Experts, kernels: Kernels, sharding: Sharding) -> None:
        super().__init__()
        self._kernels, self._activation = kernels, ACTIVATIONS.index(like.activation)
        self._clamp = None if like.clamped_gate is None else astuple(like.clamped_gate)
        self.gate, self.up, self.down = (
            PackedExpertLinear(each, kernels, sharding) for each in (like.gate, like.up, like.down)
        )

    def handle(self) -> Handle:
        """Of the weights as they are now."""
        gates, ups, downs = self.gate.handles(), self.up.handles(), self.down.handles()
        return self._kernels.experts(gates, ups, downs, self._activation, self._clamp)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        y, ids, threads = x.new_empty(x.shape), chosen.int().numpy(), torch.get_num_threads()
        self._kernels.run_experts(self.handle(), array(x), ids, array(weights), y.numpy(), threads)
        return y


def replace_experts(model: Transformer, kernels: Kernels | None) -> None:
    for module in list(model.modules()):
        if not isinstance(module, MixtureOfExperts):
            continue
        like = module.experts
        if isinstance(like, Experts) and like.kernel == "experts":
            if kernels and like.activation in ACTIVATIONS:
                module.experts = PackedExperts(like, kernels, model.sharding)
            else:
                module.experts = _SortedExperts(like)
