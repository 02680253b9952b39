"""The `Device` that runs NEFFs on NeuronCores, through libnrt.

A process can start libnrt only once, so all its models share one `_Runtime` and its cores. Each
model is a `NeuronDevice`, which has a `_Core` for each rank.
"""

import atexit
import hashlib
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref
from ctypes import c_void_p as Handle
from itertools import repeat
from queue import Empty, SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor

from logitpack.backends.devices import neuron_host
from logitpack.backends.devices.libnrt import (
    ANY_CORE_COUNT,
    COMPLETED_WITH_NAN,
    NO_FRAMEWORK,
    ON_DEVICE,
    REPORT,
    Library,
    NeuronError,
    Slot,
)
from logitpack.backends.hardware import INF2, Chip, Hardware
from logitpack.errors import Error
from logitpack_compiler.graph import Port, Program

_ALIAS_SUFFIX = ".must_alias_input"
_LARGE_TENSOR = 4 << 30
_LARGE_TENSORS_SINCE = (2, 30)  # Older versions of libnrt do not support such tensors.
_EXEC_TIMEOUT = "NEURON_RT_EXEC_TIMEOUT"
_EXEC_TIMEOUT_SECONDS = 60  # libnrt's own default is 30.
# How many sets of tensors a binary keeps its DMA rings for. With too few, each run rebuilds them.
_RING_CACHE = "NEURON_RT_IO_RING_CACHE_SIZE"
# How long the others may take once one rank of a collective has failed. libnrt's timeout is not
# enough: it does not cover ranks that are still waiting to meet, and those wait for ever.
GRACE_SECONDS = 5.0
# A signal that comes just before a wait begins does not end it, so no wait is longer than this.
_SIGNAL_SECONDS = 0.1

_starting = threading.Lock()
_runtime: "_Runtime | None" = None
_claim: tuple[str, int, int] | None = None  # back end, cores, process id


class NeuronDevice:
    """A name has one buffer per size on each core, bound once to every graph that uses it."""

    def __init__(self, ranks: int) -> None:
        self._runtime = shared_runtime(ranks)
        self._cores = self._runtime.admit(self)
        libnrt = ".".join(map(str, self._runtime.library.version()))
        self.runtime_version = f"libnrt {libnrt} on {neuron_host.host_chip().target}"
        self._loaded: set[bytes] = set()  # the digests of the binaries on the cores
        self._programs: dict[str, Program] = {}
        self._held: dict[str, Port] = {}  # what was last written to each name
        self.description = "1 NeuronCore" if ranks == 1 else f"{ranks} NeuronCores"

    @property
    def failure(self) -> Error | None:
        return self._runtime.threads.failure

    def load(self, programs: Sequence[Program]) -> None:
        by_binary = defaultdict(list)
        for program in programs:
            if program.name not in self._programs:
                by_binary[hashlib.sha256(program.code).digest()].append(program)
        for digest, sharers in by_binary.items():
            with self._turn():
                if digest not in self._loaded:
                    self._load(digest, sharers)
                for program in sharers:
                    for core in self._cores:
                        core.bind(digest, program)
                    self._programs[program.name] = program

    def write(self, name: str, shards: Iterable[Tensor]) -> None:
        with self._turn():
            self._held.pop(name, None)  # No graph may read a tensor whose write failed.
            if isinstance(shards, list) and len(shards) == len(self._cores):
                ready = [shard.cpu().contiguous() for shard in shards]
                self._runtime.threads.run(
                    lambda rank: self._cores[rank].write(name, ready[rank]), collective=False
                )
                shard = ready[0]
            else:
                for core, shard in zip(self._cores, shards, strict=True):
                    core.write(name, shard.cpu().contiguous())
            self._held[name] = Port(name, tuple(shard.shape), shard.dtype)

    def zero(self, port: Port) -> None:
        with self._turn():
            for core in self._cores:
                core.zero(port)
            self._held[port.name] = port

    def run(self, graph: str) -> None:
        with self._turn():
            program = self._programs[graph]
            # libnrt checks only sizes, so it would not notice a buffer that was never written.
            for port in program.inputs:
                if (held := self._held.get(port.name)) != port:
                    raise Error(f"{graph} reads {port}, but the device holds {held}; {REPORT}")
            self._runtime.threads.run(
                lambda rank: self._cores[rank].run(graph), collective=program.has_collectives
            )
            self._held.update((port.name, port) for port in program.outputs)

    def read(self, name: str, rank: int) -> Tensor:
        with self._turn():
            port = self._held[name]
            tensor = torch.empty(port.shape, dtype=port.dtype, device="cpu")
            self._cores[rank].read(name, tensor)
            return tensor

    def read_shards(self, name: str, rows: int) -> list[Tensor]:
        with self._turn():
            port = self._held[name]
            shape = rows, *port.shape[1:]
            shards = [torch.empty(shape, dtype=port.dtype, device="cpu") for _ in self._cores]
            self._runtime.threads.run(
                lambda rank: self._cores[rank].read(name, shards[rank], port.nbytes),
                collective=False,
            )
            return shards

    def close(self) -> None:
        if self._cores:
            self._runtime.release(self._cores)
            self._cores, self._programs = [], {}

    def _load(self, digest: bytes, sharers: Sequence[Program]) -> None:
        program = sharers[0]
        is_ours_to_set = len(sharers) > 1 and _RING_CACHE not in os.environ
        with neuron_host.variables({_RING_CACHE: str(len(sharers))} if is_ours_to_set else {}):
            self._runtime.threads.run(
                lambda rank: self._cores[rank].load(digest, program),
                collective=program.has_collectives,
            )
        self._loaded.add(digest)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._runtime.turn():
            if not self._cores:
                raise Error("the model is closed")
            yield


class _Launch(NamedTuple):
    model: Handle
    inputs: Handle
    outputs: Handle


class _Core:
    """The tensors and binaries that one model has on one NeuronCore.

    A handle is recorded before libnrt fills it in, so neither a failure nor Ctrl-C loses one.
    """

    def __init__(self, library: Library, rank: int, ranks: int) -> None:
        self._library = library
        self._rank = rank
        self._ranks = ranks
        self._tensors: dict[tuple[str, int], Handle] = {}  # by name and size in bytes
        self._models: dict[bytes, Handle] = {}  # by digest
        self._sets: list[Handle] = []
        self._launches: dict[str, _Launch] = {}  # by graph

    def write(self, name: str, shard: Tensor) -> None:
        tensor = self._tensor(name, shard.nbytes)
        self._call(f"writing {name}", "nrt_tensor_write", tensor, shard.data_ptr(), 0, shard.nbytes)

    def read(self, name: str, into: Tensor, nbytes: int | None = None) -> None:
        """Fill `into` from the start of the tensor, whose size is `nbytes` if that is larger."""
        tensor = self._tensor(name, nbytes or into.nbytes)
        self._call(f"reading {name}", "nrt_tensor_read", tensor, into.data_ptr(), 0, into.nbytes)

    def zero(self, port: Port) -> None:
        tensor = self._tensor(port.name, port.nbytes)
        self._call(f"clearing {port.name}", "nrt_tensor_memset", tensor, 0, 0, port.nbytes)

    def load(self, digest: bytes, program: Program) -> None:
        """Load a binary. With collectives, this returns once every rank has called it."""
        self.unload(digest)  # An interrupted load may have left it on some ranks only.
        model = self._models[digest] = Handle()
        doing = f"loading {program.name}"
        where = (program.code, len(program.code), self._rank, ANY_CORE_COUNT)
        if program.has_collectives:
            self._call(doing, "nrt_load_collectives", *where, self._rank, self._ranks, byref(model))
        else:
            self._call(doing, "nrt_load", *where, byref(model))

    def unload(self, digest: bytes) -> None:
        if model := self._models.pop(digest, None):
            self._call("unloading a graph", "nrt_unload", model)

    def bind(self, digest: bytes, program: Program) -> None:
        """Allocate a graph's tensors and build its tensor sets, so that a run is one call."""
        doing = f"binding {program.name}"
        launch = _Launch(self._models[digest], Handle(), Handle())
        for tensor_set in (launch.inputs, launch.outputs):
            self._sets.append(tensor_set)
            self._call(doing, "nrt_allocate_tensor_set", byref(tensor_set))
        for slot, port in match_slots(self._library.slots(launch.model), program):
            into = launch.outputs if slot.is_output else launch.inputs
            tensor = self._tensor(port.name, port.nbytes)
            self._call(doing, "nrt_add_tensor_to_tensor_set", into, slot.name.encode(), tensor)
        self._launches[program.name] = launch

    def run(self, graph: str) -> None:
        try:
            self._call(f"running {graph}", "nrt_execute", *self._launches[graph])
        except NeuronError as error:
            # A NaN does not stop the run, and the engine finds which request produced it.
            if error.status != COMPLETED_WITH_NAN:
                raise

    def release(self) -> None:
        self._launches.clear()
        while self._sets:  # These go first, since a tensor must outlive the sets that hold it.
            if tensor_set := self._sets.pop():
                self._library.call("nrt_destroy_tensor_set", byref(tensor_set))
        for digest in list(self._models):
            self.unload(digest)
        while self._tensors:
            if tensor := self._tensors.popitem()[1]:
                self._library.call("nrt_tensor_free", byref(tensor))

    def _tensor(self, name: str, nbytes: int) -> Handle:
        tensor = self._tensors.setdefault((name, nbytes), Handle())
        if not tensor:
            if nbytes >= _LARGE_TENSOR and self._library.version() < _LARGE_TENSORS_SINCE:
                raise Error(
                    f"{name} takes 4 GiB or more, which this libnrt cannot address; upgrade "
                    "aws-neuronx-runtime-lib, raise tp_degree or lower max_length"
                )
            held = [size for (_, size), handle in self._tensors.items() if handle]
            doing = f"allocating {nbytes:,} bytes for {name}, beside {sum(held):,} of this model's,"
            where = (ON_DEVICE, self._rank)
            self._call(doing, "nrt_tensor_allocate", *where, nbytes, name.encode(), byref(tensor))
        return tensor

    def _call(self, doing: str, function: str, *arguments: object) -> None:
        self._library.call(function, *arguments, doing=f"{doing} on NeuronCore {self._rank}")


def match_slots(slots: Sequence[Slot], program: Program) -> list[tuple[Slot, Port]]:
    """Pair what a binary asks for with the program's ports, by name and never by order."""
    ports = {f"input{n}": port for n, port in enumerate(program.inputs)}
    ports |= {f"output{n}": port for n, port in enumerate(program.outputs)}
    pairs = []
    for slot in slots:
        port = ports.get(slot.name.removesuffix(_ALIAS_SUFFIX))
        if port is None:
            raise _mismatch(program, f"asks for an unknown tensor, {slot.name}")
        if port.nbytes != slot.nbytes:
            sizes = f"{slot.nbytes} bytes for {slot.name} ({port.name}), not {port.nbytes}"
            raise _mismatch(program, f"expects {sizes}")
        pairs.append((slot, port))
    # The compiler may drop an input. An output that it dropped would silently keep old values.
    written = {port.name for slot, port in pairs if slot.is_output}
    if missing := [port.name for port in program.outputs if port.name not in written]:
        raise _mismatch(program, f"has no output for {missing[0]}")
    return pairs


def _mismatch(program: Program, fault: str) -> Error:
    return Error(f"the binary of {program.name} {fault}; {REPORT}")


class _Job:
    def __init__(self, task: Callable[[int], None], ranks: int) -> None:
        self.task = task
        self.unfinished = set(range(ranks))


class RankThreads:
    """Runs a task on every rank at once, since the ranks wait for each other inside libnrt.

    After Ctrl-C the task goes on, and `settle` waits for it.
    """

    def __init__(self, ranks: int) -> None:
        self.broken_by: Exception | None = None  # the failure after which the cores are unusable
        self.in_flight = False
        self._ranks = ranks
        self._collective = False
        self._failures: list[Exception] = []  # The earliest comes first, as it caused the rest.
        self._wake: SimpleQueue[None] = SimpleQueue()
        # A single rank waits for no other, so it runs on the caller's thread, which is faster.
        self._queues: list[SimpleQueue[_Job | None]] = []
        for rank in range(ranks if ranks > 1 else 0):
            self._queues.append(SimpleQueue())
            name = f"logitpack-rank-{rank}"
            threading.Thread(target=self._serve, args=(rank,), name=name, daemon=True).start()

    @property
    def failure(self) -> Error | None:
        if not self.broken_by:
            return None
        return Error(
            "this process can no longer use its NeuronCores, so restart it; "
            f"the cause was: {self.broken_by}"
        )

    def run(self, task: Callable[[int], None], *, collective: bool) -> None:
        """Call `task(rank)` on all ranks, and raise the earliest failure."""
        self.settle()
        self._failures, self._collective = [], collective
        self._dispatch(task)
        if self._failures:
            raise self._failures[0]

    def settle(self) -> None:
        """Wait out an interrupted task, and raise if the cores can no longer be used."""
        if self.in_flight and not self.broken_by:
            self._dispatch(lambda rank: None)
        if failure := self.failure:
            raise failure

    def stop(self) -> None:
        for queue in self._queues:
            queue.put(None)

    def _dispatch(self, task: Callable[[int], None]) -> None:
        job = _Job(task, self._ranks)
        self.in_flight = True
        if self._queues:
            # Ctrl-C cannot interrupt `map`, which loops in C, so the job reaches all ranks or none.
            list(map(SimpleQueue.put, self._queues, repeat(job)))
            self._wait(job)
        else:
            self._work(job, 0)
        fatal = any(isinstance(error, NeuronError) and error.fatal for error in self._failures)
        if fatal or job.unfinished:
            self.broken_by = self._failures[0]
        self.in_flight = False

    def _wait(self, job: _Job) -> None:
        while job.unfinished and not (self._collective and self._failures):
            with suppress(Empty):
                self._wake.get(timeout=_SIGNAL_SECONDS)
        deadline = time.monotonic() + GRACE_SECONDS
        with suppress(Empty):
            while job.unfinished:
                self._wake.get(timeout=max(0.0, deadline - time.monotonic()))

    def _serve(self, rank: int) -> None:
        while job := self._queues[rank].get():
            self._work(job, rank)
            if self._failures or not job.unfinished:
                self._wake.put(None)
            del job  # Otherwise an idle thread would keep the job's binary and device alive.

    def _work(self, job: _Job, rank: int) -> None:
        try:
            job.task(rank)
        except Exception as error:
            self._failures.append(error)
        job.unfinished.discard(rank)


class _Runtime:
    """Claims `ranks` cores until the process ends, and lets the models on them take turns."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.library = Library()
        settings = neuron_host.claim_settings(self.library, ranks)
        os.environ.setdefault(_EXEC_TIMEOUT, str(_EXEC_TIMEOUT_SECONDS))
        if ranks > 1 and not os.environ.get(neuron_host.COMM_ID):
            [os.environ[neuron_host.COMM_ID]] = neuron_host.free_comm_ids(1)
        with neuron_host.variables(settings):
            doing = f"claiming {ranks} of the NeuronCores"
            self.library.call("nrt_init", NO_FRAMEWORK, b"", b"", doing=doing)
        self.threads = RankThreads(ranks)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._models: list[tuple[weakref.ref[object], list[_Core]]] = []

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Lock the cores for one model, since two models' collectives must not interleave."""
        if os.getpid() != self._pid:
            raise _forked()
        with self._lock:
            self.threads.settle()
            yield

    def admit(self, owner: object) -> list[_Core]:
        """A `_Core` for each rank of a new model. Models that were never closed are freed first."""
        with self.turn():
            for dropped in [cores for alive, cores in self._models if alive() is None]:
                self.release(dropped)
            cores = [_Core(self.library, rank, self.ranks) for rank in range(self.ranks)]
            self._models.append((weakref.ref(owner), cores))
            return cores

    def release(self, cores: list[_Core]) -> None:
        """Free a model's memory. After a fatal error, it stays in use until the process ends."""
        with suppress(Error), self.turn():
            self.threads.run(lambda rank: cores[rank].release(), collective=False)
            self._models = [model for model in self._models if model[1] is not cores]

    def close(self) -> None:
        if self.threads.in_flight:
            return  # A rank may be waiting for ever, and the driver frees the cores anyway.
        with suppress(Error), self.turn():
            for _, cores in list(self._models):
                self.release(cores)
            self.library.call("nrt_close")
            self.threads.stop()


def shared_runtime(ranks: int) -> _Runtime:
    global _runtime
    with _starting:
        check_claim("neuron", ranks)
        if _runtime is None:
            chip = neuron_host.host_chip()
            _runtime = _Runtime(ranks)
            record_claim("neuron", ranks)
            atexit.register(_runtime.close)
            neuron_host.confirm_chip(chip)
        return _runtime


def check_claim(backend: str, ranks: int) -> None:
    """Raise unless this process is free to run `backend` on `ranks` cores."""
    if _claim is None:
        return
    held_by, held, pid = _claim
    if pid != os.getpid():
        raise _forked()
    if (held_by, held) != (backend, ranks):
        raise Error(
            f"this process started Neuron for backend={held_by!r} with tp_degree={held}, and "
            f"Neuron starts once per process; use those settings, or load the model with "
            f"backend={backend!r} and tp_degree={ranks} in another process"
        )


def record_claim(backend: str, ranks: int) -> None:
    global _claim
    _claim = (backend, ranks, os.getpid())


def held_degree() -> int | None:
    """The only `tp_degree` that this process can still use, once it has claimed cores."""
    return None if _claim is None else _claim[1]


def visible_cores() -> int:
    """How many NeuronCores this process can use: those it holds, if any. Claims none."""
    if held := held_degree():
        return held
    try:
        library = Library()
        total = library.total_cores()
    except Error:
        return 0
    try:
        return len(neuron_host.allowed_cores(library))
    except Error:
        return total  # Loading will report the bad variable, rather than quietly use the CPU.


def visible_hardware() -> Hardware:
    """What this process can use. A host with no chip plans for the largest inf2 instance."""
    count = visible_cores()
    return Hardware(neuron_host.host_chip(), count) if count else Hardware.largest(INF2)


def hardware_to_compile_for(chip: Chip) -> Hardware:
    """What this process can use if the host has that chip, and otherwise its largest instance."""
    with suppress(Error):  # A host can compile for another chip, whatever its own is.
        if (visible := visible_hardware()).chip == chip:
            return visible
    return Hardware.largest(chip)


def _forked() -> Error:
    return Error("NeuronCores do not survive a fork; start processes with the 'spawn' method")
