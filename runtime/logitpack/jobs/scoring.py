"""Scores requests a batch at a time, and traces each error to the row that caused it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from logitpack.errors import Error, InputError
from logitpack.jobs.rows import Request

if TYPE_CHECKING:
    from logitpack.model import Model
    from logitpack.results import Score

# Larger batches share more prefixes, but take more memory and lose more work to a kill.
BATCH_ROWS = 8192
BATCH_SIZE = 4_000_000  # characters of input, plus numbers of output
MAX_ROW_NUMBERS = 1_000_000_000

Advance = Callable[[float], None]  # called with the fraction of a row that was just scored


@dataclass(frozen=True, slots=True)
class Scored:
    """A request with one score per target, or none if it has a fault."""

    request: Request
    scores: tuple[Score, ...] = ()


class RowError(InputError):
    """A row that cannot be scored."""


@dataclass(frozen=True)
class Scoring:
    """How rows are scored."""

    top_logprobs: int = 0
    entropy: bool = False
    bos_per_window: bool = False
    skip_invalid: bool = False
    batch_rows: int = BATCH_ROWS

    def batches(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        """Cuts depend only on the rows since the last cut, so a resumed job makes the same ones."""
        batch: list[Request] = []
        size = 0
        for request in requests:
            batch.append(request)
            size += request.size + self._top_numbers(request)
            if len(batch) >= self.batch_rows or size >= BATCH_SIZE:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _top_numbers(self, request: Request) -> int:
        """How many ids and log-probabilities `top_logprobs` adds, at one token per character."""
        return 2 * self.top_logprobs * sum(map(len, request.targets))

    def excess(self, request: Request) -> str | None:
        """A message if one row's output would be too large to hold."""
        if self._top_numbers(request) <= MAX_ROW_NUMBERS:
            return None
        return (
            f"--top-logprobs times the length of the row's text is over the limit of "
            f"{MAX_ROW_NUMBERS // 2:,}; ask for fewer, or split the text"
        )

    def check(self, request: Request) -> None:
        if request.fault is not None and not self.skip_invalid:
            raise RowError(request.complaint)

    def score(
        self, model: Model, batch: list[Request], advance: Advance = lambda _: None
    ) -> list[Scored]:
        results = [Scored(request) for request in batch]
        for request in batch:
            self.check(request)
        sound = [row for row, request in enumerate(batch) if request.fault is None]
        groups = [
            [row for row in sound if batch[row].kind == "text"],
            [row for row in sound if batch[row].kind != "text"],
        ]
        while groups:
            if not (rows := groups.pop()):
                continue
            owners = [row for row in rows for _ in batch[row].targets]
            try:
                scores = iter(self._call(model, [batch[row] for row in rows], advance))
            except Error as error:
                if error.request is None:
                    raise
                culprit = owners[error.request]
                results[culprit] = Scored(replace(batch[culprit], fault=error.reason))
                self.check(results[culprit].request)
                # A call reports one fault. Halving keeps many faults from costing a call each
                # over the whole batch.
                rows.remove(culprit)
                groups += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
                continue
            for row in rows:
                results[row] = Scored(batch[row], tuple(next(scores) for _ in batch[row].targets))
        return results

    def _call(self, model: Model, requests: list[Request], advance: Advance) -> list[Score]:
        shares = [1 / len(request.targets) for request in requests for _ in request.targets]
        options: dict[str, Any] = {
            "top_logprobs": self.top_logprobs,
            "entropy": self.entropy,
            "on_result": lambda index, _: advance(shares[index]),
        }
        if requests[0].kind == "text":
            texts = [request.targets[0] for request in requests]
            return model.score_documents(texts, bos_per_window=self.bos_per_window, **options)
        pairs = [(request.context, target) for request in requests for target in request.targets]
        with warnings.catch_warnings():
            # Each row says whether it was truncated, and a job counts them once, not per batch.
            warnings.filterwarnings("ignore", message=".*lost the start")
            return model.score(pairs, **options)
