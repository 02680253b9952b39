"""Checks a back end from the bottom up, so that the first failure points at its cause.

The chip comes first, then two tiny graphs, which compile in seconds and have exact answers, and
then a model's buckets and heads.
"""

import inspect
import logging
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from logitpack.arguments import one_of
from logitpack.arrays import dtype_name
from logitpack.backends.choice import check_target, compiler_for, open_device
from logitpack.backends.compiled.binaries import CHECK_BINARIES, BinaryInfo
from logitpack.backends.config import EngineConfig
from logitpack.backends.devices import Device
from logitpack.backends.devices.neuron_host import host_chip, variables
from logitpack.backends.hardware import BACKENDS
from logitpack.errors import Error
from logitpack.layers.sharding import all_reduce
from logitpack.loading import load, plan
from logitpack.tools.selftest import buckets, encoders
from logitpack.tools.selftest.reference import Reference
from logitpack.tools.selftest.report import Outcome, Survey, attempt, failed
from logitpack_compiler.cache import CompileCache
from logitpack_compiler.errors import CompileError, CompilerFailed
from logitpack_compiler.graph import Graph, Port
from logitpack_compiler.store import key_of

_log = logging.getLogger("logitpack.compiler")
_MODEL_SIZES = ("vocab", "width", "inner", "heads", "kv_heads", "head_dim", "max_positions")
_SIZE = 128  # This is the side of the chip's matrix unit.
_MATRIX = Port("matrix", (_SIZE, _SIZE), torch.float32)
_CACHE = Port("cache", (2 * _SIZE, _SIZE), torch.float32)
_IDS = Port("ids", (_SIZE,), torch.int32)
_SUM = Port("sum", _MATRIX.shape, torch.float32)


def run(
    name: str | None, options: dict[str, Any], system: Survey
) -> Generator[Outcome, None, None]:
    """`options` are `load`'s keywords. Without a `name`, a small random model is made."""
    if options.get("backend", "auto") == "auto":
        # Unlike `load`, it never falls back to the CPU. Only the torch back end takes a device.
        options = options | {"backend": "torch" if "device" in options else "neuron"}
    backend = options["backend"]
    capabilities = BACKENDS[one_of("backend", backend, list(BACKENDS))]
    if capabilities.on_neuron_cores:
        outcome = _check_chip(system)
        yield outcome
        if outcome.verdict == "FAILED":
            return
    with ExitStack() as stack:
        if name is None:
            name = stack.enter_context(tempfile.TemporaryDirectory(prefix="logitpack-selftest-"))
            buckets.save_small_model(Path(name))
            has_two_ranks = not capabilities.on_neuron_cores or system.chip.visible_cores > 1
            degree = 2 if capabilities.tensor_parallel and has_two_ranks else 1
            options = buckets.SMALL_LAYOUT | {"tp_degree": degree} | options
        try:
            config = plan(name, **options)
        except Exception as error:
            yield failed("plan", error)
            return
        settings = _settings(config)
        summary = "{backend} back end, {dtype}, tp_degree {tp_degree}, max_length {max_length}"
        yield Outcome("plan", "ok", summary.format(**settings), settings=settings)

        for outcome in _check_tiny_graphs(config, options.get("cache_dir")):
            yield outcome
            if outcome.verdict == "FAILED":  # A model would take minutes to fail the same way.
                return
        yield from _check_model(name, options, config)


def _check_model(name: str, options: dict[str, Any], config: EngineConfig) -> Iterator[Outcome]:
    options = {**options, "dp_degree": 1}
    try:
        with variables({CHECK_BINARIES: "again"}):
            model = load(name, **options)
    except Exception as error:
        yield failed("load", error)
        return
    with model, closing(Reference(name, options, config)) as reference:
        yield Outcome("load", "ok", str(model.info["device"]))
        if model.is_encoder:
            yield from encoders.check(model, config, reference)
        else:
            yield from buckets.check(model, config, reference)
        if config.image_tower:
            yield from encoders.check_image_tower(model, config.image_tower, reference)


def _check_chip(system: Survey) -> Outcome:
    """A host with a chip and no compiler passes, since it can run a cache from another host."""
    chip, problems = system.chip, [f"- {each}" for each in system.problems]
    if chip.visible_cores:
        try:
            check_target(host_chip())
        except Error as error:
            return failed("chip", error)
        found = f"{chip.visible_cores} of {chip.cores} NeuronCores visible"
        family = chip.family or "an instance whose family libnrt does not tell"
        return Outcome("chip", "ok", "\n".join([f"{found}, on {family}", *problems]))
    remedy = (
        "Run this on a Neuron instance where `neuron-ls` lists the chips. To test this host "
        "without a chip, pass --backend xla or --backend torch."
    )
    return Outcome("chip", "FAILED", "\n".join(["no NeuronCore can be used", *problems, remedy]))


def _settings(config: EngineConfig) -> dict[str, Any]:
    """What loading has settled, and the model's sizes, which stand in for its name."""
    architecture = config.architecture
    model = {size: getattr(architecture, size) for size in _MODEL_SIZES}
    model["layers"] = len(architecture.layers)
    model["has"] = [
        key for key in ("mixture", "delta_net", "encoder") if getattr(architecture, key)
    ]
    return asdict(config.layout) | {
        "backend": config.backend,
        "dtype": dtype_name(config.layout.dtype),
        "prefix_cache": config.prefix_cache,
        "core_bytes": config.memory_per_core(),
        "model": model,
    }


class _Step(nn.Module):
    """What a model does, in small: gather rows, multiply by a weight, and scatter in place."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, cache: Tensor, ids: Tensor) -> tuple[Tensor]:
        return (cache.index_copy(0, ids.long(), cache.index_select(0, ids) @ self.weight),)


class _Sum(nn.Module):
    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.ranks = ranks

    def forward(self, matrix: Tensor) -> tuple[Tensor]:
        return (all_reduce(matrix, self.ranks),)


def _check_tiny_graphs(config: EngineConfig, cache_dir: Path | None) -> Iterator[Outcome]:
    backend, ranks = config.backend, config.layout.tp_degree
    if not config.capabilities.compiles:
        yield Outcome("tiny graph", "skipped", f"the {backend} back end compiles no graphs")
        return
    yield attempt("tiny graph", partial(_check_step, backend, ranks, cache_dir))
    # A process can use NeuronCores at only one degree, so there it must be the model's.
    if not config.capabilities.on_neuron_cores:
        ranks = max(ranks, 2)
    if ranks > 1:
        yield attempt("all-reduce", partial(_check_sum, backend, ranks, cache_dir))
    else:
        yield Outcome("all-reduce", "skipped", "it needs --tp-degree 2 and the neuron back end")


def _check_step(backend: str, ranks: int, cache_dir: Path | None) -> str:
    weights = [_small_integers(_MATRIX, seed=rank) for rank in range(ranks)]
    cache = _small_integers(_CACHE, seed=ranks)
    ids = torch.arange(2 * _SIZE - 1, 0, -2).int()
    module = _Step(torch.empty(_MATRIX.shape, device="meta"))
    graph = Graph("step", module, (_CACHE, _IDS), (_CACHE,), {"weight": _MATRIX}, ranks)
    with _device_with(graph, backend, cache_dir) as device:
        device.write(_MATRIX.name, weights)
        device.write(_CACHE.name, [cache] * ranks)
        device.write(_IDS.name, [ids] * ranks)
        for _ in range(2):  # The second run reads what the first left on the device.
            device.run(graph.name)
        for rank, step in enumerate(map(_Step, weights)):
            [once] = step(cache, ids)
            [twice] = step(once, ids)
            _expect(device, _CACHE, rank, twice)
    return "gather, product and scatter are exact"


def _check_sum(backend: str, ranks: int, cache_dir: Path | None) -> str:
    matrices = [_small_integers(_MATRIX, seed=rank) for rank in range(ranks)]
    graph = Graph("sum", _Sum(ranks), (_MATRIX,), (_SUM,), replicas=ranks)
    with _device_with(graph, backend, cache_dir) as device:
        device.write(_MATRIX.name, matrices)
        device.run(graph.name)
        for rank in range(ranks):
            _expect(device, _SUM, rank, torch.stack(matrices).sum(0))
    return f"exact on {ranks} ranks"


@contextmanager
def _device_with(graph: Graph, backend: str, cache_dir: Path | None) -> Iterator[Device]:
    """These graphs have no safer build, so they bypass `Binaries`, but log what it would."""
    source = key_of(graphs=Path(__file__).read_bytes(), all_reduce=inspect.getsource(all_reduce))
    identity = f"selftest on {graph.replicas}: {source}"
    label = f"selftest (tp_degree {graph.replicas})"
    cache = CompileCache(compiler_for(backend), cache_dir, identity, label)
    with closing(open_device(backend, graph.replicas)) as device:
        try:
            [program] = cache.programs([graph])
        except CompileError as error:
            if isinstance(error, CompilerFailed):
                _log.debug("%s", error, extra={"compile_log": error.log})
            raise Error(str(error)) from error
        found = [BinaryInfo.of(program, "the usual build", cache)]
        _log.debug("using %s", found, extra={"binaries": found})
        device.load([program])
        yield device


def _small_integers(port: Port, seed: int) -> Tensor:
    """Values so small that every product and sum is exact, even in bfloat16."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-1, 2, port.shape, generator=generator, dtype=port.dtype)


def _expect(device: Device, port: Port, rank: int, expected: Tensor) -> None:
    if wrong := int((device.read(port.name, rank) != expected).sum()):
        raise Error(f"{wrong:,} of {expected.numel():,} values are wrong on rank {rank}")
