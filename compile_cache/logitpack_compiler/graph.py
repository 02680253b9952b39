"""What the compiler takes and what it gives."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Port:
    """A named device tensor, with the shape that it has on one rank."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Graph:
    """A module with static shapes, written for one of `replicas` ranks.

    `module` lives on the meta device. Its `forward` takes `inputs` positionally and returns a
    tuple that matches `outputs`. An output with the name of an input replaces it in place.
    `weights` are keyed by their parameters' names in `module`. `flags` are for neuronx-cc, and
    replace our defaults but not the user's. Graphs of one `kind` that have the same shapes differ
    only in the names of their tensors, so one export serves them all.
    """

    name: str
    module: torch.nn.Module
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    weights: Mapping[str, Port] = field(default_factory=dict)
    replicas: int = 1
    flags: tuple[str, ...] = ()
    kind: Hashable = None

    @property
    def arguments(self) -> tuple[Port, ...]:
        """The inputs, and then the weights."""
        return (*self.inputs, *self.weights.values())


@dataclass(frozen=True)
class Program:
    """A compiled graph and its bindings.

    `inputs[n]` is parameter n of the binary, and `outputs[n]` its result n. Weights are among the
    inputs, and an input that the graph never reads is left out. Graphs that differ only in the
    names of their tensors have the same `code`, which is empty if the graph runs on the host.
    """

    name: str
    code: bytes = field(repr=False)  # It is HLO, or what a compiler made of that.
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    has_collectives: bool = False
    # The cache sets the graph, and the binary's key in the store.
    graph: Graph | None = field(default=None, repr=False, compare=False)
    key: str = field(default="", compare=False)
