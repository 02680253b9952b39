"""The second road to a NeuronCore: `torch_neuronx.trace`, which uses none of our own lowering.

Weights are inputs of each trace and stay on the core, so all graphs share one copy and a trace
holds none. Everything else passes through the host, as it does with any trace.
"""

import io
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from logitpack.backends.neuron import cores, runtime
from logitpack.backends.neuron.libnrt import Library
from logitpack.errors import Error, import_extra
from logitpack_compiler.builder import compiling_is_forbidden
from logitpack_compiler.errors import CompileError
from logitpack_compiler.graph import Graph, Port
from logitpack_compiler.manifest import Manifest, Record
from logitpack_compiler.neuronx_cc import NeuronxCc
from logitpack_compiler.store import Store, key_of

BACKEND = "torch-neuronx"
_CORE = "privateuseone:0"  # torch-neuronx's name for the process's first NeuronCore


class TracedDevice:
    description = "1 NeuronCore, through torch-neuronx"

    def __init__(
        self, cache_dir: str | os.PathLike[str] | None, identity: str, label: str = ""
    ) -> None:
        runtime.check_claim(BACKEND, 1)
        self._neuronx = import_extra("torch_neuronx", BACKEND, f"the {BACKEND} back end")
        self._claim = cores.claim_settings(Library(), 1)
        self._store = Store(cache_dir)
        with self._explained("starting"):
            compiler = NeuronxCc()
        tracer = str(self._neuronx.__version__)
        self._manifest = Manifest(
            identity, BACKEND, tracer, compiler.flags, compiler.version, label
        )
        self.compilations = 0
        self._graphs: dict[str, Graph] = {}
        self._traces: dict[str, Any] = {}  # by graph
        self._weight_names: set[str] = set()
        self._tensors: dict[str, Tensor] = {}

    def prepare(self, graphs: Sequence[Graph]) -> None:
        for graph in graphs:
            if graph.replicas != 1:
                raise Error(f"the {BACKEND} back end has one core; use tp_degree=1")
            # A graph without weights only moves rows between tensors that are on the host anyway.
            if graph.weights and graph.name not in self._traces:
                self._traces[graph.name] = self._load(graph)
            self._graphs[graph.name] = graph
            for name in {port.name for port in graph.weights.values()} - self._weight_names:
                self._weight_names.add(name)
                if name in self._tensors:
                    self.write(name, [self._tensors[name]])

    def write(self, name: str, shards: Iterable[Tensor]) -> None:
        [shard] = shards
        self._tensors.pop(name, None)  # first, to make room
        if name in self._weight_names:
            with self._explained(f"writing {name}"):
                self._tensors[name] = shard.contiguous().to(_CORE)
        else:
            self._tensors[name] = shard.clone(memory_format=torch.contiguous_format)

    def zero(self, port: Port) -> None:
        self.write(port.name, [_zeros(port)])

    def run(self, graph: str) -> None:
        prepared = self._graphs[graph]
        arguments = [self._tensors[port.name] for port in _arguments(prepared)]
        with self._explained(f"running {graph}"), torch.no_grad():
            results = self._traces.get(graph, prepared.module)(*arguments)
        for port, result in zip(prepared.outputs, results, strict=True):
            self._tensors[port.name] = result.contiguous()

    def read(self, name: str, rank: int) -> Tensor:
        return self._tensors[name].to("cpu", copy=True)

    def close(self) -> None:
        for table in (self._graphs, self._traces, self._tensors):
            table.clear()

    def _load(self, graph: Graph) -> Any:
        ports = [repr(port) for port in (*_arguments(graph), *graph.outputs)]
        key = key_of(manifest=self._manifest.path(self._store).stem, graph=graph.name, ports=ports)
        saved = self._store.get(key) or self._compile(graph, key)
        with self._explained(f"loading {graph.name}"):
            traced = torch.jit.load(io.BytesIO(saved))
            self._neuronx.move_trace_to_device(traced, 0)
        runtime.record_claim(BACKEND, 1)
        return traced

    def _compile(self, graph: Graph, key: str) -> bytes:
        if compiling_is_forbidden():
            raise Error(
                f"the compile cache at {self._store.root} has no trace of {graph.name}, "
                "and LOGITPACK_NO_COMPILE is set"
            )
        with self._store.locked(key):
            if saved := self._store.get(key):  # another process made it while we waited
                return saved
            saved = self._trace(graph)
            self._store.put(key, saved)
        self.compilations += 1
        # A trace carries its own bindings. The record is for `logitpack cache`.
        record = Record(
            binary=key, signature=key, inputs=[], outputs=[], replicas=1, has_collectives=False
        )
        replace(self._manifest, graphs={graph.name: record}).save(self._store)
        return saved

    def _trace(self, graph: Graph) -> bytes:
        def forward(*arguments: Tensor) -> Any:
            inputs, weights = arguments[: len(graph.inputs)], arguments[len(graph.inputs) :]
            parameters = dict(zip(graph.weights, weights, strict=True))
            return torch.func.functional_call(graph.module, parameters, inputs)

        folder, saved = tempfile.mkdtemp(prefix="logitpack-trace-"), io.BytesIO()
        with self._explained(f"compiling {graph.name} in {folder}"), torch.no_grad():
            traced = self._neuronx.trace(
                forward,
                tuple(map(_zeros, _arguments(graph))),
                compiler_args=list(self._manifest.flags),
                compiler_workdir=folder,
                cpu_backend=True,
            )
            torch.jit.save(traced, saved)
        shutil.rmtree(folder, ignore_errors=True)
        return saved.getvalue()

    @contextmanager
    def _explained(self, doing: str) -> Iterator[None]:
        """Any call may be the one that starts libnrt, which would otherwise take every core."""
        try:
            with cores.variables(self._claim), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Received an input tensor that was unused")
                yield
        except (CompileError, RuntimeError) as error:
            reason = str(error).strip().rpartition("\n")[2]  # TorchScript puts a traceback first
            raise Error(f"torch-neuronx failed while {doing}: {reason}") from error


def _arguments(graph: Graph) -> tuple[Port, ...]:
    return (*graph.inputs, *graph.weights.values())


def _zeros(port: Port) -> Tensor:
    return torch.zeros(port.shape, dtype=port.dtype, device="cpu")
