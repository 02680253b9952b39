"""An output file that a later run can take up after a kill."""

from __future__ import annotations

import errno
import gzip
import json
import logging
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import pyarrow as pa

from logitpack.errors import Error, InputError
from logitpack.jobs.job import Job
from logitpack.jobs.reading.parquet import read_batches, to_fields
from logitpack.jobs.reading.source import Source
from logitpack.jobs.rows import Fields, Request
from logitpack.jobs.task import RowError, Scored
from logitpack.jobs.writing.csv import write_csv
from logitpack.jobs.writing.files import check_target, locked, replacing, stamp
from logitpack.jobs.writing.jsonl import encode_batch, encode_rows
from logitpack.jobs.writing.migration import Migration
from logitpack.jobs.writing.parquet import write_parquet
from logitpack.jobs.writing.record import START_AGAIN, VERSION, Record, settings_of

if TYPE_CHECKING:
    from logitpack.model import Model

_NOT_WRITTEN = (".csv.gz", ".tsv", ".xlsx", ".arrow", ".parquet.gz", ".zst", ".xz", ".bz2", ".zip")
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REMEDY = "pass --resume to go on with it, or --overwrite to replace it"

logger = logging.getLogger("logitpack")


class OutputFile:
    """Each batch is appended and synced before the record counts it. So whenever a run dies, the
    record describes a whole prefix of the file, and the next run cuts off whatever follows.

    Rows for Parquet or CSV go to a JSON Lines file beside it, which is converted at the end.
    """

    def __init__(self, path: Path, source: Source, *, resume: bool, overwrite: bool) -> None:
        name = path.name.lower()
        if name.endswith(_NOT_WRITTEN) or name.removesuffix(".gz").endswith(_NOT_WRITTEN):
            raise InputError(
                f"cannot write {path}: outputs are .jsonl, .jsonl.gz, .csv or .parquet"
            )
        self.path = path
        self._gzipped = name.endswith(".gz")
        self._csv = name.endswith(".csv")
        self._converts = self._csv or name.endswith((".parquet", ".pq"))
        self._rows_path = Path(f"{path}.partial") if self._converts else path
        self._record_path = Path(f"{path}.resume")
        self._aside_path = Path(f"{path}.resume.rows")  # See migration.py.
        self._overwrite = overwrite
        self._stamps = {each: stamp(each) for each in (path, self._rows_path, self._record_path)}
        for each in (path, self._rows_path):
            check_target(each, source, may_exist=resume or overwrite, remedy=_REMEDY)
        # With nothing to keep there is no earlier run, so one command line both starts and resumes.
        has_rows = self._stamps[path] or self._stamps[self._rows_path] or stamp(self._aside_path)
        self._earlier = Record.load(self._record_path) if resume and has_rows else None

    @property
    def _is_converted(self) -> bool:
        """Whether the earlier run made its Parquet or CSV file, and the rows are only there."""
        if self._csv and self._stamps[self._rows_path]:
            return False
        finished = self._earlier is not None and self._earlier.finished
        return self._converts and finished and self._stamps[self.path] is not None

    def catch_up(self, job: Job) -> None:
        """Move `job` past the rows that are done, if it reads the same input as before."""
        if (earlier := self._earlier) is None:
            return
        if earlier.end is not None and job.end is not None:
            is_same = earlier.end.rows == job.end.rows and self._compares_rows(job)
            if not is_same and earlier.end != job.end:
                # The digest also differs if a row is now refused, and no lines are left to compare.
                is_unclear = earlier.version < VERSION and self._is_converted
                raise _outdated(self.path) if is_unclear else _another_input(job)
        # Only the model shows whether an old job's rows hold, and a pipe can be read only once.
        if earlier.version == VERSION:
            self._skip_done(job, earlier)

    def _compares_rows(self, job: Job) -> bool:
        """A row's digest covers the words of its fault, which another release may have changed."""
        is_from_another = self._earlier is not None and self._earlier.is_from_another_release
        return is_from_another and job.task.skip_invalid and not self._is_converted

    def _skip_done(self, job: Job, earlier: Record) -> None:
        if self._is_converted:
            return  # its rows are checked as they are read back, which needs the lock
        if self._compares_rows(job):
            self._compare_rows(job, earlier)
        else:
            for _ in job.skip(earlier.done.rows):
                pass
            if job.position != earlier.done:
                raise _another_input(job)
        self._earlier = replace(earlier, done=job.position)
        if earlier.is_closed and job.has_more():
            raise _another_input(job)

    def _compare_rows(self, job: Job, earlier: Record) -> None:
        """Check the input against the columns that were copied from it to the output."""
        try:
            lines = self._written_lines(earlier)
            for request in job.skip(earlier.done.rows):
                _result_in(next(lines, b""), request, job)
        except InputError:
            raise
        except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError, AttributeError):
            raise _changed(self._rows_path) from None
        if job.position.rows != earlier.done.rows:
            raise _another_input(job)

    def _written_lines(self, earlier: Record) -> Iterator[bytes]:
        with (gzip.open if self._gzipped else open)(self._rows_path, "rb") as lines:
            yield from islice(lines, earlier.done.rows)

    def _migrate(self, file: IO[bytes], job: Job, old: Record, migration: Migration) -> None:
        """Go on after the old rows if they all hold. If not, start again and keep those that do."""
        if self._is_converted:
            self._check_converted(old)
            if job.source.is_repeatable:
                stale = old.done.rows * any(map(migration.has_changed, job.source.requests()))
            elif self._csv or any(map(migration.is_stale, self._converted_lines())):
                raise _outdated(self.path)
            else:
                stale = 0
        else:
            self._check_rows(file, old)
            stale = sum(map(migration.is_stale, self._written_lines(old)))
        if not stale:
            self._earlier = replace(migration.record, version=old.version)
            self._skip_done(job, self._earlier)
            self._earlier = replace(self._earlier, version=VERSION)
            return
        logger.warning(
            f"scoring {stale:,} of the {old.done.rows:,} rows of the earlier run again, since this "
            "release has changed a rule that they used; CHANGELOG.md lists the changes"
        )
        kept = 0
        if not self._is_converted:
            migration.set_aside(self._written_lines(old), self._aside_path)
            kept = old.done.rows
        self._earlier = replace(Record.begin(migration.record.settings, job.end), earlier_rows=kept)
        self._earlier.save(self._record_path)

    def _converted_lines(self) -> Iterator[bytes]:
        for batch in read_batches(self.path):
            yield from (encode_rows([fields]) for fields in to_fields(batch))

    @contextmanager
    def _copying_back(self, job: Job, record: Record) -> Iterator[None]:
        """Let `job` keep the lines that a migration has set aside, until all are copied."""
        if record.done.rows >= record.earlier_rows or not self._aside_path.exists():
            yield
            return
        with self._aside_path.open("rb") as file:
            lines = islice(file, record.done.rows, None)

            def kept_line(request: Request) -> bytes | None:
                line = next(lines, None)
                return line if line and _result_in(line, request, job) is not None else None

            job.kept_line = kept_line
            yield

    def _check_rows(self, file: IO[bytes], record: Record) -> None:
        # What follows the rows of a finished job was put there by someone else.
        added_to = record.finished and file.seek(0, os.SEEK_END) > record.size
        if added_to or _checksum(file, record.size) != record.checksum:
            raise _changed(self._rows_path)

    def write(self, job: Job, batches: Iterable[list[Scored]], model: Model) -> None:
        settings, old, migration = settings_of(job, model), self._earlier, None
        if old is not None:
            migration = Migration(old, settings, job, model) if old.version < VERSION else None
            (migration.record if migration else old).require(settings)
        with self._explaining_failure(), self._open_rows() as file:
            if old and migration:
                self._migrate(file, job, old, migration)
            record = self._earlier or Record.begin(settings, job.end)
            if record.done.rows:
                logger.info("%s rows were done by an earlier run", f"{record.done.rows:,}")
            if self._is_converted:
                if (reopened := self._read_back(file, record, job)) is None:
                    return
                record = reopened
            elif self._csv and record.finished and self.path.exists():
                self._check_converted(record)
            self._check_rows(file, record)
            if record.is_closed and not self._converts:
                return
            # A pipe may have ended early, so even a finished job may get more rows.
            record = replace(record, end=job.end, finished=False)
            record.save(self._record_path)
            file.truncate(record.size)
            try:
                with self._copying_back(job, record):
                    for batch in batches:
                        record = self._append(file, encode_batch(batch, job.task, model), record)
                        record = replace(record, done=job.position)
                        record.save(self._record_path)
            except RowError:
                replace(record, end=None).save(self._record_path)  # the row may now be mended
                raise
            if self._converts:
                self._convert(file, job)
                record = replace(record, parquet_checksum=_file_checksum(self.path))
            replace(record, finished=True).save(self._record_path)
            if 0 < record.earlier_rows <= record.done.rows:
                self._aside_path.unlink(missing_ok=True)
            # A CSV file cannot be read back, so its rows stay while a pipe may yet bring more.
            if self._converts and not (self._csv and job.end is None):
                self._rows_path.unlink()

    def results(self, key: str) -> Iterator[Fields]:
        """What each row of a finished job gained, whichever run wrote it. It cannot read CSV."""
        if self._converts:
            for batch in read_batches(self.path):
                yield from batch[key].to_pylist()
        else:
            with (gzip.open if self._gzipped else open)(self.path, "rb") as lines:
                yield from (json.loads(line)[key] for line in lines)

    @contextmanager
    def _open_rows(self) -> Iterator[IO[bytes]]:
        """Lock the file of rows, and check that no other run wrote while the model was loading."""
        with locked(self._rows_path, self.path) as file:
            try:
                if not self._overwrite and any(map(self._was_written, self._stamps)):
                    raise Error(f"another run wrote {self.path} as this one started; {_REMEDY}")
                yield file
            finally:
                if self._converts and not os.fstat(file.fileno()).st_size:
                    self._rows_path.unlink(missing_ok=True)

    def _was_written(self, path: Path) -> bool:
        return stamp(path) != self._stamps[path]

    def _append(self, file: IO[bytes], pieces: Iterable[bytes], record: Record) -> Record:
        size, checksum = record.size, record.checksum
        for piece in _gzip_member(pieces) if self._gzipped else pieces:
            file.write(piece)
            size, checksum = size + len(piece), zlib.crc32(piece, checksum)
        file.flush()
        os.fsync(file.fileno())
        return replace(record, size=size, checksum=checksum)

    def _convert(self, lines: IO[bytes], job: Job) -> None:
        with replacing(self.path) as target:
            if self._csv:
                write_csv(target, lines, job.task)
            else:
                added = pa.field(job.task.key, job.task.arrow_type(job.kinds))
                write_parquet(target, self._rows_path, added, job.source.parquet)
            if not self._overwrite and self._was_written(self.path):
                raise Error(
                    f"something else wrote {self.path} during this run; "
                    "move it away, then run the same command with --resume"
                )

    def _check_converted(self, record: Record) -> None:
        if _file_checksum(self.path) != record.parquet_checksum:
            raise _changed(self.path)

    def _read_back(self, file: IO[bytes], record: Record, job: Job) -> Record | None:
        """Make the file of rows again from a finished Parquet file. None if no more rows follow."""
        self._check_converted(record)
        file.truncate(0)
        if job.end == record.done:
            return None
        if self._csv:
            for _ in job.skip(record.done.rows):
                pass
            if job.position != record.done or job.has_more():
                raise _another_input(job)
            return None
        key, scores = job.task.key, self.results(job.task.key)
        lines = (
            encode_rows([request.fields | {key: score}])
            for request, score in zip(job.skip(record.done.rows), scores, strict=False)
        )
        record = self._append(file, lines, replace(record, size=0, checksum=0))
        is_same = job.position == record.done
        has_more = is_same and job.has_more()
        if has_more and not record.is_closed:
            return record
        file.truncate(0)
        if has_more or not is_same:
            raise _another_input(job)
        return None

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _OUT_OF_ROOM:
                raise
            raise Error(
                f"cannot write {self.path}: {os.strerror(error.errno)}; "
                "make room, then run the same command with --resume"
            ) from error


def _gzip_member(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """One batch, compressed by itself. Readers join a gzip file's members into one stream."""
    compressor = zlib.compressobj(6, wbits=31)
    yield from map(compressor.compress, pieces)
    yield compressor.flush()


def _result_in(line: bytes, request: Request, job: Job) -> Any:
    """The result in a line of the output, whose other columns must be those of `request`."""
    written = json.loads(line)
    result = written.pop(job.task.key)
    # A row that could not be read was written with no columns.
    if written and written != json.loads(encode_rows([request.fields])):
        raise _another_input(job)
    return result


def _another_input(job: Job) -> InputError:
    return InputError(
        f"cannot resume: {job.source.name} is not the input of the earlier run; "
        f"give that one, or {START_AGAIN}"
    )


def _outdated(path: Path) -> InputError:
    return InputError(
        f"cannot resume: an earlier release finished {path}, from another input or under rules "
        f"that have changed; keep it as it is, or {START_AGAIN}"
    )


def _changed(path: Path) -> InputError:
    return InputError(f"cannot resume: {path} has changed; {START_AGAIN}")


def _file_checksum(path: Path) -> int:
    with path.open("rb") as file:
        return _checksum(file, path.stat().st_size)


def _checksum(file: IO[bytes], size: int) -> int:
    file.seek(0)
    checksum = 0
    while block := file.read(min(size, 1 << 20)):
        checksum = zlib.crc32(block, checksum)
        size -= len(block)
    return checksum
