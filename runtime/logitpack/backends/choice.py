"""Which back end runs, and on what. One that compiles is imported only when asked for."""

import logging
from typing import TYPE_CHECKING

import torch

from logitpack.arguments import one_of
from logitpack.backends.config import EngineConfig, GrowingBackend
from logitpack.backends.devices import Device, neuron, neuron_host
from logitpack.backends.hardware import BACKENDS, INF2, Chip, chip_of
from logitpack.backends.torch import EagerBackend
from logitpack.backends.torch.operations import best_operations
from logitpack.backends.tuning import CacheDir
from logitpack.errors import Error, InputError
from logitpack_compiler.errors import CompileError

if TYPE_CHECKING:
    from logitpack_compiler.compiler import Compiler

_log = logging.getLogger("logitpack")


def choose(backend: str, device: str | torch.device | None) -> tuple[str, torch.device | None]:
    """The back end, and for `torch` its device."""
    if one_of("backend", backend, ["auto", *BACKENDS]) == "auto":
        backend = "neuron" if device is None and neuron.visible_cores() else "torch"
    if not BACKENDS[backend].compiles:
        return backend, _torch_device(device)
    if device is not None:
        raise InputError(f"device= is for the torch back end; leave it out with {backend}")
    return backend, None


def start(config: EngineConfig, device: torch.device | None, cache_dir: CacheDir) -> GrowingBackend:
    """A back end with no weights yet. `device` is the one that `choose` gave."""
    if device is not None:
        return EagerBackend(best_operations(config, device), config.layout)
    from logitpack.backends.compiled.backend import CompiledBackend
    from logitpack.backends.compiled.binaries import Binaries
    from logitpack_compiler.cache import CompileCache

    compiler = compiler_for(config.backend, config.chip)
    cache = CompileCache(compiler, cache_dir, config.identity, config.label)
    opened = open_device(config.backend, config.layout.tp_degree)
    return CompiledBackend(config, opened, Binaries(config, cache, opened))


def compiler_for(backend: str, chip: Chip | None = None) -> "Compiler":
    """The compiler of a back end that compiles, by default for this host. It claims no core."""
    from logitpack_compiler.compiler import PlainHlo
    from logitpack_compiler.neuronx_cc import NeuronxCc

    binary = BACKENDS[backend].binary
    if binary == "hlo":
        return PlainHlo()
    try:
        target = cache_target(chip or neuron.visible_hardware().chip)
        if binary == "trace":
            from logitpack.backends.devices.torch_neuronx import Tracer

            return Tracer(target)
        return NeuronxCc(target)
    except CompileError as error:
        raise Error(str(error)) from error


def cache_target(chip: Chip) -> str:
    """The target under which a chip's binaries are stored.

    A `--target` in NEURON_CC_FLAGS replaces ours, and the flags are part of every key. Such
    binaries are stored under inf2 whatever the chip, since existing caches have them there.
    """
    return INF2.target if neuron_host.flagged_target() else chip.target


def check_target(chip: Chip) -> None:
    """Warn of a `--target` in NEURON_CC_FLAGS that names another chip than `chip`.

    The target is refused if that chip has another kind of core.
    """
    target = neuron_host.flagged_target()
    if target is None or target in chip.families:
        return
    fault = (
        f"NEURON_CC_FLAGS has --target={target}, but the model is for {chip.name}; remove that "
        f"flag, and logitpack will compile for {chip.target}"
    )
    if chip_of(target) is None:
        raise Error(fault)
    _log.warning(fault)


def open_device(backend: str, ranks: int) -> Device:
    """Open it before compiling, so that a missing chip or a held core shows at once."""
    binary = BACKENDS[backend].binary
    if binary == "hlo":
        from logitpack.backends.devices.xla import XlaDevice

        return XlaDevice(ranks)
    if binary == "neff":
        return neuron.NeuronDevice(ranks)
    from logitpack.backends.devices.torch_neuronx import TorchNeuronxDevice

    return TorchNeuronxDevice()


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
