"""How `quantization=` rounds a model's matrices as they load."""

from math import ceil

import torch
from torch import Tensor

from logitpack.layers.quantization import (
    Quantization,
    QuantizedMatrix,
    Values,
    dense,
    grouped,
    row_chunks,
)

_INT4_GROUP_SIZE = 32


def quantize(matrix: Values, quantization: Quantization) -> QuantizedMatrix:
    """Round [..., rows, columns] to the nearest levels, unless it is in that form already.

    int8 has one scale for each row, and levels from -127 to 127. int4 has 16 levels that reach
    from the least to the greatest of each 32 columns.
    """
    if isinstance(matrix, QuantizedMatrix):
        if matrix.transposed:
            matrix = matrix.dequantize()
        elif (quantization == "int8" and matrix.is_int8_by_row) or (
            quantization == "int4" and matrix.bits == 4
        ):
            return matrix
    *_, columns = matrix.shape
    size = columns if quantization == "int8" else _INT4_GROUP_SIZE
    codes = torch.empty(matrix.shape, dtype=torch.uint8, device="cpu")
    scales = codes.new_empty((*matrix.shape[:-1], ceil(columns / size)), dtype=torch.float32)
    offsets = None if quantization == "int8" else torch.empty_like(scales)
    for rows in row_chunks(codes):
        part = matrix[..., rows, :] if isinstance(matrix, Tensor) else matrix.rows(rows)
        groups = grouped(dense(part, torch.float32), size)
        least, greatest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        if offsets is None:
            scale, zero = torch.maximum(-least, greatest) / 127, 128
        else:
            scale, zero, groups = (greatest - least) / 15, 0, groups - least
            offsets[..., rows, :] = least[..., 0]
        levels = (groups / scale.clamp_min(torch.finfo().tiny)).round_().add_(zero)
        codes[..., rows, :] = levels.flatten(-2)[..., :columns]
        scales[..., rows, :] = scale[..., 0]
    if offsets is None:
        return QuantizedMatrix(codes=codes, bits=8, group_size=size, scales=scales, zero=128)
    return QuantizedMatrix(codes=codes, bits=4, group_size=size, scales=scales, offsets=offsets)
