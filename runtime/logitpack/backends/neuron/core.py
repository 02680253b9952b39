"""The tensors and binaries that one model has on one NeuronCore."""

from collections.abc import Sequence
from ctypes import byref
from ctypes import c_void_p as Handle
from typing import NamedTuple

from torch import Tensor

from logitpack.backends.neuron.libnrt import ANY_CORE_COUNT, ON_DEVICE, Library, Slot
from logitpack.backends.neuron.statuses import COMPLETED_WITH_NAN, REPORT, NeuronError
from logitpack.errors import Error
from logitpack_compiler.graph import Port, Program

_ALIAS_SUFFIX = ".must_alias_input"
_LARGE_TENSOR = 4 << 30
_LARGE_TENSORS_SINCE = (2, 30)  # Older versions of libnrt do not support such tensors.


class _Launch(NamedTuple):
    model: Handle
    inputs: Handle
    outputs: Handle


class Core:
    """Owns every handle that it makes.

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
            held = sum(size * bool(handle) for (_, size), handle in self._tensors.items())
            doing = f"allocating {nbytes:,} bytes for {name}, beside {held:,} of this model's,"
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
