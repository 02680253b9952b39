"""The longer configs that a model on `torch` or `xla` grows into, as its requests need them."""

from dataclasses import replace

import torch

from logitpack.backends import buckets, sizing
from logitpack.backends.caches import Spare
from logitpack.backends.config import EngineConfig
from logitpack.backends.interface import Bucket
from logitpack.options import LoadOptions

_FEW_SPARE = Spare(rows=sizing.SPARE_ROWS, local_rows=2048, states=32)


def with_longer(
    first: EngineConfig, device: torch.device | None, options: LoadOptions
) -> EngineConfig:
    """`first` with the configs that it may grow into.

    Each doubles the length of the one before, up to the model's limit or to what memory holds.
    """
    limit = first.architecture.max_positions
    is_fixed = options.max_length is not None or first.capabilities.on_neuron_cores
    if is_fixed or first.layout.max_length >= limit or first.layout.bidirectional:
        return first
    room, model, last, longer = sizing.memory_for(device, options), first.model(), first, []
    while last.layout.max_length < limit:
        length = min(2 * last.layout.max_length, limit)
        # If memory is short, the longer sequence takes most of the spare entries.
        spares = last.spare, Spare(*map(min, last.spare, _FEW_SPARE))
        choices = (_lengthened(last, length, each, device, options) for each in spares)
        fitting = [each for each in choices if sizing.host_bytes(each, model, device) <= room]
        if not fitting:
            break
        longer.append(last := fitting[0])
    return replace(first, longer=tuple(longer))


def _lengthened(
    config: EngineConfig,
    length: int,
    spare: Spare,
    device: torch.device | None,
    options: LoadOptions,
) -> EngineConfig:
    """It keeps the earlier buckets, so that short requests still read few cache rows."""
    layout, architecture, can = config.layout, config.architecture, config.capabilities
    shapes = tuple(sorted({*layout.buckets, Bucket(layout.widest, length)}))
    if not layout.local:  # Windows get rows of their own at some length, and share the spare ones.
        spare = spare._replace(local_rows=spare.rows)
    layout = replace(
        layout,
        max_length=length,
        buckets=shapes,
        extra_buckets=layout.extra_buckets and buckets.extra_buckets(can, architecture, shapes),
        blockwise_attention=True,
    )
    given, on_cpu = sizing.given_prefix_cache(options), device is None or device.type == "cpu"
    longer = sizing.with_caches(replace(config, layout=layout), spare, given, on_cpu)
    if given is None and on_cpu and not can.compiles:
        added = (length - config.layout.max_length) * (2 if architecture.encoder else 1)
        return replace(longer, prefix_cache=config.prefix_cache + added)
    return longer
