"""The dense layers that the host applies to one vector for each input, such as a classifier's."""

from collections.abc import Mapping

import numpy as np
import torch
from torch.nn import functional

from logitpack.arrays import Floats
from logitpack.families import Family
from logitpack.layers.basic import ACTIVATIONS


def shapes(family: Family) -> dict[str, tuple[int, ...]]:
    """Those of the tensors that the layers need, by name."""
    found, width = dict[str, tuple[int, ...]](), family.architecture.output_width
    for layer in family.projections:
        found[f"{layer.module}.weight"], width = (layer.outputs, width), layer.outputs
        if layer.bias:
            found[f"{layer.module}.bias"] = (width,)
        if layer.norm:
            found[f"{layer.norm}.weight"] = (width,)
        if layer.norm and family.architecture.norm_bias:
            found[f"{layer.norm}.bias"] = (width,)
    return found


def apply(family: Family, tensors: Mapping[str, Floats], vectors: np.ndarray) -> np.ndarray:
    """It computes in float64, so that a result does not depend on the others in `vectors`."""

    def weights_of(module: str) -> list[torch.Tensor]:
        names = (name for name in (f"{module}.weight", f"{module}.bias") if name in tensors)
        return [torch.from_numpy(tensors[name]).double() for name in names]

    x = torch.from_numpy(vectors).double()
    for layer in family.projections:
        x = functional.linear(x, *weights_of(layer.module))
        if layer.activation:
            x = x.tanh() if layer.activation == "tanh" else ACTIVATIONS[layer.activation](x)
        if layer.norm:
            weight, *bias = weights_of(layer.norm)
            x = functional.layer_norm(x, x.shape[-1:], weight, eps=family.architecture.norm_eps)
            x = sum(bias, x)
    return x.numpy()
