"""The default `max_length` off Neuron: the longer layouts that a model may grow into.

A model starts at `DEFAULT_MAX_LENGTH`, so short requests never pay for the length that it could
read. Each later layout doubles that length, up to the model's limit or to what memory holds.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from logitpack.backends.batch import Bucket
from logitpack.backends.config import EngineConfig
from logitpack.backends.torch.attention import working_bytes
from logitpack.layers.transformer import Transformer
from logitpack.options import LoadOptions

_MEMORY_SHARE = 0.8
_MOST_SCORES = 2**28  # A graph holds a pack's attention scores whole. This is 1 GiB of them.
_NARROWEST_PACK = 32
# A container's limit, in versions 2 and 1 of Linux's control groups.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def with_longer(
    first: EngineConfig, device: torch.device | None, options: LoadOptions
) -> EngineConfig:
    """`first` with the configs that it may grow into."""
    limit = first.architecture.max_positions
    is_fixed = options.max_length is not None or first.capabilities.on_neuron_cores
    if is_fixed or first.layout.max_length >= limit:
        return first
    room, replicas = _MEMORY_SHARE * total_memory(device), options.dp_degree
    if replicas != "auto" and (device is None or device.type == "cpu"):
        room /= replicas
    model, last, longer = first.model(), first, []
    while last.layout.max_length < limit:
        length = min(2 * last.layout.max_length, limit)
        last = _lengthened(last, length, options.prefix_cache == "auto")
        if _bytes(last, model, device) > room:
            break
        longer.append(last)
    return replace(first, longer=tuple(longer))


def total_memory(device: torch.device | None) -> int:
    """In bytes. What is free would differ between runs, and perplexity's window with it."""
    if device is not None and device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # The file is absent, or it says "max".
            total = min(total, int(Path(path).read_text()))
    return total


def _lengthened(config: EngineConfig, length: int, grows_prefix_cache: bool) -> EngineConfig:
    """It keeps the earlier buckets, so that short requests still read few cache rows."""
    layout, architecture = config.layout, config.architecture
    added = (length - layout.max_length) * (2 if architecture.encoder else 1)
    rows = layout.decode_buckets[-1].cache_rows
    longest = [each for each in layout.decode_buckets if each.cache_rows == rows]
    decode = [*layout.decode_buckets, *(Bucket(each.tokens, rows + added) for each in longest)]
    widest = layout.widest
    while config.capabilities.compiles and widest >= 2 * _NARROWEST_PACK:
        if widest * length * architecture.heads <= _MOST_SCORES:
            break
        widest //= 2

    def narrowed(buckets: Iterable[Bucket]) -> tuple[Bucket, ...]:
        return tuple(sorted({each._replace(tokens=min(each.tokens, widest)) for each in buckets}))

    layout = replace(
        layout,
        max_length=length,
        buckets=narrowed([*layout.buckets, Bucket(widest, length)]),
        extra_buckets=narrowed(layout.extra_buckets),
        decode_buckets=tuple(sorted(decode)),
        cache_rows=max(layout.cache_rows, rows + added),
    )
    prefix_cache = config.prefix_cache + (added if grows_prefix_cache else 0)
    return replace(config, layout=layout, prefix_cache=prefix_cache)


def _bytes(config: EngineConfig, model: Transformer, device: torch.device | None) -> int:
    layout, uses = config.layout, config.memory_per_core(model)
    if device is None:  # All of XLA's ranks are on this host.
        return layout.tp_degree * sum(uses.values())
    cache = uses["KV cache"]
    if device.type == "cpu":  # Its kernels keep the KV cache in float32, whatever the dtype.
        cache *= torch.float32.itemsize // layout.dtype.itemsize
    attention = working_bytes(device, config.architecture.heads, layout.widest, layout.max_length)
    return uses["weights"] + cache + attention
