"""Turns `load`'s options into an `EngineConfig`, choosing what was left open.

On NeuronCores, `Fitter` chooses the degree and the KV cache that fit the cores' memory. Elsewhere a
model starts at `DEFAULT_MAX_LENGTH`, so that short requests never pay for the length that it could
read, and `with_longer` lists the configs that it may grow into.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from logitpack.arguments import integer, one_of
from logitpack.arrays import dtype_name
from logitpack.backends.config import EngineConfig, cache_row_bytes
from logitpack.backends.hardware import BACKENDS, GIB, Capabilities, Chip, Hardware
from logitpack.backends.interface import Bucket, Layout
from logitpack.backends.torch.attention import cpu_cache_rows, working_bytes
from logitpack.backends.tuning import stored
from logitpack.errors import InputError
from logitpack.layers.architecture import Architecture
from logitpack.layers.transformer import Transformer
from logitpack.options import Buckets, LoadOptions
from logitpack_compiler.memory import within_container_limit

DEFAULT_MAX_LENGTH = 8192
_MOST_CACHED_TOKENS = 2**24
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

# A core's memory also holds each binary's code and DMA rings, and scratch space. A model is
# sized to leave 2.5 GiB for those. One that can leave only 1 GiB is loaded with a warning.
_SAFE_RESERVE = 5 * GIB // 2
_LEAST_RESERVE = GIB
_TENSOR_BYTES = 4 * GIB  # Older Neuron runtimes cannot address a tensor of this size.

_MEMORY_SHARE = 0.8  # A model that grows may take this much of a host's or a GPU's memory.
_MOST_SCORES = 2**28  # A graph holds a pack's attention scores whole. This is 1 GiB of them.
_NARROWEST_PACK = 32


def size(
    architecture: Architecture,
    options: LoadOptions,
    on_cpu: bool,
    hardware: Hardware,
    tied: bool = False,
) -> EngineConfig:
    """`options` name a back end. On NeuronCores, the result fits the cores' memory.

    `tied` says that config.json ties the head to the embedding.
    """
    asked = _configure(architecture, options, on_cpu, hardware.chip, tied)
    if not asked.capabilities.on_neuron_cores:
        return asked
    fitter = Fitter(architecture, options, hardware.chip, tied)
    any_degree = options.tp_degree == "auto"
    copies = 1 if options.dp_degree == "auto" else int(options.dp_degree)
    if fitted := fitter.fit(any_degree, hardware.cores // copies):
        return fitted
    takes_most = any_degree and asked.capabilities.tensor_parallel
    raise fitter.refusal(hardware.chip.degrees[-1] if takes_most else asked.layout.tp_degree)


def size_as_tuned(
    architecture: Architecture, options: LoadOptions, on_cpu: bool, hardware: Hardware, tied: bool
) -> EngineConfig:
    """`size`, with the settings that `logitpack tune` stored, unless `options` set them."""
    config = size(architecture, options, on_cpu, hardware, tied)
    if not config.capabilities.compiles:
        return config
    tuning = stored(config.tuning_key, options.cache_dir)
    if options.layers_per_graph is not None:
        tuning = replace(tuning, layers_per_graph=None)
    if options.buckets is not None:
        tuning = replace(tuning, pack_size=None)

    options = replace(options, tp_degree=config.layout.tp_degree)
    extra = config.layout.extra_buckets
    if tuning.layers_per_graph:
        options = replace(options, layers_per_graph=tuning.layers_per_graph)
    if tokens := tuning.pack_size:
        options = replace(options, buckets=[(tokens, rows) for _, rows in config.layout.buckets])
        extra = tuple(Bucket(tokens, rows) for _, rows in extra)
    if tuning.layers_per_graph or tuning.pack_size:
        try:
            config = size(architecture, options, on_cpu, hardware, tied)
        except InputError:  # With these options, the tuned packs leave too little memory.
            if tuning.on_trial:
                raise
            return config
    return replace(config, layout=replace(config.layout, extra_buckets=extra), tuning=tuning)


def setting(name: str, value: object) -> str:
    """An option as both `load` and the command line take it."""
    typed = ",".join(map(str, value)) if isinstance(value, list) else value
    return f"{name}={value!r} (--{name.replace('_', '-')} {typed})"


def default_dtype(on_cpu: bool) -> torch.dtype:
    return torch.float32 if on_cpu else torch.bfloat16


def _configure(
    architecture: Architecture,
    options: LoadOptions,
    on_cpu: bool,
    chip: Chip,
    tied: bool,
    most_spare_rows: int = _MOST_CACHED_TOKENS,
    pads_shards: bool = True,
) -> EngineConfig:
    """The last two arguments save memory. Spare rows are those beyond the least that can work."""
    can = BACKENDS[options.backend]
    name = one_of("dtype", dtype_name(options.dtype), ["auto", *_DTYPES])
    dtype = _DTYPES.get(name, default_dtype(on_cpu))
    if options.quantization is not None:
        one_of("quantization", options.quantization, ["int8", "int4"])
    length = _max_length(architecture, options.max_length)
    if options.buckets is None:
        buckets = _buckets(_default_buckets(can, on_cpu, length), length)
        extra_buckets = _extra_buckets(can, architecture, buckets)
    else:
        buckets, extra_buckets = _buckets(options.buckets, length), ()
    degree = 1 if options.tp_degree == "auto" else integer("tp_degree", options.tp_degree, 1)
    if degree > 1 and not can.tensor_parallel:
        raise InputError(
            f"the {options.backend} back end runs on one device, so tp_degree must be 1, not "
            f"{degree}; the neuron and xla back ends split a model (--backend neuron)"
        )
    layers_per_graph = options.layers_per_graph
    if layers_per_graph is not None:
        layers_per_graph = integer("layers_per_graph", layers_per_graph, 1)

    if can.compiles:
        spare = min(8 * length, 2048 if can.copies_kv_cache else 8192)
    else:
        model = Transformer(architecture, 1, dtype, length)
        row_bytes = _cpu_row_bytes(model) if on_cpu else cache_row_bytes(model)
        spare = min(2 * GIB // row_bytes, 65536)
    # The KV cache must hold the longest sequence, with its encoder's output, and one pack.
    widest = buckets[-1].tokens
    rows = length * (2 if architecture.encoder else 1) + widest + min(spare, most_spare_rows)
    if not isinstance(options.prefix_cache, str) or options.prefix_cache != "auto":
        subject = 'prefix_cache, if not "auto",'
        prefix_cache = integer(subject, options.prefix_cache, 0, _MOST_CACHED_TOKENS)
        cache_rows = max(rows, prefix_cache + widest)
    elif can.compiles:  # All of the KV cache is allocated anyway.
        prefix_cache = cache_rows = rows
    else:  # A CPU commits only the rows that are used, so a smaller prefix cache saves memory.
        prefix_cache, cache_rows = min(max(GIB // 2 // row_bytes, length), spare), rows

    layout = Layout(
        dtype=dtype,
        tp_degree=degree,
        max_length=length,
        pads_shards=pads_shards and degree > 1,
        buckets=buckets,
        extra_buckets=extra_buckets,
        decode_buckets=_decode_buckets(can, on_cpu, architecture, rows),
        cache_rows=cache_rows,
        layers_per_graph=layers_per_graph,
        quantization=options.quantization,
        # A graph keeps an int8 head as integers, and the embedding as floats.
        ties_head=tied and not (can.compiles and options.quantization == "int8"),
    )
    return EngineConfig(options.backend, architecture, layout, prefix_cache, chip=chip)


def _max_length(architecture: Architecture, asked: int | None) -> int:
    limit = architecture.max_positions
    length = min(limit, DEFAULT_MAX_LENGTH) if asked is None else integer("max_length", asked, 1)
    if length > limit and not architecture.stretches:
        raise InputError(
            f"max_length is {length}, but this model has {limit} positions; "
            f"lower it to {setting('max_length', limit)}"
        )
    return length


def _default_buckets(can: Capabilities, on_cpu: bool, max_length: int) -> Buckets:
    if not can.compiles:
        return [1024 if on_cpu else 4096]
    if can.copies_kv_cache:
        return [512]
    # Every slot attends to its whole pack and to all cache rows read, masked or not, so narrow
    # packs waste less; but below 512, the head's rows are mostly padding.
    return [(512, 1024), (512, 2048), (512, max_length)]


def _extra_buckets(
    can: Capabilities, architecture: Architecture, defaults: Sequence[Bucket]
) -> tuple[Bucket, ...]:
    """Sizes between the defaults, for which the first score does not wait.

    With an encoder, most attention goes to its input, so they would not repay their compilation.
    """
    if not can.compiles or can.copies_kv_cache or architecture.encoder:
        return ()
    tokens, most = defaults[-1]
    return tuple(Bucket(tokens, rows) for rows in (256, 4096) if rows < most)


def _decode_buckets(
    can: Capabilities, on_cpu: bool, architecture: Architecture, rows: int
) -> tuple[Bucket, ...]:
    if not can.compiles:
        return (Bucket(64 if on_cpu else 256, rows),)
    buckets = [Bucket(32, rows)]
    # A decode step is bound by reading weights and cache, so a small one must read less.
    if not can.copies_kv_cache and rows > 2048:
        buckets.append(Bucket(8, 2048))
    if architecture.mixture:  # One token reads only its own experts.
        buckets += [Bucket(1, each.cache_rows) for each in buckets]
    return tuple(sorted(buckets))


def _buckets(asked: Any, max_length: int) -> tuple[Bucket, ...]:
    if not isinstance(asked, list | tuple) or not asked:
        raise InputError(f"buckets must list sizes or (tokens, cache rows) pairs, not {asked!r}")
    buckets = set()
    for each in asked:
        is_pair = isinstance(each, list | tuple) and len(each) == 2
        tokens, rows = each if is_pair else (each, max_length)
        rows = min(integer("a bucket's cache rows", rows, 0), max_length)
        buckets.add(Bucket(integer("a bucket's size", tokens, 1, 2**16), rows))
    if all(bucket.cache_rows < max_length - 1 for bucket in buckets):
        buckets.add(Bucket(max(buckets).tokens, max_length))  # Long sequences need one.
    return tuple(sorted(buckets))


@dataclass(frozen=True)
class Fitter:
    """Fits a model into NeuronCores, or finds the options with which it would fit."""

    architecture: Architecture
    options: LoadOptions
    chip: Chip
    tied: bool = False

    def fit(self, any_degree: bool, cores: int) -> EngineConfig | None:
        """None means that the model cannot fit.

        With `any_degree`, it takes the least degree up to `cores` that is safe. Failing that it
        takes the least that fits, even if that is above `cores`.
        """
        asked = _configure(self.architecture, self.options, False, self.chip, self.tied)
        degrees = _degrees(asked)
        if not any_degree:
            degrees = [degree for degree in degrees if degree == asked.layout.tp_degree]
        least = next((each for each in degrees if self.fits(tp_degree=each)), None)
        if least is None:
            return None
        safe = (
            each
            for each in degrees
            if least <= each <= cores and _is_safe(self._smallest(tp_degree=each))
        )
        degree = next(safe, least)
        if not _is_safe(self._with(most_spare_rows=0, tp_degree=degree)):
            return self._smallest(tp_degree=degree)
        # The KV cache shrinks to what the weights leave, so a model that loads can also generate.
        spare = asked.layout.cache_rows
        while not _is_safe(config := self._with(spare, tp_degree=degree)):
            spare //= 2
        return config

    def fits(self, **changes: Any) -> bool:
        """Whether the tensors leave the least reserve, with `changes` to the options."""
        config = self._smallest(**changes)
        has_room = _bytes(config) <= config.chip.core_bytes - _LEAST_RESERVE
        return has_room and max(each.nbytes for each in config.model().parameters()) < _TENSOR_BYTES

    def longest(self, degree: int, limit: int, *, safely: bool = False) -> int:
        """The largest `max_length` up to `limit` that fits, or 0."""

        def is_too_long(length: int) -> bool:
            changes = {"tp_degree": degree, "max_length": length}
            return not (_is_safe(self._smallest(**changes)) if safely else self.fits(**changes))

        if not is_too_long(limit):
            return limit
        if is_too_long(1):
            return 0
        return bisect_left(range(1, limit), True, key=is_too_long)

    def refusal(self, degree: int, cores: int | None = None) -> InputError:
        """Why the model does not fit at `degree`, and each single change that would make it fit."""
        config = self._smallest(tp_degree=degree)
        layout, chip = config.layout, self.chip
        remedies = []
        degrees = [each for each in _degrees(config) if each <= (cores or chip.most_cores)]
        if usable := [each for each in degrees if self.fits(tp_degree=each)]:
            remedies.append(f"tp_degree {', '.join(map(str, usable))} (--tp-degree {usable[0]})")
        if degree not in chip.degrees:
            works = (
                f"this model fits at {remedies[0]}" if usable else "no tp_degree fits this model"
            )
            return InputError(f"{chip.name} cannot run tp_degree={degree}; {works}")

        changes: dict[str, Any] = {}
        if length := self.longest(degree, layout.max_length):
            changes["max_length"] = length
        if layout.cache_rows > layout.decode_buckets[-1].cache_rows:
            changes["prefix_cache"] = "auto"
        if layout.dtype == torch.float32:
            changes["dtype"] = "bfloat16"
        if layout.quantization is None:
            changes["quantization"] = "int8"
        if layout.widest > 512:
            changes["buckets"] = [512]
        remedies += [
            setting(name, value)
            for name, value in changes.items()
            if self.fits(tp_degree=degree, **{name: value})
        ]
        if not config.capabilities.tensor_parallel:
            split = (self.fits(backend="neuron", tp_degree=each) for each in chip.degrees[1:])
            if any(split):
                remedies.append(setting("backend", "neuron"))
        works = f"It fits with {', or with '.join(remedies)}" if remedies else "No one option helps"
        if setting("quantization", "int8") in remedies:
            works += "; int8 saves memory but may be slower"
        return InputError(
            f"at tp_degree={degree} this model needs {_bytes(config) / GIB:.1f} GiB a core, and a "
            f"core has {(chip.core_bytes - _LEAST_RESERVE) // GIB} GiB for tensors of up to "
            f"{_TENSOR_BYTES // GIB} GiB each. {works}"
        )

    def _smallest(self, **changes: Any) -> EngineConfig:
        return self._with(most_spare_rows=0, pads_shards=False, **changes)

    def _with(self, most_spare_rows: int, pads_shards: bool = True, **changes: Any) -> EngineConfig:
        """The config with `changes` to the options. A model on NeuronCores is never on the CPU."""
        return _configure(
            self.architecture,
            replace(self.options, **changes),
            on_cpu=False,
            chip=self.chip,
            tied=self.tied,
            most_spare_rows=most_spare_rows,
            pads_shards=pads_shards,
        )


def degree_note(built: EngineConfig, options: LoadOptions) -> str | None:
    """What to tell a user who compiles ahead of time, if the default degree depends on the host."""
    if not built.capabilities.on_neuron_cores:
        return None
    options, tied = replace(options, backend=built.backend), built.layout.ties_head
    least, safe = (
        size(built.architecture, options, on_cpu=False, hardware=host, tied=tied).layout.tp_degree
        for host in (Hardware(built.chip, 1), Hardware.largest(built.chip))
    )
    if least == safe:
        return None
    degree = built.layout.tp_degree
    return (
        f"This model's default tp_degree is {safe} where each copy can have {safe} NeuronCores, "
        f"and {least} elsewhere. These graphs need {setting('tp_degree', degree)}. For the other "
        f"hosts, compile with {setting('tp_degree', least if degree == safe else safe)}."
    )


def memory_warning(config: EngineConfig) -> str | None:
    """What to tell the user of a model that fits, but leaves the runtime little room."""
    if not config.capabilities.on_neuron_cores or _is_safe(config):
        return None
    roomy = (
        f"{setting('tp_degree', degree)}, on an instance with that many cores"
        for degree in _degrees(config)
        if _is_safe(replace(config, layout=replace(config.layout, tp_degree=degree)))
    )
    return (
        f"this model takes about {_bytes(config) / GIB:.1f} GiB of each core's "
        f"{config.chip.core_bytes // GIB}, which leaves little for code and scratch space; if the "
        "device runs out of memory, use "
        f"{next(roomy, 'a smaller max_length (--max-length)')}"
    )


def has_room_to_untie(config: EngineConfig) -> bool:
    """Whether a tied head could get a weight of its own, beside all else that the cores hold."""
    if not (config.layout.ties_head and config.capabilities.on_neuron_cores):
        return True
    return _bytes(config.untied) <= config.chip.core_bytes - _LEAST_RESERVE


def _degrees(config: EngineConfig) -> list[int]:
    return list(config.chip.degrees) if config.capabilities.tensor_parallel else [1]


def _bytes(config: EngineConfig) -> int:
    return sum(config.memory_per_core().values())


def _is_safe(config: EngineConfig) -> bool:
    return _bytes(config) <= config.chip.core_bytes - _SAFE_RESERVE


def with_longer(
    first: EngineConfig, device: torch.device | None, options: LoadOptions
) -> EngineConfig:
    """`first` with the configs that it may grow into.

    Each doubles the length of the one before, up to the model's limit or to what memory holds.
    """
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
        if _host_bytes(last, model, device) > room:
            break
        longer.append(last)
    return replace(first, longer=tuple(longer))


def total_memory(device: torch.device | None) -> int:
    """In bytes. What is free would differ between runs, and perplexity's window with it."""
    if device is not None and device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return within_container_limit(psutil.virtual_memory().total)


def _lengthened(config: EngineConfig, length: int, grows_prefix_cache: bool) -> EngineConfig:
    """It keeps the earlier buckets, so that short requests still read few cache rows."""
    layout, architecture = config.layout, config.architecture
    added = (length - layout.max_length) * (2 if architecture.encoder else 1)
    rows = layout.decode_buckets[-1].cache_rows
    longest = [each for each in layout.decode_buckets if each.cache_rows == rows]
    decode = [*layout.decode_buckets, *(Bucket(each.tokens, rows + added) for each in longest)]
    widest = layout.widest
    if config.capabilities.compiles:
        while widest >= 2 * _NARROWEST_PACK and widest * length * architecture.heads > _MOST_SCORES:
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


def _cpu_row_bytes(model: Transformer) -> int:
    rows = cpu_cache_rows(model.decoder, model.sharding.dtype)
    return sum(width * dtype.itemsize for width, dtype in rows.values())


def _host_bytes(config: EngineConfig, model: Transformer, device: torch.device | None) -> int:
    layout, uses = config.layout, config.memory_per_core(model)
    if device is None:  # All of XLA's ranks are on this host.
        return layout.tp_degree * sum(uses.values())
    cache = uses["KV cache"]
    if device.type == "cpu":
        cache = cache // cache_row_bytes(model) * _cpu_row_bytes(model)
    attention = working_bytes(device, config.architecture.heads, layout.widest, layout.max_length)
    return uses["weights"] + cache + attention
