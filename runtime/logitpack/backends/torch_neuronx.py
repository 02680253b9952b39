"""The `torch-neuronx` back end, in which `torch_neuronx.trace` writes the HLO instead of us.

Weights are inputs of each trace and stay on the core, so all graphs share one copy and a trace
holds none. Everything else passes through the host, as it does with any trace.
"""

import hashlib
import io
import logging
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
from logitpack_compiler.errors import CompileError, CompilerFailed
from logitpack_compiler.graph import Graph, Port
from logitpack_compiler.lowering import lower
from logitpack_compiler.manifest import Manifest, Record
from logitpack_compiler.neuronx_cc import NeuronxCc
from logitpack_compiler.records import BuildHistory
from logitpack_compiler.store import Store, key_of

BACKEND = "torch-neuronx"
_CORE = "privateuseone:0"  # torch-neuronx's name for the process's first NeuronCore
_log = logging.getLogger("logitpack.compiler")


class TorchNeuronxDevice:
    description = "1 NeuronCore, through torch-neuronx"
    failure = None

    def __init__(
        self, cache_dir: str | os.PathLike[str] | None, identity: str, label: str = ""
    ) -> None:
        runtime.check_claim(BACKEND, 1)
        self._neuronx = import_extra("torch_neuronx", BACKEND, f"the {BACKEND} back end")
        self._claim = cores.claim_settings(Library(), 1)
        self._store = Store(cache_dir)
        with self._explained("starting"):
            self._compiler = compiler = NeuronxCc()
        tracer = str(self._neuronx.__version__)
        self._manifest = Manifest(
            identity, BACKEND, tracer, compiler.flags, compiler.version, label
        )
        self.history = BuildHistory(self._store, self._manifest)
        libnrt = ".".join(map(str, Library().version()))
        self.runtime_version = f"torch-neuronx {tracer}, libnrt {libnrt}"
        self.compilations = 0
        self._digests: dict[str, str] = {}  # of each graph's trace
        self._failures: dict[str, str] = {}  # by key, so that no crash is waited for twice
        self._graphs: dict[str, Graph] = {}
        self._traces: dict[str, Any] = {}  # by graph
        self._weight_names: set[str] = set()
        self._tensors: dict[str, Tensor] = {}

    def prepare(self, graphs: Sequence[Graph]) -> None:
        if any(graph.replicas != 1 for graph in graphs):
            raise Error(f"the {BACKEND} back end has one core; use tp_degree=1")
        # A graph without weights only moves rows between tensors that are on the host anyway.
        self._load_all([each for each in graphs if each.weights and each.name not in self._traces])
        for graph in graphs:
            self._graphs[graph.name] = graph
            for name in {port.name for port in graph.weights.values()} - self._weight_names:
                self._weight_names.add(name)
                if name in self._tensors:
                    self.write(name, [self._tensors[name]])

    def binary_of(self, graph: str) -> str | None:
        return self._digests.get(graph)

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

    def read_shards(self, name: str, rows: int) -> list[Tensor]:
        return [self._tensors[name][:rows].to("cpu", copy=True)]

    def close(self) -> None:
        for table in (self._graphs, self._traces, self._tensors):
            table.clear()

    def _load_all(self, graphs: Sequence[Graph]) -> None:
        if not graphs:
            return
        path = self._manifest.path(self._store)
        listed = (Manifest.read(path) or self._manifest).graphs
        self._store.mark_used(path)
        reused, unbuilt = set(), []
        for graph in graphs:
            record = listed.get(graph.name)
            if record is None or record["signature"] != self._signature(graph):
                record = self._record(graph)
            if saved := self._store.get(record["binary"]):
                reused.add(record["binary"])
                self._load(graph, saved)
                if record != listed.get(graph.name):
                    self._list(graph, record)
            else:
                unbuilt.append((graph, record))
        if not unbuilt:
            return

        missing = len({record["binary"] for _, record in unbuilt})
        note = self._manifest.upgrade_note(self._store, len(reused), missing)
        if compiling_is_forbidden():
            raise Error(
                f"the compile cache at {self._store.root} has no trace of {unbuilt[0][0].name}"
                f"{f' ({note})' if note else ''}, and LOGITPACK_NO_COMPILE is set"
            )
        if note:
            _log.warning("%s; nothing is deleted", note)
        self._store.check_writable()
        for graph, record in unbuilt:
            saved = self._compile(graph, record["binary"])
            self._list(graph, record)
            self._load(graph, saved)

    def _signature(self, graph: Graph) -> str:
        ports = [repr(port) for port in (*_arguments(graph), *graph.outputs)]
        return key_of(manifest=self._manifest.path(self._store).stem, graph=graph.name, ports=ports)

    def _record(self, graph: Graph) -> Record:
        """Keys a trace by what it computes, so that other names and releases find it again.

        Our own HLO serves only as a fingerprint of the computation, and is never run.
        """
        signature, arguments, tools = self._signature(graph), _arguments(graph), self._manifest
        try:
            program = lower(graph)
        except CompileError:  # torch-neuronx may know operators that we cannot lower.
            key = signature
        else:
            key = key_of(
                hlo=program.code,
                arguments=[(port.shape, str(port.dtype)) for port in arguments],
                parameters=[arguments.index(port) for port in program.inputs],
                tracer=tools.lowering,
                flags=self._compiler.flags_with(graph.flags),
                compiler_version=tools.compiler_version,
            )
        # A trace carries its own bindings, so the record lists none.
        return Record(
            binary=key,
            signature=signature,
            inputs=[],
            outputs=[],
            replicas=1,
            has_collectives=False,
        )

    def _list(self, graph: Graph, record: Record) -> None:
        replace(self._manifest, graphs={graph.name: record}).save(self._store, optional=True)

    def _load(self, graph: Graph, saved: bytes) -> None:
        with self._explained(f"loading {graph.name}"):
            traced = torch.jit.load(io.BytesIO(saved))
            self._neuronx.move_trace_to_device(traced, 0)
        runtime.record_claim(BACKEND, 1)
        self._traces[graph.name] = traced
        self._digests[graph.name] = hashlib.sha256(saved).hexdigest()

    def _compile(self, graph: Graph, key: str) -> bytes:
        with self._store.locked(key):
            if saved := self._store.get(key):  # An equal graph or another process has made it.
                return saved
            if key not in self._failures:
                try:
                    saved = self._trace(graph)
                except Error as error:
                    self._failures[key] = str(error)
            if not saved:
                message = self._failures[key]
                raise Error(message) from CompilerFailed(message, (graph.name,))
            self._store.put(key, saved)
        self.compilations += 1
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
                compiler_args=self._compiler.flags_with(graph.flags),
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
