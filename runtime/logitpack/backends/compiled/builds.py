"""The ways to compile one graph, from the usual to the safest.

A build is a list of graphs that, run in order, leave the same outputs as the graph itself.
"""

import copy
from collections import UserDict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitpack.backends.compiled.stages import (
    Commit,
    FoldStates,
    Layers,
    Reduce,
    Stage,
    Staged,
    Unpack,
)
from logitpack.backends.key_blocks import attention_shapes, may_use_single_softmax
from logitpack_compiler.graph import Graph, Port
from logitpack_compiler.hlo import ELEMENT_TYPES
from logitpack_compiler.neuronx_cc import is_set_by_user
from logitpack_compiler.operators import MOST_PASSES
from logitpack_compiler.store import key_of

_SAFER_FLAGS = ("--optlevel=2", "--model-type=generic")
# The stages that repeat their work for each layer, and the attribute that lists those layers.
_LAYER_LISTS: dict[type[Stage], str] = {Layers: "blocks", Commit: "indices", FoldStates: "indices"}


class Build(NamedTuple):
    name: str  # It is shown to the user, and stored in the compile cache.
    graphs: list[Graph]


def builds(graph: Graph, flags: tuple[str, ...], fixed_layers: bool) -> Iterator[Build]:
    """`flags` are tuned flags, which are tried first. `fixed_layers` keeps the layers together."""
    if flags:
        yield Build(" ".join(flags), _with_flags([graph], flags))
    yield Build("the usual build", [graph])

    stages = stages_of(graph)
    if isinstance(stages[-1], Reduce) and stages[-1].top_k > MOST_PASSES:
        graph = _without_sorting(graph)
        yield Build("no sorting", [graph])

    if single := _with_single_softmax(graph):
        yield Build("a single softmax", [single])

    layers = max(map(_layer_count, stages), default=0)
    if fixed_layers and any(isinstance(stage, Layers) for stage in stages):
        layers = 0
    smallest = [graph]
    for size in (4, 2, 1):
        if size < layers:
            smallest = _by_layers(graph, size)
            layers_in_each = "1 layer" if size == 1 else f"{size} layers"
            yield Build(f"{layers_in_each} to a binary", smallest)
    for flag in _SAFER_FLAGS:
        if not is_set_by_user(flag):
            name = f"{flag} and 1 layer to a binary" if layers > 1 else flag
            yield Build(name, _with_flags(smallest, (flag,)))

    plain = [part for each in smallest for part in _by_stages(each)]
    outputs = [port for part in plain for port in part.outputs]
    if len(plain) > len(smallest) and all(port.dtype in ELEMENT_TYPES for port in outputs):
        yield Build("each stage in a binary of its own", plain)
    if single and layers > 1:
        yield Build("a single softmax and 1 layer to a binary", _by_layers(single, 1))


def stages_of(graph: Graph) -> list[Stage]:
    assert isinstance(graph.module, Staged)
    return list(graph.module.stages)


def split_by_layers(stage: Stage, size: int) -> list[Stage]:
    """`stage` as several that hold at most `size` layers each."""
    parts = []
    for first in range(0, _layer_count(stage), size):
        attribute, part = _LAYER_LISTS[type(stage)], copy.copy(stage)
        part._modules = dict(stage._modules)  # A shallow copy would share this table of children.
        setattr(part, attribute, getattr(stage, attribute)[first : first + size])
        parts.append(part)
    return parts or [stage]


def _without_sorting(graph: Graph) -> Graph:
    *others, reduce = stages_of(graph)
    unsorted = copy.copy(reduce)
    assert isinstance(unsorted, Reduce)
    unsorted.sorts = False
    [part] = _graphs_of(graph, [[*others, unsorted]], "unsorted")
    return part


def _with_single_softmax(graph: Graph) -> Graph | None:
    """None if that would change nothing, or if its scores would be too large."""
    *others, layers = stages_of(graph)
    if not (isinstance(layers, Layers) and layers.blockwise):
        return None
    unpack = others[0]
    assert isinstance(unpack, Unpack)
    blocks: Any = layers.blocks
    lengths = unpack.lengths | {port.name: port.shape[-1] for port in graph.inputs}
    shapes = attention_shapes(blocks, layers.positions, layers.local, lengths)
    if not may_use_single_softmax(list(shapes)):
        return None
    single = copy.copy(layers)
    single.blockwise = False
    [part] = _graphs_of(graph, [[*others, single]], "single")
    return part


def _by_layers(graph: Graph, size: int) -> list[Graph]:
    """`graph` in parts that hold at most `size` layers each."""
    stages = stages_of(graph)
    if all(_layer_count(stage) <= size for stage in stages):
        return [graph]
    # A first stage without weights only cuts up the inputs. Every part repeats it, so that equal
    # parts share a binary.
    first = stages[0]
    setup = [] if _layer_count(first) or list(first.parameters()) else [stages.pop(0)]
    groups = [[*setup, part] for stage in stages for part in split_by_layers(stage, size)]
    return _graphs_of(graph, groups, f"by{size}")


def _by_stages(graph: Graph) -> list[Graph]:
    stages = stages_of(graph)
    if len(stages) == 1:
        return [graph]
    return _graphs_of(graph, [[stage] for stage in stages], "stage")


def _with_flags(graphs: Sequence[Graph], flags: tuple[str, ...]) -> list[Graph]:
    suffix = key_of(flags=flags)[:8]
    return [replace(graph, name=f"{graph.name}.flags-{suffix}", flags=flags) for graph in graphs]


def _layer_count(stage: Stage) -> int:
    attribute = _LAYER_LISTS.get(type(stage))
    return len(getattr(stage, attribute)) if attribute else 0


class _WatchedTable(UserDict[str, Tensor]):
    """Notes the tensors that stages take from outside, and those that they write."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.data = tensors
        self.taken: dict[str, Port] = {}
        self.written: dict[str, Port] = {}

    def __getitem__(self, name: str) -> Tensor:
        tensor = self.data[name]
        if name not in self.written:
            self.taken[name] = Port(name, tuple(tensor.shape), tensor.dtype)
        return tensor

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self.data[name] = tensor
        self.written[name] = Port(name, tuple(tensor.shape), tensor.dtype)

    def __ior__(self, other: dict[str, Tensor]) -> "_WatchedTable":  # type: ignore[override, misc]
        self.update(other)  # UserDict's own would go past `__setitem__`.
        return self


def _graphs_of(whole: Graph, groups: Sequence[Sequence[Stage]], suffix: str) -> list[Graph]:
    """A graph for each group of stages. A run on the meta device finds its inputs and outputs."""
    tensors = {p.name: torch.empty(p.shape, dtype=p.dtype, device="meta") for p in whole.inputs}
    tables = [_WatchedTable(tensors) for _ in groups]
    for group, table in zip(groups, tables, strict=True):
        for stage in group:
            stage.compute(table)  # type: ignore[arg-type]

    ports = {weight: whole.weights[name] for name, weight in whole.module.named_parameters()}
    graphs = []
    for number, (group, table) in enumerate(zip(groups, tables, strict=True)):
        needed = {port.name for port in whole.outputs}
        needed.update(name for later in tables[number + 1 :] for name in later.taken)
        outputs = tuple(port for name, port in table.written.items() if name in needed)
        module = Staged(group, list(table.taken), [port.name for port in outputs])
        weights = {name: ports[weight] for name, weight in module.named_parameters()}
        name, inputs = f"{whole.name}.{suffix}-{number}", tuple(table.taken.values())
        graphs.append(Graph(name, module, inputs, outputs, weights, whole.replicas))
    return graphs
