"""Turns `load`'s options into a blueprint, choosing what was left open."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from logitpack.arguments import integer, one_of
from logitpack.backends.backend import Layout
from logitpack.backends.blueprint import Blueprint, cache_row_bytes
from logitpack.errors import InputError
from logitpack.layers.architecture import Architecture
from logitpack.layers.transformer import Transformer
from logitpack.scheduling.plan import Bucket

Degree = int | Literal["auto"]
Buckets = Sequence[int | tuple[int, int]]

DEFAULT_MAX_LENGTH = 8192
NEURON_DEGREES = (1, 2, 4, 8, 12, 24)
GIB = 2**30
CORE_BYTES = 15 * GIB  # of 16: the rest is for code and the runtime's queues
_TENSOR_BYTES = 4 * GIB  # larger tensors are undefined in older Neuron runtimes
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def size(
    architecture: Architecture,
    backend: str,
    on_cpu: bool,
    *,
    dtype: str | torch.dtype = "auto",
    tp_degree: Degree = "auto",
    max_length: int | None = None,
    buckets: Buckets | None = None,
    layers_per_graph: int | None = None,
) -> Blueprint:
    name = one_of("dtype", str(dtype).removeprefix("torch."), ["auto", *_DTYPES])
    chosen = _DTYPES.get(name, torch.float32 if on_cpu else torch.bfloat16)
    length = _max_length(architecture, max_length)
    packs = _buckets(
        _default_buckets(backend, on_cpu, length) if buckets is None else buckets, length
    )
    least_pool = length + packs[-1].tokens  # the longest sequence, and the rest of its last pack
    if backend == "torch":
        row = cache_row_bytes(Transformer(architecture, 1, chosen, length))
        steps = [Bucket(64 if on_cpu else 256, least_pool + min(2 * GIB // row, 65536))]
    else:
        pool = least_pool + min(8 * length, 8192)
        # A step is bound by reading weights and cache, so a small one pays only if it reads less.
        has_small = pool > 2048 and backend != "torch-neuronx"
        steps = [Bucket(8, 2048)] * has_small + [Bucket(32, pool)]
    layout = Layout(
        dtype=chosen,
        tp_degree=1 if tp_degree == "auto" else integer("tp_degree", tp_degree, 1),
        max_length=length,
        buckets=packs,
        steps=tuple(steps),
        layers_per_graph=None
        if layers_per_graph is None
        else integer("layers_per_graph", layers_per_graph, 1),
    )
    if backend in ("torch", "torch-neuronx") and layout.tp_degree > 1:
        raise InputError(
            f"the {backend} back end runs on one device, so tp_degree must be 1, not {tp_degree}; "
            "the neuron and xla back ends split a model"
        )
    blueprint = Blueprint(backend, architecture, layout)
    return _fitted(blueprint, tp_degree == "auto") if "neuron" in backend else blueprint


def _max_length(architecture: Architecture, asked: int | None) -> int:
    limit = architecture.max_positions
    length = min(limit, DEFAULT_MAX_LENGTH) if asked is None else integer("max_length", asked, 1)
    if length > limit and not architecture.stretches:
        raise InputError(f"max_length is {length}, but this model has {limit} positions; lower it")
    return length


def _default_buckets(backend: str, on_cpu: bool, max_length: int) -> Buckets:
    if backend == "torch":
        return [1024 if on_cpu else 4096]
    if backend == "torch-neuronx":
        return [512]
    # Every slot attends to its whole pack and to all cache rows read, masked or not, so narrow
    # packs waste less; but below 512, the head's rows are mostly padding.
    return [(512, 1024), (512, 2048), (512, max_length)]


def _buckets(asked: Any, max_length: int) -> tuple[Bucket, ...]:
    if not isinstance(asked, list | tuple) or not asked:
        raise InputError(f"buckets must list sizes or (tokens, cache rows) pairs, not {asked!r}")
    buckets = set()
    for each in asked:
        tokens, rows = (
            each if isinstance(each, list | tuple) and len(each) == 2 else (each, max_length)
        )
        rows = min(integer("a bucket's cache rows", rows, 0), max_length)
        buckets.add(Bucket(integer("a bucket's size", tokens, 1, 2**16), rows))
    if all(bucket.cache_rows < max_length - 1 for bucket in buckets):
        buckets.add(Bucket(max(buckets).tokens, max_length))  # or long sequences could not run
    return tuple(sorted(buckets))


def _fitted(blueprint: Blueprint, any_degree: bool) -> Blueprint:
    """The blueprint, if it fits Inferentia2's cores; or with the least degree that does."""
    degree = blueprint.layout.tp_degree
    if degree in NEURON_DEGREES and _fits(blueprint):
        return blueprint
    others = (
        replace(blueprint, layout=replace(blueprint.layout, tp_degree=n)) for n in NEURON_DEGREES
    )
    usable = list(filter(_fits, others))
    if usable and any_degree and blueprint.backend == "neuron":
        return usable[0]
    if degree not in NEURON_DEGREES:
        cause = f"Inferentia2 cannot run tp_degree={degree}"
    else:
        needed = sum(blueprint.memory_per_core().values()) / GIB
        cause = (
            f"at tp_degree={degree} this model needs {needed:.1f} GiB a core, and a core has "
            f"{CORE_BYTES // GIB} GiB for tensors of up to {_TENSOR_BYTES // GIB} GiB each"
        )
    degrees = ", ".join(str(each.layout.tp_degree) for each in usable)
    remedy = (
        f"the neuron back end fits it at tp_degree {degrees}" if usable else "no tp_degree fits it"
    )
    halving = " or dtype=bfloat16" * (blueprint.layout.dtype == torch.float32)
    raise InputError(f"{cause}; {remedy}. A smaller max_length{halving} needs less")


def _fits(blueprint: Blueprint) -> bool:
    largest = max(weight.nbytes for weight in blueprint.model().parameters())
    return largest < _TENSOR_BYTES and sum(blueprint.memory_per_core().values()) <= CORE_BYTES
