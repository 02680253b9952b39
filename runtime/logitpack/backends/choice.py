"""Which back end runs, and on what. A back end is imported only when it is asked for."""

import os

import torch

from logitpack.arguments import one_of
from logitpack.backends.backend import Backend
from logitpack.backends.blueprint import Blueprint
from logitpack.backends.compiled.backend import CompiledBackend
from logitpack.backends.device import Device
from logitpack.backends.eager.backend import EagerBackend
from logitpack.backends.eager.native import best_operations
from logitpack.errors import Error, InputError

BACKENDS = ("torch", "xla", "neuron", "torch-neuronx")
CacheDir = str | os.PathLike[str] | None


def choose(backend: str, device: str | torch.device | None) -> tuple[str, torch.device | None]:
    """The back end, and for `torch` its device."""
    if one_of("backend", backend, ["auto", *BACKENDS]) == "auto":
        from logitpack.backends.neuron import visible_cores

        backend = "neuron" if device is None and visible_cores() else "torch"
    if backend == "torch":
        return backend, _torch_device(device)
    if device is not None:
        raise InputError(f"device= is for the torch back end; leave it out with {backend}")
    return backend, None


def start(blueprint: Blueprint, device: torch.device | None, cache_dir: CacheDir) -> Backend:
    model, layout = blueprint.model(), blueprint.layout
    if device is None:
        return CompiledBackend(model, layout, _compiled_device(blueprint, cache_dir))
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


def _compiled_device(blueprint: Blueprint, cache_dir: CacheDir) -> Device:
    ranks, identity, label = blueprint.layout.tp_degree, blueprint.identity, blueprint.label
    if blueprint.backend == "xla":
        from logitpack.backends.xla import XlaDevice

        return XlaDevice(ranks, cache_dir, identity, label)
    if blueprint.backend == "neuron":
        from logitpack.backends.neuron import NeuronDevice

        return NeuronDevice(ranks, cache_dir, identity, label)
    from logitpack.backends.traced import TracedDevice

    return TracedDevice(cache_dir, identity, label)
