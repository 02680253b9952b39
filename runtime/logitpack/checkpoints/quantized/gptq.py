"""GPTQ: integers packed along the inputs, with a scale and a zero for each group of inputs."""

from math import ceil

import torch
from torch import Tensor

from logitpack.checkpoints.bits import unpack
from logitpack.checkpoints.files import Stored
from logitpack.checkpoints.quantized._parts import (
    FLOATS,
    Decoders,
    Parts,
    inconsistent,
    integer_matrix,
    words,
)
from logitpack.families._config import Config
from logitpack.layers.quantization import QuantizedMatrix

_ZERO_SHIFTS = {"gptq": 1, "gptq_v2": 0}  # The older format stores each zero less one.
_BITS = (2, 3, 4, 8)


def decoders(config: Config) -> Decoders:
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    shift = config.choice(key, _ZERO_SHIFTS, "gptq")
    for key in ("is_marlin_format", "rotation", "adapter"):
        if config.get(key):
            config.refuse(key, "logitpack reads only plain GPTQ")
    if (usual_bits := config.size("bits")) not in _BITS:
        config.refuse("bits", "logitpack reads 2, 3, 4 or 8")
    usual_size = None if config.get("group_size") == -1 else config.size("group_size", default=128)
    symmetric = config.flag("sym", False) and not config.get("dynamic")

    def decode(parts: Parts, ending: str) -> dict[str, Stored]:
        (height, rows), bits, size = parts.shape(".qweight", 2), usual_bits, usual_size
        if config.get("dynamic"):  # Modules then have settings of their own, which shapes reveal.
            bits = parts.shape(".qzeros", 2)[1] * 32 // rows
            if bits not in _BITS:
                raise inconsistent(f"{parts.stem}.qzeros holds numbers of {bits} bits")
            size = ceil(height * 32 // bits / parts.shape(".scales", 2)[0])
        if bits == 3 and shift and not symmetric and "gptqmodel" in repr(config.get("meta")):
            config.refuse(
                "meta",
                "GPTQModel's releases store 3-bit zeros in differing ways unless they are "
                "symmetric; save the model in its gptq_v2 format",
            )
        columns = height * 32 // bits
        size = min(size or columns, columns)
        count = ceil(columns / size)
        packed = parts.take(".qweight", [torch.int32])
        packed_zeros = parts.take(".qzeros", [torch.int32], (count, words(rows, bits)))
        scales = parts.take(".scales", FLOATS, (count, rows))
        groups = None
        if parts.has(".g_idx") or (config.get("desc_act") and count > 1):
            groups = parts.take(".g_idx", [torch.int32, torch.int64], (columns,))

        def read() -> QuantizedMatrix:
            codes = unpack(packed().T, bits, columns)
            zeros = _zeros(packed_zeros(), bits, rows, shift)
            if symmetric and (zeros != 2 ** (bits - 1)).any():
                raise inconsistent(
                    f"the config sets sym, but {parts.stem}.qzeros does not hold the middle code; "
                    "check sym and checkpoint_format"
                )
            return integer_matrix(codes, bits, size, scales().T, zeros.T, groups and groups())

        return parts.weight((rows, columns), read)

    return {".qweight": decode}


def _zeros(packed: Tensor, bits: int, count: int, shift: int) -> Tensor:
    """GPTQModel subtracts the shift from whole words, so a zero of 0 borrows from its neighbour."""
    if bits == 3:  # These straddle words, and are shifted one by one.
        return (unpack(packed, bits, count) + shift) & 7
    in_every_field = shift * (2**32 - 1) // (2**bits - 1)
    return unpack(packed + in_every_field, bits, count)
