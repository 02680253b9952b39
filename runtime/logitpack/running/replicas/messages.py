"""What a replica's process is told, and what it answers. All of it travels as pickles."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from logitpack.errors import Error
from logitpack.results import Stats

CANCEL = b""  # stops the command that is running, if there is one


class Command(NamedTuple):
    model: int
    method: str  # "open", or one of `Engine`
    arguments: Sequence[Any] = ()


class Done(NamedTuple):
    """Ends each answer. Results and log records come before it."""

    error: Error | None
    description: str = ""
    stats: Stats | None = None


class Weight(NamedTuple):
    """A tensor's own pickle would hold all of the file that it is a view of."""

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
