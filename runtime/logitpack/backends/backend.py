"""What the runner asks of a back end."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from logitpack.backends.reduction import Reduction
from logitpack.scheduling.batches import Sources
from logitpack.scheduling.plan import Bucket, Ids, Pack
from logitpack.scheduling.pool import Step


@dataclass(frozen=True, kw_only=True)
class Layout:
    """All that decides the shapes of a model's tensors, beside its architecture."""

    dtype: torch.dtype
    tp_degree: int
    max_length: int
    buckets: tuple[Bucket, ...]
    steps: tuple[Bucket, ...]  # for decoding: sequences, and the pool rows that they can read
    layers_per_graph: int | None

    @property
    def widest(self) -> int:
        return self.buckets[-1].tokens

    @property
    def encoder_tokens(self) -> int:
        return max(self.widest, self.max_length)

    @property
    def pool_rows(self) -> int:
        return self.steps[-1].cache_rows


class Backend(Protocol):
    """`encode`, `forward` and `step` return how many slots they ran, padding included.

    A forward leaves its wanted rows, and a step all its rows, for `hidden`, `logits` and `reduce`.
    """

    @property
    def description(self) -> str: ...

    @property
    def compilations(self) -> int: ...

    @property
    def uses_host(self) -> bool:
        """Whether it computes in the calling thread, leaving nothing to overlap with."""

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Copy in whole weights, by name."""

    def prepare(self, generate: bool) -> None:
        """Compile and allocate for scoring, and perhaps decoding. Cheap when already done."""

    def encode(self, sources: Sources) -> int: ...

    def forward(self, pack: Pack, taps: tuple[int, ...] = ()) -> int:
        """`taps` are inner layers whose inputs `hidden` will be asked for."""

    def keep(self, pool_rows: Ids) -> None:
        """Copy the keys and values of the last pack's filled slots into the decode cache."""

    def step(self, step: Step) -> int: ...

    def hidden(self, tap: int | None) -> Tensor:
        """[rows, width] in float32 on the host: a tap, or else the last hidden state."""

    def logits(self) -> Tensor:
        """[rows, vocabulary] in float32 on the host."""

    def reduce(self, rows: Ids, targets: Ids, top_k: int) -> Reduction:
        """Summarise all rows, and find the logit of `targets[i]` in `rows[i]`, which ascend."""

    def clear(self) -> None:
        """Forget cached keys and values, which may hold a NaN."""

    def close(self) -> None: ...
