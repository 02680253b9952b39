"""What a device that runs compiled graphs must do."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from logitpack.errors import Error
from logitpack_compiler.graph import Port, Program


class Device(Protocol):
    """A table of named tensors, one copy per rank, and the graphs that read and write them.

    A name holds what was last written to it, by the host or by a graph; its shape may differ from
    one write to the next. Calls come from one thread at a time and return when the work is done.
    A device knows nothing of compilers or caches.
    """

    @property
    def description(self) -> str:
        """What it is, in a few words."""

    @property
    def runtime_version(self) -> str:
        """What runs the binaries. A check holds only as long as this is unchanged."""

    @property
    def failure(self) -> Error | None:
        """Why the device is lost for good, if that is known. Any thread may ask at any time."""

    def load(self, programs: Sequence[Program]) -> None:
        """Make `programs` runnable by their names. A name that is loaded already is skipped."""

    def write(self, name: str, shards: Iterable[Tensor]) -> None:
        """Copy one contiguous CPU tensor to each rank, in rank order.

        A list may go to all ranks at once. From an iterator, only one shard is held at a time.
        """

    def zero(self, port: Port) -> None:
        """Set a tensor to zeros on every rank, allocating it if need be."""

    def run(self, graph: str) -> None:
        """Run a graph on all ranks together."""

    def read(self, name: str, rank: int) -> Tensor:
        """Copy one rank's tensor to the host."""

    def read_shards(self, name: str, rows: int) -> list[Tensor]:
        """Copy the first `rows` rows of every rank's tensor to the host, all ranks at once."""

    def close(self) -> None:
        """Free everything. Closing twice does no harm."""


def write_to_all(device: Device, name: str, values: np.ndarray, ranks: int) -> None:
    device.write(name, [torch.from_numpy(values)] * ranks)
