"""The C kernels for this processor. kernels/cpu/kernels.h gives the shapes of their arrays."""

import os
from importlib import import_module
from typing import Protocol, cast

import torch

from logitpack.arrays import Floats, Ids

ACTIVATIONS = (None, "gelu", "gelu_tanh", "relu", "silu")  # in the order that C numbers them


class Kernels(Protocol):
    PANEL: int

    def linear(
        self,
        x: Floats,
        panels: Floats,
        bias: Floats | None,
        y: Floats,
        activation: int,
        gated: bool,
        threads: int,
        /,
    ) -> None: ...

    def norm(
        self, x: Floats, weight: Floats, bias: Floats | None, y: Floats, eps: float, threads: int, /
    ) -> None: ...

    def store(
        self,
        key: Floats,
        value: Floats,
        angles: Floats | None,
        store: Floats,
        rows: Ids,
        threads: int,
        /,
    ) -> None: ...

    def attend(
        self,
        query: Floats,
        angles: Floats | None,
        store: Floats,
        queries: Ids,
        keys: Ids,
        bias: Floats | None,
        y: Floats,
        window: int,
        scale: float,
        cap: float,
        threads: int,
        sinks: Floats | None = None,
        /,
    ) -> None: ...

    def delta_rule(
        self,
        projected: Floats,
        convolution: Floats,
        strength: Floats,
        log_decay: Floats,
        keys: Ids,
        store: Floats,
        y: Floats,
        key_heads: int,
        key_dim: int,
        threads: int,
        /,
    ) -> None: ...

    def summarise(self, logits: Floats, moments: Floats, best: Ids, threads: int, /) -> None: ...


def instruction_sets() -> list[str]:
    """Those that this processor runs, best first."""
    capability = torch.backends.cpu.get_cpu_capability()
    return {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(capability, [])


def find_kernels() -> tuple[str, Kernels] | None:
    """LOGITPACK_KERNELS names the instruction set to use; any other value leaves all to PyTorch."""
    asked = os.environ.get("LOGITPACK_KERNELS")
    for name in instruction_sets():
        if not asked or asked == name:
            try:
                return name, cast(Kernels, import_module(f"{__package__}._kernels_{name}"))
            except ImportError:  # built without OpenMP
                break
    return None
