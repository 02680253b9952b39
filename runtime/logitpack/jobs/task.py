"""What a kind of job must define, and the batching and tracing of errors that all kinds share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from logitpack.errors import Error, InputError
from logitpack.jobs.rows import Fields, Kind, Request

if TYPE_CHECKING:
    import pyarrow as pa

    from logitpack.jobs.reading.source import Source
    from logitpack.model import Model

# Larger batches share more prefixes, but take more memory and lose more work to a kill.
BATCH_ROWS = 8192
BATCH_SIZE = 4_000_000  # characters of input, plus numbers of output

Advance = Callable[[float], None]  # called with the fraction of a row that was just scored
OnResult = Callable[[int, Any], object]  # as `on_result` in `Model.score`


@dataclass(frozen=True, slots=True)
class Scored:
    """A request with one result per target, or none if it has a fault."""

    request: Request
    scores: tuple[Any, ...] = ()
    line: bytes | None = None  # The row as an earlier run wrote it, in place of scoring it again.


class RowError(InputError):
    """A row that cannot be scored."""


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """A kind of job: what the model does with each row, and what the row gains under `key`."""

    key: str = "score"
    skip_invalid: bool = False
    batch_rows: int = BATCH_ROWS
    batch_size: ClassVar[int] = BATCH_SIZE

    @abstractmethod
    def call(self, model: Model, requests: list[Request], on_result: OnResult) -> list[Any]:
        """One result for each target of each request. The requests are all documents, or none is.

        An error's `request` is an index among those targets. Calling `on_result` is optional.
        """

    @abstractmethod
    def describe(self, scored: Scored, model: Model) -> Fields:
        """The object that a row without a fault gains. Its values may be NumPy arrays."""

    @abstractmethod
    def arrow_fields(self, kinds: Collection[Kind]) -> dict[str, pa.DataType]:
        """The type of each key that `describe` may give for these kinds of row."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The task's name as "job", and the options that `--resume` must find unchanged."""

    def for_model(self, model: Model) -> Task:
        """The task that does this job with `model`. It is called once, after the model loads."""
        return self

    def requests(self, source: Source) -> Iterator[Request]:
        """One request for each row of `source`, in order."""
        return source.requests()

    def objection(self, request: Request) -> str | None:
        """A message that refuses the whole job on account of this row."""
        return None

    def output_size(self, request: Request) -> int:
        """About how many numbers the row's results hold, beyond a few for each character."""
        return 0

    def csv_rows(self, number: int, own: Fields, result: Fields) -> Iterator[tuple[Fields, Fields]]:
        """For each line of row `number` in a CSV file: its own cells, and those that it gains."""
        yield own, dict(_flattened(self.key, result))

    def adds_csv_column(self, name: str) -> bool:
        return name.startswith(f"{self.key}.")

    def clash(self, name: str) -> str:
        """The message for a row that has a column which the job would add."""
        return f"the row already has {name!r}; choose another name with --output-key"

    def result(self, scored: Scored, model: Model) -> Fields:
        if scored.request.fault is not None:
            return {"error": scored.request.complaint}
        return self.describe(scored, model)

    def arrow_type(self, kinds: Collection[Kind]) -> pa.StructType:
        """It does not depend on the values, so that files and blocks scored apart can be joined."""
        import pyarrow as pa

        return pa.struct(self.arrow_fields(kinds) | {"error": pa.string()})

    def batches(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        """Cuts depend only on the rows since the last cut, so a resumed job makes the same ones."""
        batch: list[Request] = []
        size = 0
        for request in requests:
            batch.append(request)
            size += request.size + self.output_size(request)
            if len(batch) >= self.batch_rows or size >= self.batch_size:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def check(self, request: Request) -> None:
        if request.fault is not None and not self.skip_invalid:
            raise RowError(request.complaint)

    def check_join(self, request: Request, model: Model) -> None:
        """It refuses the whole job. A model with an encoder never reads the two texts as one."""
        if request.glued and not model.is_encoder_decoder:
            raise InputError(
                f"{request.place}: the context and what follows it would run together, as in "
                f"{request.glued!r}; pass --join ' ' to put a space between them, or --join '' if "
                "the cut is meant to lie inside a word"
            )

    def run(
        self, model: Model, batch: list[Request], advance: Advance = lambda _: None
    ) -> list[Scored]:
        results = [Scored(request) for request in batch]
        for request in batch:
            self.check(request)
            self.check_join(request, model)
        sound = [row for row, request in enumerate(batch) if request.fault is None]
        groups = [
            [row for row in sound if batch[row].is_document],
            [row for row in sound if not batch[row].is_document],
        ]

        def on_result(index: int, _: Any) -> None:
            advance(1 / len(batch[owners[index]].targets))

        while groups:
            if not (rows := groups.pop()):
                continue
            owners = [row for row in rows for _ in batch[row].targets]
            try:
                scores = iter(self.call(model, [batch[row] for row in rows], on_result))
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


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each value inside objects and lists of objects, under a name like score.choices.0.logprob."""
    if isinstance(value, list) and any(isinstance(each, dict) for each in value):
        value = {index: each for index, each in enumerate(value) if each is not None}
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _flattened(f"{name}.{key}", each)
    else:
        yield name, value
