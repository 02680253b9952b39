"""bitsandbytes: int8 with a scale for each row, or 4-bit codes into a table such as NF4."""

import json
from math import ceil, gcd

import torch
from torch import Tensor

from logitpack.checkpoints.files import Stored
from logitpack.checkpoints.quantized._parts import (
    FLOATS,
    Decoders,
    Parts,
    Read,
    inconsistent,
    integer_matrix,
)
from logitpack.families._config import Config
from logitpack.layers.quantization import QuantizedMatrix


def decoders(config: Config) -> Decoders:
    states = (f".weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
    return {".SCB": _eight_bits} | dict.fromkeys(states, _four_bits)


def _eight_bits(parts: Parts, ending: str) -> dict[str, Stored]:
    rows, columns = parts.shape(".weight", 2)
    weight, peaks = parts.take(".weight", [torch.int8]), parts.take(".SCB", FLOATS, (rows,))
    if parts.has(".weight_format") and parts.take(".weight_format", [torch.uint8])().any():
        raise inconsistent(f"{parts.stem}.weight_format is a GPU's tiled layout, not rows")

    def read() -> QuantizedMatrix:
        codes, scales = weight().view(torch.uint8) ^ 128, peaks().float()[:, None] / 127
        return integer_matrix(codes, 8, columns, scales, None, None)

    return parts.weight((rows, columns), read)


def _four_bits(parts: Parts, ending: str) -> dict[str, Stored]:
    text = parts.take(ending, [torch.uint8])().numpy().tobytes()
    try:
        state = json.loads(text)
        (rows, columns), block = state["shape"], state["blocksize"]
        nested_block, offset = (
            state.get("nested_blocksize", 1),
            float(state.get("nested_offset", 0)),
        )
        if not all(type(n) is int and n > 0 for n in (rows, columns, block, nested_block)):
            raise ValueError
    except (AttributeError, KeyError, TypeError, ValueError):
        raise inconsistent(f"{parts.stem}{ending} does not describe a matrix") from None
    entries, blocks = rows * columns, ceil(rows * columns / block)
    # For sharded training, the same bytes may be stored under a float type.
    packed = parts.take(".weight", [torch.uint8, *FLOATS])
    table = parts.take(".weight.quant_map", FLOATS, (16,))
    if "nested_blocksize" in state:
        peaks = _nested_peaks(parts, blocks, nested_block, offset)
    else:
        peaks = parts.take(".weight.absmax", FLOATS, (blocks,))

    def read() -> QuantizedMatrix:
        raw = packed().flatten().view(torch.uint8)
        if len(raw) != ceil(entries / 2):
            raise inconsistent(f"{parts.stem}.weight does not hold {rows} x {columns} codes")
        codes = torch.stack([raw >> 4, raw & 15], 1).flatten()[:entries].view(rows, columns)
        # Blocks run on from one row into the next, so a group is what divides both.
        size = gcd(block, columns)
        scales = peaks().float().repeat_interleave(block // size)[: entries // size].view(rows, -1)
        levels = table().float()
        return QuantizedMatrix(codes=codes, bits=4, group_size=size, scales=scales, table=levels)

    return parts.weight((rows, columns), read)


def _nested_peaks(parts: Parts, count: int, block: int, offset: float) -> Read:
    """With double quantisation, the scales are 8-bit codes with scales of their own."""
    codes = parts.take(".weight.absmax", [torch.uint8], (count,))
    table = parts.take(".weight.nested_quant_map", FLOATS, (256,))
    scales = parts.take(".weight.nested_absmax", FLOATS, (ceil(count / block),))

    def read() -> Tensor:
        own_scales = scales().float()[torch.arange(count, device="cpu") // block]
        return table().float()[codes().int()] * own_scales + offset

    return read
