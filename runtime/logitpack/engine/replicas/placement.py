"""How many copies of a model run, and where."""

import threading
import weakref
from dataclasses import dataclass

import torch

from logitpack.backends import choice, neuron
from logitpack.backends.config import EngineConfig
from logitpack.engine.engine import Engine
from logitpack.engine.growing import GrowingEngine
from logitpack.engine.replicas.engine import ReplicatedEngine
from logitpack.engine.replicas.process import Process
from logitpack.errors import Error
from logitpack.options import Degree


@dataclass(frozen=True)
class _Holders:
    """Processes that hold NeuronCores. Later models join them, as those cores are taken."""

    backend: str
    tp_degree: int
    processes: list[weakref.ref[Process]]

    def running(self) -> list[Process]:
        found = (reference() for reference in self.processes)
        return [process for process in found if process and process.is_running]


_starting = threading.Lock()
_holders = _Holders("", 0, [])


def held_degree() -> int | None:
    """The `tp_degree` of the NeuronCores that this process or its replicas hold."""
    return _holders.tp_degree if _holders.running() else neuron.held_degree()


def start(
    engine_config: EngineConfig,
    device: torch.device | None,
    asked: Degree,
    cache_dir: choice.CacheDir,
) -> tuple[Engine, int]:
    """The engine, and its number of copies."""
    on_neuron = engine_config.capabilities.on_neuron_cores
    with _starting:
        joined = _holders.running() if on_neuron else []
        count = _automatic_count(engine_config, joined) if asked == "auto" else int(asked)
        if count == 1 and not joined:
            backend = choice.start(engine_config, device, cache_dir)
            return GrowingEngine(backend, engine_config), 1
        devices = _devices(device, count)
        if on_neuron:
            processes = _on_neuron_cores(engine_config, count, joined)
        else:
            processes = [Process(_threads(count)) for _ in range(count)]
        return ReplicatedEngine(processes, devices, engine_config, cache_dir), count


def _automatic_count(engine_config: EngineConfig, joined: list[Process]) -> int:
    can = engine_config.capabilities
    if not (can.on_neuron_cores and can.tensor_parallel) or neuron.held_degree():
        return 1
    return len(joined) or max(neuron.visible_cores() // engine_config.layout.tp_degree, 1)


def _threads(count: int) -> dict[str, str]:
    """Each replica's part of the host's threads."""
    part = str(max(torch.get_num_threads() // count, 1))
    return {"OMP_NUM_THREADS": part, "MKL_NUM_THREADS": part}  # PyTorch obeys MKL's if set.


def _devices(first: torch.device | None, count: int) -> list[torch.device | None]:
    if first is None or first.type != "cuda":
        return [first] * count
    indices = range(first.index or 0, torch.cuda.device_count())
    if len(indices) < count:
        raise Error(
            f"dp_degree={count} needs as many GPUs, and PyTorch sees {len(indices)} from {first} "
            "on; lower it"
        )
    return [torch.device("cuda", index) for index in indices[:count]]


def _on_neuron_cores(
    engine_config: EngineConfig, count: int, joined: list[Process]
) -> list[Process]:
    global _holders
    backend, degree = engine_config.backend, engine_config.layout.tp_degree
    if neuron.held_degree():
        raise Error(
            "this process holds NeuronCores for an earlier model, so dp_degree must be 1; "
            "load this model first, or in another process"
        )
    if not joined:
        environments = neuron.replica_environments(count, degree)
        processes = [Process(_threads(count) | each) for each in environments]
        _holders = _Holders(backend, degree, list(map(weakref.ref, processes)))
        return processes
    if (backend, degree) != (_holders.backend, _holders.tp_degree) or count > len(joined):
        raise Error(
            f"an open model holds NeuronCores with backend={_holders.backend!r}, "
            f"tp_degree={_holders.tp_degree} and dp_degree={len(joined)}; share them by using "
            "those settings, or close it first"
        )
    return joined[:count]
