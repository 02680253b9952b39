"""The `torch-neuronx` back end, in which `torch_neuronx.trace` writes the HLO instead of us.

Weights are inputs of each trace and stay on the core, so all graphs share one copy and a trace
holds none. Everything else passes through the host, as it does with any trace.
"""

import io
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from logitpack.backends.devices import neuron, neuron_host
from logitpack.backends.devices.libnrt import Library
from logitpack.errors import Error, import_extra
from logitpack_compiler.compiler import Binary, Job
from logitpack_compiler.errors import CompileError, CompilerFailed
from logitpack_compiler.graph import Graph, Port, Program
from logitpack_compiler.lowering import lower
from logitpack_compiler.neuronx_cc import (
    LOG_NAME,
    NeuronxCc,
    abridged,
    is_set_by_user,
    known_faults,
)
from logitpack_compiler.store import key_of

_BACKEND = "torch-neuronx"
_CORE = "privateuseone:0"  # torch-neuronx's name for the process's first NeuronCore


class _Package:
    """The package torch_neuronx, kept to one core."""

    def __init__(self) -> None:
        neuron.check_claim(_BACKEND, 1)
        self.module = import_extra("torch_neuronx", _BACKEND, f"the {_BACKEND} back end")
        self.version = str(self.module.__version__)
        self._claim = neuron_host.claim_settings(Library(), 1)

    @contextmanager
    def calling(self, doing: str, error_type: type[Exception] = Error) -> Iterator[None]:
        """Any call may be the one that starts libnrt, which would otherwise take every core."""
        try:
            with neuron_host.variables(self._claim), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Received an input tensor that was unused")
                yield
        except RuntimeError as error:
            reason = str(error).strip().rpartition("\n")[2]  # A traceback may come first.
            raise error_type(f"torch-neuronx failed while {doing}: {reason}") from error


class Tracer:
    """The compiler whose binary is a saved trace. torch-neuronx runs neuronx-cc itself."""

    name = target = _BACKEND

    def __init__(self, target: str = "inf2") -> None:
        self._package = _Package()
        self._neuronx_cc = compiler = NeuronxCc(target)
        self.lowering, self.flags = self._package.version, compiler.flags
        self.version, self.absence = compiler.version, compiler.absence

    def warning_for(self, version: str | None) -> str | None:
        if not (faults := known_faults(version)):
            return None
        return (
            f"{faults}, but the {_BACKEND} back end needs 2.26; prefer the neuron back end, in "
            'another environment with "logitpack[neuron]", or else compare this model\'s scores '
            f"with the CPU's: logitpack selftest MODEL --backend {_BACKEND}"
        )

    def jobs_at_once(self) -> int:
        return 1  # Tracing changes the state of the whole process.

    def leaves_on_host(self, graph: Graph) -> bool:
        """A graph without weights only moves rows between tensors that are on the host anyway."""
        return not graph.weights

    def signature(self, graph: Graph, manifest: str) -> str:
        """It is also the key of a trace whose content is unknown, so it names the model too."""
        ports = [repr(port) for port in (*graph.arguments, *graph.outputs)]
        return key_of(manifest=manifest, graph=graph.name, ports=ports)

    def job(self, graph: Graph) -> Job:
        """Our own HLO serves only as a fingerprint of the computation, and is never run."""
        if graph.replicas != 1:
            raise CompileError(f"the {_BACKEND} back end has one core; use tp_degree=1")
        program = Program(graph.name, b"", graph.arguments, graph.outputs, has_collectives=False)
        try:
            lowered = lower(graph)
        except CompileError:  # torch-neuronx may know operators that we cannot lower.
            return Job(graph, program, None)
        content = {
            "hlo": lowered.code,
            "arguments": [(port.shape, str(port.dtype)) for port in graph.arguments],
            "parameters": [graph.arguments.index(port) for port in lowered.inputs],
            "tracer": self.lowering,
            "flags": self._neuronx_cc.flags_for(graph),
        }
        return Job(graph, program, content)

    def compile(self, job: Job, failure_dir: Path, while_waiting: Callable[[], None]) -> Binary:
        graph = job.graph

        def forward(*arguments: Tensor) -> Any:
            inputs, weights = arguments[: len(graph.inputs)], arguments[len(graph.inputs) :]
            parameters = dict(zip(graph.weights, weights, strict=True))
            return torch.func.functional_call(graph.module, parameters, inputs)

        folder, saved = tempfile.mkdtemp(prefix="logitpack-trace-"), io.BytesIO()
        flags, log_path = self._neuronx_cc.flags_for(graph), Path(folder) / LOG_NAME
        if not is_set_by_user("--logfile"):  # The log would go to the user's current folder.
            flags.append(f"--logfile={log_path}")
        try:
            with self._package.calling(f"tracing it in {folder}", CompilerFailed), torch.no_grad():
                traced = self._package.module.trace(
                    forward,
                    tuple(map(_zeros, graph.arguments)),
                    compiler_args=flags,
                    compiler_workdir=folder,
                    cpu_backend=True,
                )
                torch.jit.save(traced, saved)
        except CompilerFailed as failure:
            failure.log = abridged(log_path).decode(errors="replace")
            raise
        binary = Binary(saved.getvalue(), abridged(log_path))
        shutil.rmtree(folder, ignore_errors=True)
        return binary


class TorchNeuronxDevice:
    description = "1 NeuronCore, through torch-neuronx"
    failure = None

    def __init__(self) -> None:
        self._package, self._chip = _Package(), neuron_host.host_chip()
        libnrt = ".".join(map(str, Library().version()))
        self.runtime_version = f"torch-neuronx {self._package.version}, libnrt {libnrt}"
        self.runtime_version += f" on {self._chip.target}"
        self._graphs: dict[str, Graph] = {}
        self._traces: dict[str, Any] = {}  # by graph
        self._weight_names: set[str] = set()
        self._tensors: dict[str, Tensor] = {}

    def load(self, programs: Sequence[Program]) -> None:
        for program in programs:
            if program.name in self._graphs:
                continue
            assert program.graph, "the program must come from a compile cache"
            if program.code:
                self._traces[program.name] = self._load_trace(program)
            self._graphs[program.name] = program.graph
            for name in {port.name for port in program.graph.weights.values()} - self._weight_names:
                self._weight_names.add(name)
                if name in self._tensors:
                    self.write(name, [self._tensors[name]])

    def write(self, name: str, shards: Iterable[Tensor]) -> None:
        [shard] = shards
        self._tensors.pop(name, None)  # This comes first, to make room.
        if name in self._weight_names:
            with self._package.calling(f"writing {name}"):
                self._tensors[name] = shard.contiguous().to(_CORE)
        else:
            self._tensors[name] = shard.clone(memory_format=torch.contiguous_format)

    def zero(self, port: Port) -> None:
        self.write(port.name, [_zeros(port)])

    def run(self, graph: str) -> None:
        loaded = self._graphs[graph]
        arguments = [self._tensors[port.name] for port in loaded.arguments]
        with self._package.calling(f"running {graph}"), torch.no_grad():
            results = self._traces.get(graph, loaded.module)(*arguments)
        for port, result in zip(loaded.outputs, results, strict=True):
            self._tensors[port.name] = result.contiguous()

    def read(self, name: str, rank: int) -> Tensor:
        return self._tensors[name].to("cpu", copy=True)

    def read_shards(self, name: str, rows: int) -> list[Tensor]:
        return [self._tensors[name][:rows].to("cpu", copy=True)]

    def close(self) -> None:
        for table in (self._graphs, self._traces, self._tensors):
            table.clear()

    def _load_trace(self, program: Program) -> Any:
        with self._package.calling(f"loading {program.name}"):
            traced = torch.jit.load(io.BytesIO(program.code))
            self._package.module.move_trace_to_device(traced, 0)
        neuron.record_claim(_BACKEND, 1)
        neuron_host.confirm_chip(self._chip)
        return traced


def _zeros(port: Port) -> Tensor:
    return torch.zeros(port.shape, dtype=port.dtype, device="cpu")
