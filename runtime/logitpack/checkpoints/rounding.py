"""How `quantization=` rounds a model's matrices as they load.

`"int8"` has one scale for each row. `"int4"` gives most matrices 4 bits and the sensitive ones
more, and searches for the scale of each 32 columns.

Users' files store fingerprints, so if a change here moves a weight, origin.py must follow it.
"""

from functools import cache
from math import ceil
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from logitpack.layers.architecture import Architecture
from logitpack.layers.quantization import (
    HEAD,
    Quantization,
    QuantizedMatrix,
    Values,
    dense,
    row_chunks,
)

Bits = Literal[4, 5, 6, 8]
_WIDTHS: tuple[Bits, ...] = (4, 5, 6, 8, 8)
_GROUP_SIZE = 32
# Lloyd's algorithm gave these for bell-shaped groups, whose largest entry takes the negative side.
_LEVELS_OF_4_BITS = (-127, -103, -79, -61, -46, -33, -21, -10, 0, 10, 21, 33, 45, 60, 77, 99)
# By bits, the search tries scales that put a group's largest entry between these two levels.
_PEAK_LEVELS = {4: (-100, -144), 5: (-13, -17), 6: (-27, -33)}
_CANDIDATES = 16
_BINS = 1024  # The search sees an entry in steps of its group's largest over this.


def bits_in_int4(name: str, architecture: Architecture) -> Bits:
    """The bits that `"int4"` gives a weight. In all, they take about as much as GGUF's Q4_K_M."""
    if name == HEAD:
        return 6  # It decides every score directly.
    # Q4_K_M spends a fifth bit where its blocks of 256 do not fit, as in many small models.
    fifth_bit = 1 if architecture.width % 256 else 0
    match name.split("."):
        case [*_, "value" | "strength" | "time_step", _]:
            # These are small, and an error in them reaches every later token.
            extra = 2
        case [*_, "key", _] if architecture.kv_heads < architecture.heads:
            extra = 1  # It is small, and several heads share its errors.
        case [stack, "blocks", index, *_, "down", _]:
            # The first layers write a few huge activations, which the last ones must cancel.
            own = architecture.encoder if stack == "encoder" else None
            depth = len((own or architecture).layers)
            from_an_end = min(int(index), depth - 1 - int(index))
            extra = 2 if from_an_end < max(depth // 6, 1) else 0
        case _:
            extra = 0
    return _WIDTHS[fifth_bit + extra]


def quantize(
    matrix: Values, quantization: Quantization, bits: Bits = 4, magnitudes: Tensor | None = None
) -> QuantizedMatrix:
    """Round [..., rows, columns], unless it is int8 by row already, or for int4, within `bits`.

    Only int4 reads `bits` and `magnitudes`. The latter, [columns], are those of the matrix's
    inputs: the search takes more care of a column whose input is large.
    """
    if isinstance(matrix, QuantizedMatrix):
        has_that_form = matrix.is_int8_by_row if quantization == "int8" else matrix.bits <= bits
        if matrix.transposed:
            matrix = matrix.dequantize()
        elif has_that_form:
            return matrix
    if quantization == "int8" or bits == 8:
        return _by_row(matrix)
    return _by_group(matrix, bits, magnitudes)


def _by_row(matrix: Values) -> QuantizedMatrix:
    """Each row's levels go from -127 to 127."""
    codes = torch.empty(matrix.shape, dtype=torch.uint8, device="cpu")
    scales = codes.new_empty((*matrix.shape[:-1], 1), dtype=torch.float32)
    for rows in row_chunks(codes):
        part = _widened(matrix, rows)
        scale = torch.maximum(-part.amin(-1, keepdim=True), part.amax(-1, keepdim=True)) / 127
        codes[..., rows, :] = (part / scale.clamp_min(torch.finfo().tiny)).round_().add_(128)
        scales[..., rows, :] = scale
    return QuantizedMatrix(codes=codes, bits=8, group_size=codes.shape[-1], scales=scales, zero=128)


def _by_group(matrix: Values, bits: Bits, magnitudes: Tensor | None) -> QuantizedMatrix:
    """Each group gets the candidate scale that leaves it the least squared error.

    Divided by its group's largest, an entry falls in a bin, whose error under each candidate is in
    a table. So `embedding_bag` tries all the candidates in one pass. It adds in order, so the
    result does not depend on the threads or the instruction set.
    """
    *outer, columns = matrix.shape
    tables = _search_tables(bits)
    codes = torch.empty(matrix.shape, dtype=torch.uint8, device="cpu")
    scales = codes.new_empty((*outer, ceil(columns / _GROUP_SIZE)), dtype=torch.float32)
    importance = None if magnitudes is None else _in_groups(_importance(magnitudes))
    for rows in row_chunks(codes):
        groups = _in_groups(_widened(matrix, rows))
        least, greatest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        peaks = torch.where(greatest > -least, greatest, least)
        # A group of zeros gives NaNs here. A NaN among the weights lives on in its group's scale.
        bins = (groups / peaks).nan_to_num_(0).mul_(_BINS).add_(_BINS + 0.5).int()
        factors = None if importance is None else importance.expand_as(bins).flatten(0, -2)
        errors = functional.embedding_bag(
            bins.flatten(0, -2), tables.errors, mode="sum", per_sample_weights=factors
        )
        best = errors.min(1).indices.view(peaks.shape)
        places = bins.add_(best.int() * tables.codes.shape[1]).flatten(-2)
        found = tables.codes.flatten().index_select(0, places.flatten()).view(places.shape)
        codes[..., rows, :] = found[..., :columns]
        scales[..., rows, :] = (peaks / tables.peak_levels[best])[..., 0]
    return QuantizedMatrix(
        codes=codes,
        bits=bits,
        group_size=_GROUP_SIZE,
        scales=_shortened(scales),
        zero=0 if bits == 4 else 2 ** (bits - 1),
        table=tables.levels if bits == 4 else None,
    )


class _SearchTables(NamedTuple):
    levels: Tensor  # [2 ** bits]
    peak_levels: Tensor  # [candidates]: a group's largest entry, over its scale
    codes: Tensor  # [candidates, bins]: the code of the nearest level
    errors: Tensor  # [bins, candidates]: the square of its error, if the largest entry is 1


@cache
def _search_tables(bits: Bits) -> _SearchTables:
    def floats(values: range | tuple[int, ...]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device="cpu")

    half, (first, last) = 2 ** (bits - 1), _PEAK_LEVELS[bits]
    levels = floats(_LEVELS_OF_4_BITS if bits == 4 else range(-half, half))
    peak_levels = first + floats(range(_CANDIDATES)) * ((last - first) / _CANDIDATES)
    exact = peak_levels[:, None] * floats(range(-_BINS, _BINS + 1)) / _BINS
    codes = torch.bucketize(exact, (levels[:-1] + levels[1:]) / 2)
    errors = ((levels[codes] - exact) / peak_levels[:, None]).square()
    return _SearchTables(levels, peak_levels, codes.to(torch.uint8), errors.T.contiguous())


def _importance(magnitudes: Tensor) -> Tensor:
    """The squares, each raised to the next power of two so that products with it are exact."""
    squares = magnitudes.float().square().clamp(2**-40, 2**40)
    return squares / squares.frexp().mantissa


def _shortened(scales: Tensor) -> Tensor:
    """Rounded to float16 if the largest is in its range, so that the kernels keep 16 bits."""
    limits = torch.finfo(torch.float16)
    return scales.half().float() if limits.tiny <= scales.abs().max() <= limits.max else scales


def _widened(matrix: Values, rows: slice) -> Tensor:
    part = matrix[..., rows, :] if isinstance(matrix, Tensor) else matrix.rows(rows)
    return dense(part, torch.float32)


def _in_groups(values: Tensor) -> Tensor:
    """[..., groups, size], on the CPU. Zeros fill a short last group, as they have no error."""
    if lacking := -values.shape[-1] % _GROUP_SIZE:
        values = functional.pad(values, (0, lacking))
    return torch.unflatten(values.cpu().contiguous(), -1, (-1, _GROUP_SIZE))
