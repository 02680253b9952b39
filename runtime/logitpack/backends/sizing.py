"""Turns `load`'s options into an `EngineConfig`, choosing what was left open.

On NeuronCores, `Fitter` chooses the degree and the KV cache that fit the cores' memory. Elsewhere a
model starts at `DEFAULT_MAX_LENGTH`, so that short requests never pay for the length that it could
read, and growth.py lists the configs that it may grow into.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import psutil
import torch

from logitpack.arguments import integer, one_of
from logitpack.arrays import dtype_name
from logitpack.backends import buckets, caches
from logitpack.backends.caches import CacheBytes, Spare
from logitpack.backends.config import EngineConfig
from logitpack.backends.hardware import BACKENDS, GIB, Chip, Hardware
from logitpack.backends.interface import Bucket, Layout
from logitpack.backends.key_blocks import all_attention_shapes, may_use_single_softmax
from logitpack.backends.torch.attention import cpu_cache_rows, working_bytes
from logitpack.backends.tuning import Tuning, stored
from logitpack.errors import InputError
from logitpack.layers.architecture import Architecture
from logitpack.layers.experts import pack_size
from logitpack.layers.transformer import Transformer
from logitpack.options import LoadOptions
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
# The caches may always have this much to spare. XLA gets less, since it commits all of it at once.
_SPARE_BYTES, _XLA_SPARE_BYTES = 2 * GIB, GIB // 2
SPARE_ROWS = 8192  # These are enough for most jobs.
_MOST_SPARE_ROWS = 2**18  # More would only add buckets for decoding.


def size(
    architecture: Architecture,
    options: LoadOptions,
    on_cpu: bool,
    hardware: Hardware,
    tied: bool = False,
    tuning: Tuning | None = None,
) -> EngineConfig:
    """`options` name a back end. On NeuronCores, the result fits the cores' memory.

    `tied` says that config.json ties the head to the embedding.
    """
    fitter = Fitter(architecture, options, hardware.chip, tied, tuning or Tuning(), on_cpu)
    asked = fitter.least()
    if not asked.capabilities.on_neuron_cores:
        return fitter.off_chip(asked, hardware.device)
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
    if tuning.layers_per_graph:
        options = replace(options, layers_per_graph=tuning.layers_per_graph)
    if tuning.layers_per_graph or tuning.pack_size or tuning.single_softmax:
        try:
            tuned = size(architecture, options, on_cpu, hardware, tied, tuning)
            if tuning.single_softmax and not _may_use_single_softmax(tuned):
                raise InputError("a single softmax leaves a core too little memory")
        except InputError:  # With these options, the tuned graphs leave too little memory.
            if tuning.on_trial:
                raise
            return config
        config = tuned
    return replace(config, tuning=tuning)


def _may_use_single_softmax(config: EngineConfig) -> bool:
    has_room = not config.capabilities.on_neuron_cores or _is_safe(config)
    return has_room and may_use_single_softmax(all_attention_shapes(config.model(), config.layout))


def setting(name: str, value: object) -> str:
    """An option as both `load` and the command line take it."""
    typed = ",".join(map(str, value)) if isinstance(value, list) else value
    return f"{name}={value!r} (--{name.replace('_', '-')} {typed})"


def default_dtype(on_cpu: bool) -> torch.dtype:
    return torch.float32 if on_cpu else torch.bfloat16


def _max_length(architecture: Architecture, asked: int | None) -> int:
    limit = architecture.max_positions
    length = min(limit, DEFAULT_MAX_LENGTH) if asked is None else integer("max_length", asked, 1)
    if length > limit and not architecture.stretches:
        raise InputError(
            f"max_length is {length}, but this model has {limit} positions; "
            f"lower it to {setting('max_length', limit)}"
        )
    return length


@dataclass(frozen=True)
class Fitter:
    """Fits a model into its device, or finds the options with which it would fit NeuronCores."""

    architecture: Architecture
    options: LoadOptions
    chip: Chip
    tied: bool = False
    tuning: Tuning = field(default_factory=Tuning)
    on_cpu: bool = False

    def least(
        self, *, pads_shards: bool = True, widens_packs: bool = True, **changes: Any
    ) -> EngineConfig:
        """The config with the least caches that can work, and with `changes` to the options."""
        architecture, options = self.architecture, replace(self.options, **changes)
        can = BACKENDS[options.backend]
        name = one_of("dtype", dtype_name(options.dtype), ["auto", *_DTYPES])
        if options.quantization is not None:
            one_of("quantization", options.quantization, ["int8", "int4"])
        length = _max_length(architecture, options.max_length)
        shapes, extra_shapes = self._buckets(options, length, widens_packs)
        degree = 1 if options.tp_degree == "auto" else integer("tp_degree", options.tp_degree, 1)
        if degree > 1 and not can.tensor_parallel:
            raise InputError(
                f"the {options.backend} back end runs on one device, so tp_degree must be 1, not "
                f"{degree}; the neuron and xla back ends split a model (--backend neuron)"
            )
        layers_per_graph = options.layers_per_graph
        if layers_per_graph is not None:
            layers_per_graph = integer("layers_per_graph", layers_per_graph, 1)
        layout = Layout(
            dtype=_DTYPES.get(name, default_dtype(self.on_cpu)),
            tp_degree=degree,
            max_length=length,
            pads_shards=pads_shards and degree > 1,
            buckets=shapes,
            extra_buckets=extra_shapes,
            decode_buckets=(),
            cache_rows=0,
            layers_per_graph=layers_per_graph,
            quantization=options.quantization,
            # A graph keeps an int8 head as integers, and the embedding as floats.
            ties_head=self.tied and not (can.compiles and options.quantization == "int8"),
            blockwise_attention=not self.tuning.single_softmax,
            bidirectional=architecture.bidirectional,
        )
        config = EngineConfig(options.backend, architecture, layout, 0, chip=self.chip)
        return with_caches(config, Spare(), given_prefix_cache(options), self.on_cpu)

    def off_chip(self, least: EngineConfig, device: torch.device | None) -> EngineConfig:
        """`least` with caches for the `torch` back end on `device`, or else for XLA on a host."""
        model, layout = least.model(), least.layout
        sizes, length = _cache_bytes(least, model, device), layout.max_length
        every_layer = sizes.row + sizes.local_row
        given, most_rows = given_prefix_cache(self.options), buckets.DECODE_SEQUENCES * length
        # A given size has its rows in `least` already, but the local layers must keep as many.
        for_given = (given or 0) * sizes.local_row
        if least.capabilities.compiles:  # Its graphs must not depend on the host's memory.
            room = max(_XLA_SPARE_BYTES // layout.tp_degree, SPARE_ROWS * every_layer)
            return self._filled(least, sizes, max(room, for_given), most_rows)
        # The device may also train a model or hold another, so the caches take a quarter.
        quarter = int(memory_for(device, self.options) - host_bytes(least, model, device)) // 4
        room = max(_SPARE_BYTES, quarter if given is None else for_given)
        config = self._filled(least, sizes, room, max(most_rows, 2**16))
        if self.on_cpu and given is None:
            # A CPU commits only the rows that are used, so a smaller prefix cache saves memory.
            most = max(GIB // 2 // every_layer, length)
            config = replace(config, prefix_cache=min(config.prefix_cache, most))
        return config

    def fit(self, any_degree: bool, cores: int) -> EngineConfig | None:
        """None means that the model cannot fit the NeuronCores.

        With `any_degree`, it takes the least degree up to `cores` that is safe. Failing that it
        takes the least that fits, even if that is above `cores`.
        """
        asked = self.least()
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
        for widens_packs in (True, False):
            if _is_safe(config := self.least(widens_packs=widens_packs, tp_degree=degree)):
                return self._on_cores(config)
        return self._smallest(tp_degree=degree)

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
        if layout.decode_buckets and layout.cache_rows > layout.decode_buckets[-1].cache_rows:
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
        needed = math.ceil(10 * _bytes(config) / GIB) / 10
        return InputError(
            f"at tp_degree={degree} this model needs {needed:.1f} GiB a core, and a "
            f"core has {(chip.core_bytes - _LEAST_RESERVE) // GIB} GiB for tensors of up to "
            f"{_TENSOR_BYTES // GIB} GiB each. {works}"
        )

    def _buckets(
        self, options: LoadOptions, length: int, widens_packs: bool
    ) -> tuple[tuple[Bucket, ...], tuple[Bucket, ...]]:
        """The layout's buckets, and its extra ones."""
        architecture, tuned = self.architecture, self.tuning.pack_size
        can = BACKENDS[options.backend]
        if architecture.bidirectional and options.buckets is not None:
            return buckets.given_encoder_buckets(options.buckets, length), ()
        if architecture.bidirectional:
            return buckets.encoder_buckets(can, self.on_cpu, length, tuned or buckets.ENCODER_PACK)
        if options.buckets is not None:
            return buckets.given_buckets(options.buckets, length), ()
        packs = [tuned or buckets.PACK]
        if architecture.mixture and widens_packs and not tuned:
            packs.append(pack_size(architecture.mixture))
        shapes = buckets.default_buckets(can, self.on_cpu, length, packs)
        return shapes, buckets.extra_buckets(can, architecture, shapes)

    def _smallest(self, **changes: Any) -> EngineConfig:
        return self.least(pads_shards=False, widens_packs=False, **changes)

    def _on_cores(self, least: EngineConfig) -> EngineConfig:
        """`least` with caches that take the memory that is safely free."""
        model, length = least.model(), least.layout.max_length
        sizes, uses = CacheBytes.of(model, least.layout), least.memory_per_core(model)
        used, usable = sum(uses.values()), self.chip.core_bytes - _LEAST_RESERVE
        limit = self.chip.core_bytes - _SAFE_RESERVE
        if used + SPARE_ROWS * (sizes.row + sizes.local_row) <= usable // 2:
            # A small model leaves half of each core for a second one in the same process.
            limit = min(usable // 2, used + max(uses["weights"], _SPARE_BYTES))
        elif least.layout.ties_head and has_room_to_untie(least):
            limit = min(limit, usable - model.head.weight.nbytes)
        room, most_rows = limit - used, buckets.DECODE_SEQUENCES * length
        if least.capabilities.copies_kv_cache:
            most_rows = min(8 * length, 2048)
        elif (given := given_prefix_cache(self.options)) is not None:
            most_rows = min(8 * length, SPARE_ROWS)
            room = min(room, SPARE_ROWS * sizes.row + max(given, SPARE_ROWS) * sizes.local_row)
        while True:  # A decode step that reads more rows needs a little more working memory.
            config = self._filled(least, sizes, room, most_rows)
            if (excess := sum(config.memory_per_core(model).values()) - limit) <= 0 or room <= 0:
                return config
            room -= max(excess, 2**20)

    def _filled(
        self, least: EngineConfig, sizes: CacheBytes, room: int, most_rows: int
    ) -> EngineConfig:
        most_rows, given = min(most_rows, _MOST_SPARE_ROWS), given_prefix_cache(self.options)
        spare = Spare.within(room, most_rows, max(most_rows, given or 0), least.layout, sizes)
        return with_caches(least, spare, given, self.on_cpu)


def given_prefix_cache(options: LoadOptions) -> int | None:
    if isinstance(options.prefix_cache, str) and options.prefix_cache == "auto":
        return None
    return integer('prefix_cache, if not "auto",', options.prefix_cache, 0, _MOST_CACHED_TOKENS)


def with_caches(
    config: EngineConfig, spare: Spare, prefix_cache: int | None, on_cpu: bool
) -> EngineConfig:
    """Unless `prefix_cache` is given, every row of the KV cache may keep a prefix."""
    if config.layout.bidirectional:
        return config
    architecture, length, pack = config.architecture, config.layout.max_length, config.layout.widest
    rows = caches.cache_rows(architecture, length, pack, spare)
    decode = buckets.decode_buckets(config.capabilities, on_cpu, architecture, length, rows)
    layout = replace(
        config.layout,
        decode_buckets=decode,
        cache_rows=max(rows, (prefix_cache or 0) + pack),
        local=caches.local_layout(architecture, length, pack, spare, config.capabilities.compiles),
    )
    kept = rows if prefix_cache is None else prefix_cache
    return replace(config, layout=layout, prefix_cache=kept, spare=spare)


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
        + ", or ".join([*islice(roomy, 1), "a smaller max_length (--max-length)"])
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


def total_memory(device: torch.device | None) -> int:
    """In bytes. What is free would differ between runs, and perplexity's window with it."""
    if device is not None and device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return within_container_limit(psutil.virtual_memory().total)


def memory_for(device: torch.device | None, options: LoadOptions) -> float:
    """What one copy of a model may take. Copies on a CPU share the host's memory."""
    is_shared = options.dp_degree != "auto" and (device is None or device.type == "cpu")
    return _MEMORY_SHARE * total_memory(device) / (int(options.dp_degree) if is_shared else 1)


def _cache_bytes(
    config: EngineConfig, model: Transformer, device: torch.device | None
) -> CacheBytes:
    is_cpu = device is not None and device.type == "cpu"
    kinds = cpu_cache_rows(model.decoder, model.sharding.dtype) if is_cpu else None
    return CacheBytes.of(model, config.layout, kinds)


def host_bytes(config: EngineConfig, model: Transformer, device: torch.device | None) -> int:
    layout, uses = config.layout, config.memory_per_core(model)
    if device is None:  # All of XLA's ranks are on this host.
        return layout.tp_degree * sum(uses.values())
    attention = working_bytes(device, config.architecture.heads, layout.widest, layout.max_length)
    return uses["weights"] + _cache_bytes(config, model, device).total(layout) + attention
