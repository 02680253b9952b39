"""Packs a matrix for the C kernels, in the type in which its weights were stored."""

import ctypes
import mmap
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from logitpack.arrays import Floats
from logitpack.backends.torch.kernels import STEP_BYTES, STRIP, Handle, Kernels, Storage
from logitpack.layers.quantization import QuantizedMatrix, Values

_FLOATS = {
    torch.float32: Storage.FLOAT32,
    torch.bfloat16: Storage.BFLOAT16,
    torch.float16: Storage.FLOAT16,
}
# The bytes of one output that lie together in a step. Other storages keep 4 together.
_UNITS = {Storage.FLOAT16: torch.int16, Storage.INT8: torch.uint8, Storage.FLOAT8: torch.uint8}
_ENTRIES_AT_ONCE = 2**19  # Packing goes in pieces, so that it needs no copy of a large matrix.


@dataclass(frozen=True)
class PackedMatrix:
    """kernels/cpu/kernels.h gives the layouts."""

    storage: Storage
    outputs: int
    inputs: int
    codes: Tensor
    scales: Tensor | None = None
    levels: Tensor | None = None
    group_size: int = 0
    order: Tensor | None = None  # If set, the matrix multiplies `x[:, order]`.

    def handle(
        self, kernels: Kernels, bias: Floats | None = None, rounds_inputs: bool = False
    ) -> Handle:
        scales, levels = (x if x is None else x.numpy() for x in (self.scales, self.levels))
        arrays = self.codes.numpy(), scales, levels
        return kernels.matrix(
            self.storage, self.inputs, self.outputs, *arrays, self.group_size, bias, rounds_inputs
        )


def pack(values: Values, in_bfloat16: bool = False) -> PackedMatrix:
    """`values` is [outputs, inputs]. A quantised form that the kernels lack becomes floats."""
    if isinstance(values, QuantizedMatrix):
        if storage := _integer_storage(values):
            return _pack_integers(values, storage)
        values = values.dequantize()
    is_kept = values.dtype in _FLOATS
    dtype = torch.bfloat16 if in_bfloat16 else values.dtype if is_kept else torch.float32
    codes = _pack_codes(values, _FLOATS[dtype], dtype)
    return PackedMatrix(_FLOATS[dtype], values.shape[0], values.shape[1], codes)


def release_freed_memory() -> None:
    """Reading and rounding weights frees many large buffers, which glibc would otherwise keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def in_strips(values: Tensor) -> Tensor:
    """[outputs, ...] to [strips, ..., STRIP], with zeros for the outputs that are lacking."""
    if lacking := -len(values) % STRIP:
        values = torch.cat([values, values.new_zeros(lacking, *values.shape[1:])])
    return torch.unflatten(values, 0, (-1, STRIP)).movedim(1, -1)


def _integer_storage(values: QuantizedMatrix) -> Storage | None:
    is_one_group = values.group_size >= values.shape[1]
    if values.transposed or (values.group_size % (32 // values.bits) and not is_one_group):
        return None
    if values.table is None:
        return Storage.INT4 if values.bits == 4 else Storage.INT8
    if values.bits == 4:
        return Storage.TABLE4
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    e4m3 = codes.view(torch.float8_e4m3fn).float()
    is_number = ~e4m3.isnan()
    is_e4m3 = torch.equal(values.table[is_number], e4m3[is_number])
    has_nan = any((part & 0x7F).max() == 0x7F for part in values.codes.split(1024))
    return Storage.FLOAT8 if is_e4m3 and not has_nan else None


def _pack_integers(values: QuantizedMatrix, storage: Storage) -> PackedMatrix:
    terms = [values.scales] if values.offsets is None else [values.scales, values.offsets]
    scales = in_strips(torch.stack(terms, -1))
    zero = values.zero if storage == Storage.INT8 else 0
    return PackedMatrix(
        storage,
        values.shape[0],
        values.shape[1],
        _pack_codes(values.codes, storage, torch.uint8, zero),
        _memory.empty(scales.shape, torch.float32).copy_(scales),
        values.levels.clone() if values.bits == 4 else None,
        values.group_size + -values.group_size % storage.inputs_per_step,
        None if values.order is None else values.order.clone(),
    )


def _pack_codes(values: Tensor, storage: Storage, dtype: torch.dtype, zero: int = 0) -> Tensor:
    (outputs, inputs), unit = values.shape, _UNITS.get(storage, torch.int32)
    strips, steps = -(-outputs // STRIP), -(-inputs // storage.inputs_per_step)
    codes = _memory.empty((strips, steps, STEP_BYTES), torch.uint8)
    places = codes.view(unit).view(strips, -1, STRIP)
    count = max(_ENTRIES_AT_ONCE // (STRIP * inputs), 1)
    for place, part in zip(places.split(count), values.split(count * STRIP), strict=True):
        # The padding makes a copy, whose memory is aligned for the view below.
        part = functional.pad(part, (0, -inputs % storage.inputs_per_step)).to("cpu", dtype)
        if storage.inputs_per_step == 8:
            part = part[:, ::2] | part[:, 1::2] << 4
        elif zero:
            part = part - zero
        place.copy_(in_strips(part.flatten().view(unit).view(len(part), -1)))
    return codes


class _HugePages:
    """Memory for weights, in pages of 2 MiB where Linux allows it, which are faster to stream.

    Small matrices share a mapping, which is freed with the last of them.
    """

    _MAPPING_BYTES = 32 * 2**20

    def __init__(self) -> None:
        self._lock, self._used = threading.Lock(), 0
        self._shared: weakref.ref[mmap.mmap] | None = None

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size, start = prod(shape) * dtype.itemsize, 0
        if size > self._MAPPING_BYTES // 4:
            mapping = self._map(size)
        else:
            with self._lock:
                shared = None if self._shared is None else self._shared()
                if shared is None or self._used + size > self._MAPPING_BYTES:
                    shared = self._map(self._MAPPING_BYTES)
                    self._used, self._shared = 0, weakref.ref(shared)
                mapping, start, self._used = shared, self._used, self._used + size
        return torch.frombuffer(mapping, dtype=dtype, count=prod(shape), offset=start).view(shape)

    @staticmethod
    def _map(size: int) -> mmap.mmap:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # The kernel may be built without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return mapping


_memory = _HugePages()
