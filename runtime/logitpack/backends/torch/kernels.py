"""The C kernels for this processor. kernels/cpu/kernels.h gives the shapes of their arrays."""

import os
from enum import IntEnum
from importlib import import_module
from typing import NewType, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from logitpack.arrays import Floats, Ids
from logitpack.layers.architecture import Layer
from logitpack.layers.basic import KERNEL_ACTIVATIONS

# These are in the order in which C numbers them.
ACTIVATIONS = (None, *KERNEL_ACTIVATIONS)
ARRANGEMENTS = (None, "one_norm", "two_norms")


class Storage(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INTEGER = 3
    FLOAT8 = 4
    TABLE4 = 5


_NO_WINDOW = 2**31 - 1

Handle = NewType("Handle", object)  # A matrix or a layer that C has checked, and keeps alive.
NormArrays = tuple[Floats, Floats | None, float]  # The weight, the bias and epsilon.
# The norms of a branch's input, output and sum, and its scale.
ResidualArrays = tuple[NormArrays | None, NormArrays | None, NormArrays | None, float]
# The bits, the zero, a table, the logarithm of a group's size, and the two kinds of scale.
QuantizationArrays = tuple[int, int, Floats | None, int, np.ndarray, np.ndarray | None]


class Kernels(Protocol):
    """The methods that return a handle only check and keep their arguments."""

    def matrix(
        self,
        storage: Storage,
        depth: int,
        columns: int,
        codes: np.ndarray,
        quantization: QuantizationArrays | None,
        bias: Floats | None,
        rounds_inputs: bool,
        /,
    ) -> Handle: ...

    def experts(
        self,
        gates: tuple[Handle, ...],
        ups: tuple[Handle, ...],
        downs: tuple[Handle, ...],
        activation: int,
        limit_and_alpha: tuple[float, float] | None,
        /,
    ) -> Handle: ...

    def self_attention(
        self,
        query: Handle,
        key: Handle,
        value: Handle,
        gate: Handle | None,
        output: Handle,
        query_norm: NormArrays | None,
        key_norm: NormArrays | None,
        store: np.ndarray,
        angles: Floats | None,
        sinks: Floats | None,
        head_dim: int,
        window: int,
        scale: float,
        cap: float,
        /,
    ) -> Handle: ...

    def delta_net(
        self,
        query_key_value: Handle,
        strength: Handle,
        time_step: Handle,
        gate: Handle,
        output: Handle,
        norm: NormArrays | None,
        convolution: Floats,
        dt_bias: Floats,
        A_log: Floats,
        store: Floats,
        states: Floats,
        key_and_value_heads_and_dims: tuple[int, int, int, int],
        least_log_decay: float,
        /,
    ) -> Handle: ...

    def feed_forward(
        self, gate: Handle | None, up: Handle, down: Handle, activation: int, /
    ) -> Handle: ...

    def mixture(
        self,
        router: Handle,
        shared_gate: Handle | None,
        experts: Handle,
        top_k: int,
        is_renormalised: bool,
        /,
    ) -> Handle: ...

    def block(
        self,
        attention: Handle,
        feed_forward: Handle | None,
        mixture: Handle | None,
        attention_norms: ResidualArrays,
        feed_forward_norms: ResidualArrays,
        arrangement: int,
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

    def run_experts(
        self, experts: Handle, x: Floats, chosen: Ids, weights: Floats, y: Floats, threads: int, /
    ) -> None: ...

    def blocks(
        self,
        blocks: tuple[Handle | None, ...],
        hidden: Floats,
        rows: Ids,
        queries: Ids,
        keys: Ids,
        bias: Floats | None,
        delta_keys: Ids | None,
        threads: int,
        /,
    ) -> None: ...

    def release_working_memory(self) -> None: ...

    def multiply_add(self, count: int, threads: int, /) -> None: ...

    def store(
        self,
        key: Floats,
        value: Floats,
        angles: Floats | None,
        store: np.ndarray,
        rows: Ids,
        threads: int,
        /,
    ) -> None: ...

    def attend(
        self,
        query: Floats,
        angles: Floats | None,
        store: np.ndarray,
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
        states: Floats,
        y: Floats,
        key_heads: int,
        key_dim: int,
        threads: int,
        /,
    ) -> None: ...

    def summarise(self, logits: Floats, moments: Floats, best: Ids, threads: int, /) -> None: ...


def array(tensor: Tensor) -> Floats:
    return tensor.contiguous().numpy()


def optional_array(tensor: Tensor | None) -> Floats | None:
    return None if tensor is None else array(tensor)


def store_array(store: Tensor) -> np.ndarray:
    """One layer's KV cache. NumPy has no bfloat16, so that goes as int16."""
    return (store.view(torch.int16) if store.dtype == torch.bfloat16 else store).numpy()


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
            except ImportError:  # The package was built without OpenMP.
                break
    return None
