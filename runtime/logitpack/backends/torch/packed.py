"""Stand in for the shared layers on a CPU in float32, with weights packed for the C kernels."""

import ctypes
import mmap
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from logitpack.arrays import Floats, Ids
from logitpack.backends.torch.kernels import (
    ACTIVATIONS,
    STEP_BYTES,
    STRIP,
    Handle,
    Kernels,
    NormArrays,
    Storage,
)
from logitpack.backends.torch.known import is_known_module
from logitpack.layers.architecture import Activation
from logitpack.layers.basic import FeedForward, Linear, Norm, soft_cap
from logitpack.layers.positions import Positions
from logitpack.layers.quantization import QuantizedMatrix, Values, dense
from logitpack.layers.vocabulary import Head, Table

# Packs a matrix for the C kernels, in the type in which its weights were stored.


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


# Stand in for the shared layers on a CPU in float32, with weights packed for the C kernels.


def array(tensor: Tensor) -> Floats:
    return tensor.contiguous().numpy()


def optional_array(tensor: Tensor | None) -> Floats | None:
    return None if tensor is None else array(tensor)


def bias_by_distance(positions: Positions | None, key_positions: Ids) -> Floats | None:
    """[heads, 2 * reach + 1], where the reach is the last position. Each query is also a key."""
    if positions is None or (positions.slopes is None and positions.weight is None):
        return None
    reach = int(key_positions.max())
    bias = positions.bias(torch.arange(-reach, reach + 1, dtype=torch.int32, device="cpu")[None])
    return None if bias is None else array(bias[:, 0])


class Panels:
    """The weights of one projection, or of a gate and what it gates. Each keeps its own storage."""

    def __init__(self, kernels: Kernels, like: Linear | Head, parts: int = 1) -> None:
        self._kernels, self.columns = kernels, like.weight.shape[1]
        self.matrices: dict[int, PackedMatrix] = {}
        self._biases: list[Floats | None] = [None] * parts
        self._rounds_inputs = False

    def install(self, kind: str, part: int, values: Values, in_bfloat16: bool = False) -> None:
        """A weight is [inputs, outputs]. `in_bfloat16` lets products round both their operands."""
        if kind == "bias":
            self._biases[part] = in_strips(dense(values, torch.float32).cpu()).numpy().flatten()
        else:
            self.matrices[part] = pack(values.mT, in_bfloat16)
            self._rounds_inputs = in_bfloat16
        vars(self).pop("handles", None)

    @cached_property
    def handles(self) -> list[Handle]:
        return [
            self.matrices[part].handle(self._kernels, bias, self._rounds_inputs)
            for part, bias in enumerate(self._biases)
        ]

    @property
    def is_in_order(self) -> bool:
        """Whether every part takes its inputs as they come."""
        return all(matrix.order is None for matrix in self.matrices.values())

    def multiply(
        self, x: Tensor, activation: Activation | None = None, columns: slice | None = None
    ) -> Tensor:
        """`columns` must start at the start of a strip."""
        start, stop, _ = (columns or slice(None)).indices(self.columns)

        def product(part: int, gated: Handle | None, activation: Activation | None) -> Tensor:
            order = self.matrices[part].order
            inputs = array(x if order is None else x.index_select(1, order))
            y, threads = x.new_empty(len(inputs), stop - start), torch.get_num_threads()
            number = ACTIVATIONS.index(activation)
            self._kernels.linear(
                inputs, self.handles[part], gated, y.numpy(), start, number, threads
            )
            return y

        if len(self.handles) == 1:
            return product(0, None, activation)
        if self.is_in_order:
            return product(0, self.handles[1], activation)
        return product(0, None, activation).mul_(product(1, None, None))


class PackedTable(nn.Module):
    """An embedding is packed like a head, so that a tied one can be the head's own matrix."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def install(self, matrix: PackedMatrix) -> None:
        self.matrix, self.handle = matrix, matrix.handle(self.kernels)

    def forward(self, ids: Tensor) -> Tensor:
        rows = np.empty((len(ids), self.matrix.inputs), np.float32)
        indices = np.ascontiguousarray(ids.numpy(), np.int32)
        self.kernels.columns(self.handle, indices, rows, torch.get_num_threads())
        found, order = torch.from_numpy(rows), self.matrix.order
        return found if order is None else found.index_select(1, order.argsort())


class PackedLinear(nn.Module):
    def __init__(self, panels: Panels, part: int = 0) -> None:
        super().__init__()
        self.panels, self.part = panels, part

    def forward(self, x: Tensor) -> Tensor:
        return self.panels.multiply(x)


class PackedFeedForward(nn.Module):
    """The activation is applied while the sums are still in the cache."""

    def __init__(self, kernels: Kernels, like: FeedForward) -> None:
        super().__init__()
        self.activation: Activation = like.activation
        parts = 1 if like.gate is None else 2
        inner = Panels(kernels, like.up, parts)
        self.gate, self.up = PackedLinear(inner), PackedLinear(inner, parts - 1)
        self.down = PackedLinear(Panels(kernels, like.down))

    def forward(self, x: Tensor) -> Tensor:
        return self.down.panels.multiply(self.up.panels.multiply(x, self.activation))


class PackedHead(PackedLinear):
    def __init__(self, kernels: Kernels, like: Head) -> None:
        super().__init__(Panels(kernels, like))
        self.scale, self.cap = like.scale, like.cap

    @property
    def is_bare(self) -> bool:
        """Whether the logits are the matrix product and nothing more."""
        return self.scale == 1 and self.cap is None and self.panels.is_in_order

    def forward(self, x: Tensor, columns: slice | None = None) -> Tensor:
        scaled = x if self.scale == 1 else x * self.scale
        return soft_cap(self.panels.multiply(scaled, None, columns), self.cap)


class FusedNorm(nn.Module):
    def __init__(self, kernels: Kernels, like: Norm) -> None:
        super().__init__()
        self.kernels, self.eps, self.weight, self.bias = kernels, like.eps, like.weight, like.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = array(x).reshape(-1, x.shape[-1])
        y = x.new_empty(rows.shape)
        self.kernels.norm(rows, self.arrays(), y.numpy(), torch.get_num_threads())
        return y.view(x.shape)

    def arrays(self) -> NormArrays:
        return array(self.weight), optional_array(self.bias), self.eps


def replace_layers(parent: nn.Module, kernels: Kernels) -> None:
    """Replace the modules that the kernels compute exactly. Of the others, try the parts."""
    for name, child in parent.named_children():
        if isinstance(child, Linear) and _is_plain_linear(child):
            setattr(parent, name, PackedLinear(Panels(kernels, child)))
        elif isinstance(child, FeedForward) and _is_plain_feed_forward(child):
            setattr(parent, name, PackedFeedForward(kernels, child))
        elif isinstance(child, Head) and _is_plain_head(child):
            setattr(parent, name, PackedHead(kernels, child))
        elif isinstance(child, Norm) and _is_plain_norm(child):
            setattr(parent, name, FusedNorm(kernels, child))
        elif is_known_module(child, Table, {"weight", "ranks"}):
            setattr(parent, name, PackedTable(kernels))
        else:
            replace_layers(child, kernels)


def _is_plain_linear(module: nn.Module) -> bool:
    return (
        is_known_module(module, Linear, {"weight", "bias", "partial_sums"})
        and module.weight.dtype == torch.float32
        and vars(module)["partial_sums"] == 1
    )


def _is_plain_feed_forward(module: FeedForward) -> bool:
    return (
        is_known_module(module, FeedForward, {"activation", "gate", "up", "down"})
        and module.activation in ACTIVATIONS
        and all(map(_is_plain_linear, module.children()))
    )


def _is_plain_head(module: Head) -> bool:
    settings = {"weight", "bias", "vocab", "scale", "cap"}
    return is_known_module(module, Head, settings) and module.weight.dtype == torch.float32


def _is_plain_norm(module: Norm) -> bool:
    settings = {"weight", "bias", "eps", "ranks", "entries"}
    return is_known_module(module, Norm, settings) and module.ranks == 1
