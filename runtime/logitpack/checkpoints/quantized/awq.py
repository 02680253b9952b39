"""AWQ: 4-bit integers packed along the outputs, with a scale and a zero for each group."""

from math import ceil

import torch
from torch import Tensor

from logitpack.checkpoints.bits import planes
from logitpack.checkpoints.files import Stored
from logitpack.checkpoints.quantized._parts import FLOATS, Decoders, Parts, integer_matrix
from logitpack.families._config import Config
from logitpack.layers.quantization import QuantizedMatrix


def decoders(config: Config) -> Decoders:
    for key in ("version", "format", "checkpoint_format"):
        if str(config.get(key) or "gemm").lower() != "gemm":
            config.refuse(key, "logitpack reads only AWQ's gemm layout")
    if config.get("backend") == "llm-awq":
        config.refuse("backend", "logitpack reads only AWQ's gemm layout")
    if config.size("bits", "w_bit", default=4) != 4:
        config.refuse("bits", "logitpack reads only 4-bit AWQ")
    by_row = config.get("group_size") == -1
    group_size = None if by_row else config.size("group_size", "q_group_size", default=128)

    def decode(parts: Parts, ending: str) -> dict[str, Stored]:
        columns, width = parts.shape(".qweight", 2)
        size = min(group_size or columns, columns)
        count = ceil(columns / size)
        codes = parts.take(".qweight", [torch.int32])
        zeros = parts.take(".qzeros", [torch.int32], (count, width))
        scales = parts.take(".scales", FLOATS, (count, 8 * width))

        def read() -> QuantizedMatrix:
            return integer_matrix(
                _by_output(codes()), 4, size, scales().T, _by_output(zeros()), None
            )

        return parts.weight((8 * width, columns), read)

    return {".qweight": decode}


def _by_output(packed: Tensor) -> Tensor:
    """[n, outputs / 8] to [outputs, n]. An int32 holds outputs in the order 0 2 4 6 1 3 5 7."""
    stored: Tensor = planes(packed.contiguous().view(torch.uint8), 4, 1).unflatten(1, (-1, 2, 4))
    return stored.permute(1, 3, 2, 0).reshape(-1, len(packed))
