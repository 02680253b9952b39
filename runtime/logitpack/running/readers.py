"""What to read from the wanted rows of a forward. Each gives arrays with one entry per read."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from logitpack.backends.backend import Backend
from logitpack.backends.reduction import Floats, Reduction
from logitpack.scheduling.plan import Ids

Values = tuple[np.ndarray, ...]  # the first shows whether a read is finite


class Reader(Protocol):
    @property
    def taps(self) -> tuple[int, ...]: ...

    def __call__(self, backend: Backend, rows: Ids, targets: Ids) -> Values: ...


class Predictions(NamedTuple):
    logprobs: Floats
    top_logprobs: Floats
    top_ids: Ids
    entropies: Floats

    @classmethod
    def of(cls, reduction: Reduction, rows: Ids, target_logits: Floats) -> "Predictions":
        """A target that is among the top gets the very same number in both places."""
        totals = reduction.log_totals[rows]
        with np.errstate(invalid="ignore", over="ignore"):  # the runner looks for these
            logprobs = (target_logits - totals).astype(np.float32)
            top = (reduction.top_logits[rows] - totals[:, None]).astype(np.float32)
        return cls(logprobs, top, reduction.top_ids[rows], reduction.entropies[rows])


@dataclass(frozen=True)
class ReadPredictions:
    top_k: int
    taps = ()

    def __call__(self, backend: Backend, rows: Ids, targets: Ids) -> Values:
        pairs, places = np.unique(rows.astype(np.int64) << 32 | targets, return_inverse=True)
        reduction = backend.reduce(
            (pairs >> 32).astype(np.int32), pairs.astype(np.int32), self.top_k
        )
        return Predictions.of(reduction, rows, reduction.target_logits[places])


class ReadLogits:
    taps = ()

    def __call__(self, backend: Backend, rows: Ids, targets: Ids) -> Values:
        return (_spread(backend.logits(), rows),)


@dataclass(frozen=True)
class ReadHidden:
    """[reads, layers, width]."""

    layers: tuple[int | None, ...]  # None is the last, after the final norm

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(layer for layer in self.layers if layer is not None)

    def __call__(self, backend: Backend, rows: Ids, targets: Ids) -> Values:
        return (_spread(torch.stack([backend.hidden(layer) for layer in self.layers], 1), rows),)


def _spread(values: Tensor, rows: Ids) -> np.ndarray:
    in_order = len(rows) == len(values) and (rows[1:] > rows[:-1]).all()
    return (values if in_order else values.index_select(0, torch.from_numpy(rows))).numpy()
