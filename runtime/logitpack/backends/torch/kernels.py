"""The C kernels for this processor. kernels/cpu/kernels.h gives the shapes of their arrays."""

import os
from enum import IntEnum
from importlib import import_module
from typing import NewType, Protocol, cast

import numpy as np
import torch

from logitpack.arrays import Floats, Ids
from logitpack.layers.architecture import Layer

# These are in the order in which C numbers them.
ACTIVATIONS = (None, "gelu", "gelu_tanh", "relu", "silu")
ARRANGEMENTS = (None, "one_norm", "two_norms")


class Storage(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    FLOAT8 = 4
    INT4 = 5
    TABLE4 = 6

    @property
    def inputs_per_step(self) -> int:
        return (1, 2, 2, 4, 4, 8, 8)[self]


STRIP, STEP_BYTES = 32, 128
_NO_WINDOW = 2**31 - 1

Handle = NewType("Handle", object)  # A matrix or a block that C has checked, and keeps alive.
NormArrays = tuple[Floats, Floats | None, float]  # The weight, the bias and epsilon.


class Kernels(Protocol):
    def matrix(
        self,
        storage: Storage,
        depth: int,
        columns: int,
        codes: np.ndarray,
        scales: Floats | None,
        levels: Floats | None,
        group_size: int,
        bias: Floats | None,
        rounds_inputs: bool,
        /,
    ) -> Handle: ...

    def linear(
        self,
        x: Floats,
        matrix: Handle,
        gated: Handle | None,
        y: Floats,
        first_column: int,
        activation: int,
        threads: int,
        /,
    ) -> None: ...

    def columns(self, matrix: Handle, ids: Ids, y: Floats, threads: int, /) -> None: ...

    def norm(self, x: Floats, norm: NormArrays, y: Floats, threads: int, /) -> None: ...

    def block(
        self,
        matrices: tuple[Handle | None, ...],
        norms: tuple[NormArrays | None, ...],
        activation: int,
        arrangement: int,
        store: Floats,
        angles: Floats | None,
        head_dim: int,
        window: int,
        scale: float,
        cap: float,
        /,
    ) -> Handle: ...

    def blocks(
        self,
        blocks: tuple[Handle | None, ...],
        hidden: Floats,
        rows: Ids,
        queries: Ids,
        keys: Ids,
        bias: Floats | None,
        threads: int,
        /,
    ) -> None: ...

    def multiply_add(self, count: int, threads: int, /) -> None: ...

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
        sinks: Floats | None,
        y: Floats,
        window: int,
        scale: float,
        cap: float,
        threads: int,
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


def window_of(layer: Layer) -> int:
    return min(layer.window or _NO_WINDOW, _NO_WINDOW)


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
