"""Memory for the CPU's kernels, in pages of 2 MiB where Linux allows it, which stream faster."""

import ctypes
import mmap
import threading
import weakref
from contextlib import suppress
from math import prod

import torch
from torch import Tensor

_MAPPING_BYTES = 32 * 2**20
_MOST_SHARED_BYTES = _MAPPING_BYTES // 4


def empty_cache_rows(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """A KV cache may be replaced, so it shares no mapping with the weights."""
    size = rows * width * dtype.itemsize
    if size <= _MOST_SHARED_BYTES:
        return torch.empty(rows, width, dtype=dtype, device="cpu")
    try:
        return torch.frombuffer(_map(size), dtype=dtype).view(rows, width)
    except OSError as error:
        raise torch.OutOfMemoryError(f"no room for {size:,} bytes of KV cache") from error


class _Weights:
    """Small matrices share a mapping, which is freed with the last of them."""

    def __init__(self) -> None:
        self._lock, self._used = threading.Lock(), 0
        self._shared: weakref.ref[mmap.mmap] | None = None

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size, start = prod(shape) * dtype.itemsize, 0
        if size > _MOST_SHARED_BYTES:
            mapping = _map(size)
        else:
            with self._lock:
                shared = None if self._shared is None else self._shared()
                if shared is None or self._used + size > _MAPPING_BYTES:
                    shared = _map(_MAPPING_BYTES)
                    self._used, self._shared = 0, weakref.ref(shared)
                mapping, start = shared, self._used
                self._used += size + -size % 64  # The next one starts a cache line.
        return torch.frombuffer(mapping, dtype=dtype, count=prod(shape), offset=start).view(shape)


empty_weights = _Weights().empty


def _map(size: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # The kernel may be built without huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def release_freed_memory() -> None:
    """Reading and rounding weights frees many large buffers, which glibc would otherwise keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
