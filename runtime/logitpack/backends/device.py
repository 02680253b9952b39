"""The few verbs behind which a device that runs compiled graphs is kept."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from torch import Tensor

from logitpack.errors import Error
from logitpack_compiler.graph import Graph, Port
from logitpack_compiler.records import BuildHistory


class Device(Protocol):
    """A table of named tensors, one copy per rank, and the graphs that read and write them.

    A name holds what was last written to it, by the host or by a graph; its shape may differ from
    one write to the next. Calls come from one thread at a time and return when the work is done.
    """

    @property
    def description(self) -> str:
        """What it is, in a few words."""

    @property
    def compilations(self) -> int:
        """How many binaries had to be compiled, rather than found in the cache."""

    def prepare(self, graphs: Sequence[Graph]) -> None:
        """Make `graphs` runnable, compiling those that the cache lacks."""

    def write(self, name: str, shards: Iterable[Tensor]) -> None:
        """Copy one contiguous CPU tensor to each rank, in rank order.

        A list may go to all ranks at once. From an iterator, only one shard is held at a time.
        """

    def zero(self, port: Port) -> None:
        """Set a tensor to zeros on every rank, allocating it if need be."""

    def run(self, graph: str) -> None:
        """Run a prepared graph on all ranks together."""

    def read(self, name: str, rank: int) -> Tensor:
        """Copy one rank's tensor to the host."""

    def read_shards(self, name: str, rows: int) -> list[Tensor]:
        """Copy the first `rows` rows of every rank's tensor to the host, all ranks at once."""

    def close(self) -> None:
        """Free everything. Closing twice does no harm."""


class CompilingDevice(Device, Protocol):
    """A device that also tells which binaries it runs, so that they can be checked and replaced."""

    @property
    def history(self) -> BuildHistory:
        """The builds that worked before, in this device's compile cache."""

    @property
    def runtime_version(self) -> str:
        """What runs the binaries. A check holds only as long as this is unchanged."""

    @property
    def failure(self) -> Error | None:
        """Why the device is lost for good, if that is known. Any thread may ask at any time."""

    def binary_of(self, graph: str) -> str | None:
        """The SHA-256 of a prepared graph's binary, or None if the graph runs on the host."""
