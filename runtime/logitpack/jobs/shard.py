"""The inputs that go to one output: their rows in order, and the output's format."""

import hashlib
import json
import pkgutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa

from logitpack.errors import InputError
from logitpack.jobs import FORMATS, arrow
from logitpack.jobs.corpus import Source
from logitpack.jobs.rows import Example, Fields
from logitpack.jobs.tasks import RowError, Task
from logitpack.jobs.write import ScoredRows
from logitpack.text.cells import shorten
from logitpack.threads import stop_if_cancelled


@dataclass(frozen=True)
class Position:
    """A number of rows from the start of the input, and a digest of them."""

    rows: int = 0
    digest: str = hashlib.sha256().hexdigest()


class Shard:
    """Its `format` is None if the rows are not written anywhere."""

    def __init__(self, sources: list[Source], task: Task, format: str | None) -> None:
        self.sources = sources
        self.task = task
        self.format = format
        self.name = shorten(", ".join(source.name for source in sources), 200)
        # With several files, each row's place names its own.
        self.prefix = f"{self.name}: " if len(sources) == 1 else ""
        self.is_repeatable = all(source.is_repeatable for source in sources)
        self.end: Position | None = None  # It is not known for a pipe.
        self.checksum: int | None = None  # It covers the files' bytes and their dialect.
        self.skipped = 0  # This many rows are known to have a fault.
        self.first_fault: str | None = None
        self.first_glued: Example | None = None
        self.examples: Iterator[Example] = iter(())
        self._rows = 0
        self._digest: Any = None
        self._kinds: set[str] = set()

    @property
    def position(self) -> Position:
        """How far the input has been read."""
        return Position(self._rows, self._digest.hexdigest()) if self._digest else Position()

    @property
    def mode(self) -> int:
        """The permissions of a new output. Whoever may not read the input may not read it."""
        mode = 0o666
        for status in (each.status for each in self.sources if each.status):
            if stat.S_ISREG(status.st_mode):
                mode &= 0o666 if status.st_mode & stat.S_IRGRP else 0o606
                mode &= 0o666 if status.st_mode & stat.S_IROTH else 0o660
        return mode

    def check(self) -> None:
        """Read it through, so that a bad row is found before a model loads."""
        for example in self._read():
            if example.fault is not None:
                self.skipped += 1
                self.first_fault = self.first_fault or example.complaint
            if example.glued and not self.first_glued:
                self.first_glued = replace(example, place=self.prefix + example.place, fields={})
        self.end = self.position
        self.close()

    def open(self, task: Task) -> None:
        """`task` is the one for the loaded model."""
        self.task = task
        self.examples = self._read()
        self.first_fault = None

    def close(self) -> None:
        """A closed shard holds no rows, and can be sent to another process."""
        self.examples = iter(())
        self._digest = None

    def has_more(self) -> bool:
        following = list(islice(self.examples, 1))
        self.examples = chain(following, self.examples)
        return bool(following)

    def with_remedy(self, error: RowError) -> RowError:
        return RowError(f"{self.prefix}{error} (--skip-invalid goes on past such rows)")

    def convert(self, target: IO[bytes], lines: IO[bytes]) -> None:
        """Write the scored rows, which `lines` holds as JSON Lines, in the output's format."""
        assert self.format is not None
        schemas = [each.schema for each in self.sources if each.schema is not None]
        if len(schemas) < len(self.sources):
            schemas = []
        names = [name for schema in schemas for name in schema.names]
        kinds = self._kinds or self.sources[0].columns.match(names)
        rows = ScoredRows(
            format=self.format,
            lines=lines,
            cells=partial(self._table_cells, lines),
            header=self.sources[0].header,
            result=pa.field(self.task.key, self.task.arrow_type(kinds)),
            schemas=schemas,
            batches=self._original_batches,
        )
        lines.seek(0)
        pkgutil.resolve_name(f"logitpack.jobs.{FORMATS[self.format].writer}")(target, rows)

    def _original_batches(self) -> Iterator[pa.RecordBatch]:
        for source in self.sources:
            with source.opened() as (_, file):
                yield from arrow.read_batches(file, str(source.format))

    def _table_cells(self, lines: IO[bytes]) -> Iterator[tuple[Fields, Fields]]:
        """JSON has no dates, so a workbook's own values are read from the workbook again."""
        lines.seek(0)
        is_typed = all(source.format == self.format == "xlsx" for source in self.sources)
        originals = (example.fields for source in self.sources for example in source.examples())
        for number, fields in enumerate(map(json.loads, lines), start=1):
            result = fields.pop(self.task.key)
            yield from self.task.table_lines(
                number, next(originals) if is_typed else fields, result
            )

    def _read(self) -> Iterator[Example]:
        self._rows, self._digest = 0, hashlib.sha256()
        for source in self.sources:
            for example in self.task.examples(source):
                stop_if_cancelled()
                if not self.prefix:
                    example = replace(example, place=f"{source.relative}: {example.place}")
                if objection := self._clash(example) or self.task.objection(example):
                    raise InputError(f"{self.prefix}{example.place}: {objection}")
                try:
                    self.task.check(example)
                except RowError as error:
                    raise self.with_remedy(error) from None
                self._rows += 1
                if example.fault is None:
                    self._kinds.add("pair" if example.is_pair else example.kind)
                # Resume records store this digest, so what goes into it must never change.
                self._digest.update(repr((example.fields, example.fault)).encode())
                yield example

    def _clash(self, example: Example) -> str | None:
        """The message for a row that already has a column which the output would add."""
        if self.format is None:
            return None
        is_table = FORMATS[self.format].is_table
        for name in example.fields:
            if name == self.task.key or (is_table and self.task.adds_table_column(name)):
                return self.task.clash(name)
        return None
