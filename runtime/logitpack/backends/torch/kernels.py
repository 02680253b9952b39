"""The C kernels for this processor, and the packed form in which they take a matrix.

A matrix is packed in the type in which its weights were stored. kernels/cpu/kernels.h gives the
layouts, and the shapes of the kernels' other arrays.
"""

import ctypes
import mmap
import os
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from importlib import import_module
from math import prod
from typing import NewType, Protocol, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from logitpack.arrays import Floats, Ids
from logitpack.layers.architecture import Layer
from logitpack.layers.basic import KERNEL_ACTIVATIONS
from logitpack.layers.quantization import QuantizedMatrix, Values

# These are in the order in which C numbers them.
ACTIVATIONS = (None, *KERNEL_ACTIVATIONS)
ARRANGEMENTS = (None, "one_norm", "two_norms")


class Storage(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    FLOAT8 = 4
    INT4 = 5
    TABLE4 = 6

    @property
    def inputs_per_step(self) -> int:
        return (1, 2, 2, 4, 4, 8, 8)[self]


_STRIP, _STEP_BYTES = 32, 128
_NO_WINDOW = 2**31 - 1
_FLOATS = {
    torch.float32: Storage.FLOAT32,
    torch.bfloat16: Storage.BFLOAT16,
    torch.float16: Storage.FLOAT16,
}
# The bytes of one output that lie together in a step. Other storages keep 4 together.
_UNITS = {Storage.FLOAT16: torch.int16, Storage.INT8: torch.uint8, Storage.FLOAT8: torch.uint8}
_ENTRIES_AT_ONCE = 2**19  # Packing goes in pieces, so that it needs no copy of a large matrix.

Handle = NewType("Handle", object)  # A matrix or a block that C has checked, and keeps alive.
NormArrays = tuple[Floats, Floats | None, float]  # The weight, the bias and epsilon.


class Kernels(Protocol):
    def matrix(
        self,
        storage: Storage,
        depth: int,
        columns: int,
        codes: np.ndarray,
        scales: Floats | None,
        levels: Floats | None,
        group_size: int,
        bias: Floats | None,
        rounds_inputs: bool,
        /,
    ) -> Handle: ...

    def linear(
        self,
        x: Floats,
        matrix: Handle,
        gated: Handle | None,
        y: Floats,
        first_column: int,
        activation: int,
        threads: int,
        /,
    ) -> None: ...

    def columns(self, matrix: Handle, ids: Ids, y: Floats, threads: int, /) -> None: ...

    def norm(self, x: Floats, norm: NormArrays, y: Floats, threads: int, /) -> None: ...

    def block(
        self,
        matrices: tuple[Handle | None, ...],
        norms: tuple[NormArrays | None, ...],
        activation: int,
        arrangement: int,
        store: Floats,
        angles: Floats | None,
        head_dim: int,
        window: int,
        scale: float,
        cap: float,
        /,
    ) -> Handle: ...

    def blocks(
        self,
        blocks: tuple[Handle | None, ...],
        hidden: Floats,
        rows: Ids,
        queries: Ids,
        keys: Ids,
        bias: Floats | None,
        threads: int,
        /,
    ) -> None: ...

    def multiply_add(self, count: int, threads: int, /) -> None: ...

    def store(
        self,
        key: Floats,
        value: Floats,
        angles: Floats | None,
        store: Floats,
        rows: Ids,
        threads: int,
        /,
    ) -> None: ...

    def attend(
        self,
        query: Floats,
        angles: Floats | None,
        store: Floats,
        queries: Ids,
        keys: Ids,
        bias: Floats | None,
        sinks: Floats | None,
        y: Floats,
        window: int,
        scale: float,
        cap: float,
        threads: int,
        /,
    ) -> None: ...

    def delta_rule(
        self,
        projected: Floats,
        convolution: Floats,
        strength: Floats,
        log_decay: Floats,
        keys: Ids,
        store: Floats,
        y: Floats,
        key_heads: int,
        key_dim: int,
        threads: int,
        /,
    ) -> None: ...

    def summarise(self, logits: Floats, moments: Floats, best: Ids, threads: int, /) -> None: ...


def array(tensor: Tensor) -> Floats:
    return tensor.contiguous().numpy()


def optional_array(tensor: Tensor | None) -> Floats | None:
    return None if tensor is None else array(tensor)


def window_of(layer: Layer) -> int:
    return min(layer.window or _NO_WINDOW, _NO_WINDOW)


def instruction_sets() -> list[str]:
    """Those that this processor runs, best first."""
    capability = torch.backends.cpu.get_cpu_capability()
    return {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(capability, [])


def find_kernels() -> tuple[str, Kernels] | None:
    """LOGITPACK_KERNELS names the instruction set to use; any other value leaves all to PyTorch."""
    asked = os.environ.get("LOGITPACK_KERNELS")
    for name in instruction_sets():
        if not asked or asked == name:
            try:
                return name, cast(Kernels, import_module(f"{__package__}._kernels_{name}"))
            except ImportError:  # The package was built without OpenMP.
                break
    return None


@dataclass(frozen=True)
class PackedMatrix:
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
        return kernels.matrix(
            self.storage,
            self.inputs,
            self.outputs,
            self.codes.numpy(),
            optional_array(self.scales),
            optional_array(self.levels),
            self.group_size,
            bias,
            rounds_inputs,
        )


def pack(values: Values, in_bfloat16: bool = False) -> PackedMatrix:
    """`values` is [outputs, inputs]. A quantised form that the kernels lack becomes floats."""
    if isinstance(values, QuantizedMatrix):
        if storage := _integer_storage(values):
            return _pack_integers(values, storage)
        values = values.dequantize()
    dtype = values.dtype if values.dtype in _FLOATS else torch.float32
    if in_bfloat16:
        dtype = torch.bfloat16
    codes = _pack_codes(values, _FLOATS[dtype], dtype)
    return PackedMatrix(_FLOATS[dtype], values.shape[0], values.shape[1], codes)


def release_freed_memory() -> None:
    """Reading and rounding weights frees many large buffers, which glibc would otherwise keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def in_strips(values: Tensor) -> Tensor:
    """[outputs, ...] to [strips, ..., _STRIP], with zeros for the outputs that are lacking."""
    if lacking := -len(values) % _STRIP:
        values = torch.cat([values, values.new_zeros(lacking, *values.shape[1:])])
    return torch.unflatten(values, 0, (-1, _STRIP)).movedim(1, -1)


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
    strips, steps = -(-outputs // _STRIP), -(-inputs // storage.inputs_per_step)
    codes = _memory.empty((strips, steps, _STEP_BYTES), torch.uint8)
    places = codes.view(unit).view(strips, -1, _STRIP)
    count = max(_ENTRIES_AT_ONCE // (_STRIP * inputs), 1)
    for place, part in zip(places.split(count), values.split(count * _STRIP), strict=True):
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
                mapping, start = shared, self._used
                self._used += size
        return torch.frombuffer(mapping, dtype=dtype, count=prod(shape), offset=start).view(shape)

    @staticmethod
    def _map(size: int) -> mmap.mmap:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # The kernel may be built without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return mapping


_memory = _HugePages()
