"""What a replica's process is told, and what it answers. All of it travels as pickles."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from logitpack.engine.request import RequestOutput
from logitpack.errors import Error
from logitpack.layers.quantization import QuantizedMatrix, Tied, Values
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
    resets: int = 0  # The number of the last "reset" command that the replica had received.
    failure: Error | None = None  # as in `Engine`


class Weight(NamedTuple):
    """A weight whose tensors are plain bytes.

    A tensor's own pickle would hold all of the file that it is a view of.
    """

    name: str
    packed: Any

    @classmethod
    def of(cls, name: str, values: Values | Tied) -> Self:
        return cls(name, _converted(values, Tensor, _Bytes.of))

    def values(self) -> Values | Tied:
        values: Values | Tied = _converted(self.packed, _Bytes, _Bytes.tensor)
        return values


class _Bytes(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    raw: np.ndarray

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        raw = tensor.contiguous().view(-1).view(torch.uint8).numpy()
        return cls(tensor.dtype, tuple(tensor.shape), raw)

    def tensor(self) -> Tensor:
        return torch.from_numpy(self.raw).view(self.dtype).view(self.shape)


def _converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """`value`, with `convert` applied to each part of it that is a `kind`."""
    if isinstance(value, Tied):
        return Tied(_converted(value.embedding, kind, convert))
    if isinstance(value, QuantizedMatrix):
        fields = {name: _converted(each, kind, convert) for name, each in vars(value).items()}
        return QuantizedMatrix(**fields)
    return convert(value) if isinstance(value, kind) else value
