"""gpt-oss's experts: 4-bit floats, with a power of two for each 32."""

from functools import partial

import torch

from logitpack.checkpoints.bits import FLOAT4, planes
from logitpack.checkpoints.files import Stored
from logitpack.checkpoints.quantized._parts import Decoders, Parts, scale_values
from logitpack.families._config import Config
from logitpack.layers.quantization import QuantizedMatrix

# The projections in each stored tensor. Their rows alternate.
_PROJECTIONS = {".gate_up_proj": ("gate_proj", "up_proj"), ".down_proj": ("down_proj",)}


def decoders(config: Config) -> Decoders:
    return {f"{name}_blocks": _decode for name in _PROJECTIONS}


def _decode(parts: Parts, ending: str) -> dict[str, Stored]:
    """The experts come one by one, so that no more than one is ever unpacked."""
    fused = ending.removesuffix("_blocks")
    names, (experts, rows, groups, _) = _PROJECTIONS[fused], parts.shape(ending, 4)
    blocks = parts.take(ending, [torch.uint8], (experts, rows, groups, 16))
    scales = parts.take(f"{fused}_scales", [torch.uint8], (experts, rows, groups))

    def read(expert: int, first: int) -> QuantizedMatrix:
        own = expert, slice(first, None, len(names))
        codes, powers = planes(blocks()[own].flatten(1), 4, 1), scale_values(scales()[own])
        return QuantizedMatrix(codes=codes, bits=4, group_size=32, scales=powers, table=FLOAT4)

    return {
        f"{parts.stem}.{expert}.{name}.weight": Stored(
            (len(range(first, rows, len(names))), 32 * groups),
            partial(read, expert, first),
            outputs_first=True,
        )
        for expert in range(experts)
        for first, name in enumerate(names)
    }
