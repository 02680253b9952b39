"""One pass of a model over a file."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING

from logitpack.errors import InputError
from logitpack.jobs.reading.source import Source
from logitpack.jobs.rows import Kind, Request
from logitpack.jobs.task import Advance, RowError, Scored, Task

if TYPE_CHECKING:
    from logitpack.model import Model


@dataclass(frozen=True)
class Position:
    """A number of rows from the start of the input, and a digest of them."""

    rows: int = 0
    digest: str = hashlib.sha256().hexdigest()


@dataclass
class Counts:
    """What this run has done."""

    rows: int = 0
    requests: int = 0  # one for each text, continuation or choice
    skipped: int = 0
    truncated: int = 0
    first_fault: str | None = None

    def add(self, scored: Scored) -> None:
        self.rows += 1
        self.requests += len(scored.scores)
        self.truncated += sum(getattr(score, "truncated", False) for score in scored.scores)
        if scored.request.fault is not None:
            self.skipped += 1
            self.first_fault = self.first_fault or scored.request.complaint


class Job:
    """Reads a file through when it is made, so that a bad row is found before a model loads.

    `objection` is called with each row. If it returns a message, the whole job is refused.
    """

    def __init__(
        self,
        source: Source,
        task: Task,
        objection: Callable[[Request], str | None] = lambda _: None,
    ) -> None:
        self.source = source
        self.task = task
        self.kinds: set[Kind] = set()  # of the rows that have been read
        self.counts = Counts()
        self.end: Position | None = None  # not known for a pipe
        # It gives the line that an earlier run wrote for a row, if that line still holds.
        self.kept_line: Callable[[Request], bytes | None] = lambda _: None
        self._objection = objection
        self._first_glued: Request | None = None
        if source.is_repeatable:
            for _ in self._read():
                pass
            self.end = self.position
        self._requests = self._read()
        self._rows, self._digest = 0, hashlib.sha256()

    @property
    def position(self) -> Position:
        """How far the input has been read."""
        return Position(self._rows, self._digest.hexdigest())

    def fit_to(self, model: Model) -> None:
        """Call it once the model has loaded, and before anything is written."""
        self.task = self.task.for_model(model)
        if self._first_glued:
            self.task.check_join(self._first_glued, model)

    def skip(self, rows: int) -> Iterator[Request]:
        """Read the rows that an earlier run scored, so that `run` starts after them."""
        return islice(self._requests, rows)

    def has_more(self) -> bool:
        following = list(islice(self._requests, 1))
        self._requests = chain(following, self._requests)
        return bool(following)

    def run(self, model: Model, advance: Advance) -> Iterator[list[Scored]]:
        for batch in self.task.batches(self._requests):
            kept = [Scored(request, line=self.kept_line(request)) for request in batch]
            try:
                new = self.task.run(model, [e.request for e in kept if e.line is None], advance)
            except RowError as error:
                raise self._with_remedy(error) from None
            for scored in new:
                self.counts.add(scored)
            remaining = iter(new)
            yield [each if each.line else next(remaining) for each in kept]
        if self.end not in (None, self.position):
            raise InputError(f"{self.source.name} changed while it was being scored; start again")

    def _read(self) -> Iterator[Request]:
        self._rows, self._digest = 0, hashlib.sha256()
        for request in self.task.requests(self.source):
            if objection := self._objection(request) or self.task.objection(request):
                raise InputError(f"{self.source.name}: {request.place}: {objection}")
            try:
                self.task.check(request)
            except RowError as error:
                raise self._with_remedy(error) from None
            self._rows += 1
            if request.glued and not self._first_glued:
                self._first_glued = request
            self.kinds.add(request.kind)
            # Resume records store this digest, so what goes into it must never change.
            self._digest.update(repr((request.fields, request.fault)).encode())
            yield request

    def _with_remedy(self, error: RowError) -> RowError:
        return RowError(f"{self.source.name}: {error} (--skip-invalid goes on past such rows)")
