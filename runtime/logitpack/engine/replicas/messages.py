"""What a replica's process is told, and what it answers. All of it travels as pickles."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from logitpack.engine.request import RequestOutput
from logitpack.errors import Error
from logitpack.results import Stats

CANCEL = b""  # Stops a command that is waited for, such as a long compile, as Ctrl-C would.


class Command(NamedTuple):
    model: int
    method: str  # "open", or a method of `Engine`
    arguments: Sequence[Any] = ()
    ticket: int | None = None  # If set, a report with this ticket follows when it is done.


class Report(NamedTuple):
    """Follows each step, and each command that has a ticket or fails."""

    model: int
    ticket: int | None = None
    outputs: Sequence[RequestOutput] = ()
    error: Error | None = None
    description: str = ""
    stats: Stats | None = None


class Weight(NamedTuple):
    """A tensor as plain bytes. Its own pickle would hold all of the file that it is a view of."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    raw: np.ndarray

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> Self:
        raw = tensor.contiguous().view(-1).view(torch.uint8).numpy()
        return cls(name, tensor.dtype, tuple(tensor.shape), raw)

    def tensor(self) -> Tensor:
        return torch.from_numpy(self.raw).view(self.dtype).view(self.shape)
