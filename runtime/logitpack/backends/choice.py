"""Which back end runs, and on what. A back end is imported only when it is asked for."""

import os

import torch

from logitpack.arguments import one_of
from logitpack.backends.backend import Backend
from logitpack.backends.capabilities import BACKENDS
from logitpack.backends.compiled.backend import CompiledBackend
from logitpack.backends.config import EngineConfig
from logitpack.backends.device import Device
from logitpack.backends.eager.backend import EagerBackend
from logitpack.backends.eager.native import best_operations
from logitpack.errors import Error, InputError

CacheDir = str | os.PathLike[str] | None


def choose(backend: str, device: str | torch.device | None) -> tuple[str, torch.device | None]:
    """The back end, and for `torch` its device."""
    if one_of("backend", backend, ["auto", *BACKENDS]) == "auto":
        from logitpack.backends.neuron import visible_cores

        backend = "neuron" if device is None and visible_cores() else "torch"
    if not BACKENDS[backend].compiles:
        return backend, _torch_device(device)
    if device is not None:
        raise InputError(f"device= is for the torch back end; leave it out with {backend}")
    return backend, None


def start(engine_config: EngineConfig, device: torch.device | None, cache_dir: CacheDir) -> Backend:
    model, layout = engine_config.model(), engine_config.layout
    if device is None:
        return CompiledBackend(model, layout, _compiled_device(engine_config, cache_dir))
    return EagerBackend(best_operations(model, device), layout)


def _torch_device(asked: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(asked or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device must be cpu, cuda or cuda:N, not {asked!r}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise Error(
            f"{device} was asked for, but PyTorch sees {torch.cuda.device_count()} GPUs; "
            "install a CUDA build of torch, or pass device=cpu"
        )
    return device


def _compiled_device(engine_config: EngineConfig, cache_dir: CacheDir) -> Device:
    ranks, identity, label = (
        engine_config.layout.tp_degree,
        engine_config.identity,
        engine_config.label,
    )
    if engine_config.backend == "xla":
        from logitpack.backends.xla import XlaDevice

        return XlaDevice(ranks, cache_dir, identity, label)
    if engine_config.backend == "neuron":
        from logitpack.backends.neuron import NeuronDevice

        return NeuronDevice(ranks, cache_dir, identity, label)
    from logitpack.backends.torch_neuronx import TorchNeuronxDevice

    return TorchNeuronxDevice(cache_dir, identity, label)
