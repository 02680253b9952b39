"""The packed form in which the C kernels take a matrix.

A matrix keeps the type, or the number of bits, in which its weights were stored.
kernels/cpu/kernels.h gives the layouts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from logitpack.arrays import Floats
from logitpack.backends.torch.kernels import Handle, Kernels, Storage, optional_array
from logitpack.backends.torch.memory import empty_weights
from logitpack.layers.quantization import QuantizedMatrix, Values

_STRIP, _STEP_BYTES, _CHUNK = 32, 128, 32
_WHOLE_ROW = 2**30  # This is the size of a group that has all the inputs.
_FLOATS = {
    torch.float32: Storage.FLOAT32,
    torch.bfloat16: Storage.BFLOAT16,
    torch.float16: Storage.FLOAT16,
}
_ENTRIES_AT_ONCE = 2**19  # Packing goes in pieces, so that it needs no copy of a large matrix.
# For a smaller matrix, PyTorch's threads would mostly spin, on cores that the tokenizer loads on.
_WORTH_THREADS = 2**22


class _Quantization(NamedTuple):
    bits: int
    zero: int
    table: Tensor | None
    group_size: int
    scales: Tensor
    block_scales: Tensor | None


@dataclass(frozen=True)
class PackedMatrix:
    storage: Storage
    outputs: int
    inputs: int
    codes: Tensor
    quantization: _Quantization | None = None
    order: Tensor | None = None  # If set, the matrix multiplies `x[:, order]`.

    def handle(
        self, kernels: Kernels, bias: Floats | None = None, rounds_inputs: bool = False
    ) -> Handle:
        arrays = None
        if self.quantization:
            bits, zero, table, group_size, scales, block_scales = self.quantization
            shift = group_size.bit_length() - 1
            levels, blocks = optional_array(table), optional_array(block_scales)
            arrays = bits, zero, levels, shift, scales.numpy(), blocks
        codes = self.codes.numpy()
        return kernels.matrix(
            self.storage, self.inputs, self.outputs, codes, arrays, bias, rounds_inputs
        )


def pack(values: Values, in_bfloat16: bool = False) -> PackedMatrix:
    """`values` is [outputs, inputs]. A quantised form that the kernels lack becomes floats."""
    if isinstance(values, QuantizedMatrix):
        if storage := _quantized_storage(values):
            return _pack_quantized(values, storage)
        values = values.dequantize()
    dtype = values.dtype if values.dtype in _FLOATS else torch.float32
    if in_bfloat16:
        dtype = torch.bfloat16
    outputs, inputs = values.shape
    steps = ceil(inputs * dtype.itemsize / 4)
    codes = _pack_steps(values, steps, partial(_float_units, dtype=dtype))
    return PackedMatrix(_FLOATS[dtype], outputs, inputs, codes)


def in_strips(values: Tensor) -> Tensor:
    """[outputs, ...] to [strips, ..., _STRIP], with zeros for the outputs that are lacking."""
    if lacking := -len(values) % _STRIP:
        values = torch.cat([values, values.new_zeros(lacking, *values.shape[1:])])
    return torch.unflatten(values, 0, (-1, _STRIP)).movedim(1, -1)


def _pack_steps(values: Tensor, steps: int, units_of: Callable[[Tensor], Tensor]) -> Tensor:
    """`units_of` turns some rows into [rows, units], where a unit's bytes stay together."""
    outputs, inputs = values.shape
    codes = empty_weights((ceil(outputs / _STRIP), steps, _STEP_BYTES), torch.uint8)
    count = max(_ENTRIES_AT_ONCE // (_STRIP * inputs), 1)
    for place, part in zip(codes.split(count), values.split(count * _STRIP), strict=True):
        units = in_strips(units_of(part))
        to = place.view(units.dtype).view(units.shape)
        if outputs * inputs >= _WORTH_THREADS:
            to.copy_(units)
        else:
            np.copyto(to.numpy(), units.numpy())
    return codes


def _float_units(rows: Tensor, dtype: torch.dtype) -> Tensor:
    rows = rows.detach().to("cpu", dtype)
    if dtype == torch.float32:
        return rows
    if rows.shape[1] % 2 or rows.storage_offset() % 2:  # The padding makes an aligned copy.
        rows = functional.pad(rows, (0, rows.shape[1] % 2))
    return rows if dtype == torch.float16 else _words(rows)


def _code_units(rows: Tensor, bits: int) -> Tensor:
    rows = functional.pad(rows, (0, -rows.shape[1] % _CHUNK))
    if bits == 8:
        return _words(rows)
    quads, low = torch.unflatten(_words(rows), 1, (-1, _CHUNK // 4)), 4 if bits >= 4 else 2
    if bits == low:
        return _joined(quads, bits).flatten(1)
    fields = [(quads, low), (quads >> low, bits - low)]
    steps = [_joined(each & 0x01010101 * (2**width - 1), width) for each, width in fields]
    return torch.cat(steps, 2).flatten(1)


def _words(rows: Tensor) -> Tensor:
    return rows.flatten().contiguous().view(torch.int32).view(len(rows), -1)


def _joined(quads: Tensor, width: int) -> Tensor:
    """Neighbouring words, whose bytes hold `width` bits each, fill the bytes of one."""
    count = 8 // width
    return reduce(torch.bitwise_or, (quads[..., i::count] << i * width for i in range(count)))


def _group_size(values: QuantizedMatrix) -> int:
    """The kernels take powers of two. A group of another size repeats its scale."""
    size = values.group_size
    return _WHOLE_ROW if size >= values.shape[1] else size & -size


def _quantized_storage(values: QuantizedMatrix) -> Storage | None:
    if values.transposed or _group_size(values) < _CHUNK // 2:
        return None
    if values.table is None or (values.bits == 4 and _to_integers(values.table)):
        return Storage.INTEGER
    if values.bits == 4:
        return Storage.TABLE4
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    e4m3 = codes.view(torch.float8_e4m3fn).float()
    is_number = ~e4m3.isnan()
    is_e4m3 = torch.equal(values.table[is_number], e4m3[is_number])
    has_nan = any((part & 0x7F).max() == 0x7F for part in values.codes.split(1024))
    return Storage.FLOAT8 if is_e4m3 and not has_nan else None


def _to_integers(levels: Tensor) -> int | None:
    """What makes every level an int8. The levels of 4-bit floats are halves."""
    return next((times for times in (1, 2) if _is_exact(levels * times, torch.int8)), None)


def _is_exact(values: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(values.to(dtype).float(), values)


def _pack_quantized(values: QuantizedMatrix, storage: Storage) -> PackedMatrix:
    outputs, inputs = values.shape
    bits = values.bits if 2 <= values.bits <= 6 else 8
    steps = ceil(inputs / _CHUNK) * bits
    codes = _pack_steps(values.codes, steps, partial(_code_units, bits=bits))

    table, scales = None, values.scales
    if values.table is not None and bits == 4:
        times = _to_integers(values.table) or 1
        table, scales = values.table * times, scales / times
    terms = torch.stack([scales] if values.offsets is None else [scales, values.offsets], -1)
    size = _group_size(values)
    if size < values.group_size:
        terms = terms.repeat_interleave(values.group_size // size, 1)
    groups = ceil(ceil(inputs / _CHUNK) * _CHUNK / size)
    terms = functional.pad(terms, (0, 0, 0, groups - terms.shape[1]))
    scales, block_scales = _pack_scales(terms, values.block_scales)
    quantization = _Quantization(bits, values.zero, table, size, scales, block_scales)
    order = None if values.order is None else values.order.clone()
    return PackedMatrix(storage, outputs, inputs, codes, quantization, order)


def _pack_scales(terms: Tensor, block_scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """`terms` is [outputs, groups, terms]. They go in the narrowest form that is exact."""

    def packed(values: Tensor, dtype: torch.dtype) -> Tensor:
        strips = in_strips(values.to(dtype))
        return empty_weights(strips.shape, dtype).copy_(strips)

    if block_scales is not None:
        block_scales = torch.unflatten(block_scales, 1, (-1, terms.shape[2]))
        by_block = torch.unflatten(terms, 1, (block_scales.shape[1], -1))
        units = block_scales[:, :, None].float()
        integers = (by_block / units).nan_to_num_().round_().to(torch.int8)
        if torch.equal(integers * units, by_block):
            return packed(integers.flatten(1, 2), torch.int8), packed(block_scales, torch.float16)
    return packed(terms, torch.float16 if _is_exact(terms, torch.float16) else torch.float32), None
