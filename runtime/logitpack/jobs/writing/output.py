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
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import pyarrow as pa

from logitpack.errors import Error, InputError
from logitpack.jobs.job import Job
from logitpack.jobs.reading.parquet import read_batches
from logitpack.jobs.reading.source import Source
from logitpack.jobs.rows import Fields
from logitpack.jobs.task import RowError, Scored
from logitpack.jobs.writing.csv import write_csv
from logitpack.jobs.writing.files import check_target, locked, replacing, stamp
from logitpack.jobs.writing.jsonl import encode_batch, encode_rows
from logitpack.jobs.writing.parquet import write_parquet
from logitpack.jobs.writing.record import START_AGAIN, Record, settings_of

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
        self._overwrite = overwrite
        self._stamps = {each: stamp(each) for each in (path, self._rows_path, self._record_path)}
        for each in (path, self._rows_path):
            check_target(each, source, may_exist=resume or overwrite, remedy=_REMEDY)
        # With nothing to keep there is no earlier run, so one command line both starts and resumes.
        has_rows = self._stamps[path] or self._stamps[self._rows_path]
        self._earlier = Record.load(self._record_path) if resume and has_rows else None

    @property
    def load_defaults(self) -> dict[str, Any]:
        """Keywords for `load` that keep a job going where a new release has another default."""
        if self._earlier is None or not self._earlier.is_from_another_release:
            return {}
        return {"max_length": self._earlier.settings.get("max_length")}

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
        # A row's digest covers the words of its fault, which another release may have changed.
        compare_rows = (
            earlier.is_from_another_release and job.task.skip_invalid and not self._is_converted
        )
        if earlier.end is not None and job.end is not None:
            same = earlier.end.rows == job.end.rows if compare_rows else earlier.end == job.end
            if not same:
                raise _another_input(job)
        if self._is_converted:
            return  # its rows are checked as they are read back, which needs the lock
        if compare_rows:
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
            with (gzip.open if self._gzipped else open)(self._rows_path, "rb") as lines:
                for request in job.skip(earlier.done.rows):
                    written = json.loads(lines.readline())
                    del written[earlier.settings["output_key"]]
                    # A row that could not be read was written with no columns.
                    if written and written != json.loads(encode_rows([request.fields])):
                        raise _another_input(job)
        except InputError:
            raise
        except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError):
            raise _changed(self._rows_path) from None
        if job.position.rows != earlier.done.rows:
            raise _another_input(job)

    def write(self, job: Job, batches: Iterable[list[Scored]], model: Model) -> None:
        settings = settings_of(job, model)
        record = self._earlier or Record.begin(settings, job.end)
        if self._earlier is not None:
            record.require(settings)
            logger.info("%s rows were done by an earlier run", f"{record.done.rows:,}")
        with self._explaining_failure(), self._open_rows() as file:
            if self._is_converted:
                if (reopened := self._read_back(file, record, job)) is None:
                    return
                record = reopened
            elif self._csv and record.finished and self.path.exists():
                self._check_converted(record)
            # What follows the rows of a finished job was put there by someone else.
            added_to = record.finished and file.seek(0, os.SEEK_END) > record.size
            if added_to or _checksum(file, record.size) != record.checksum:
                raise _changed(self._rows_path)
            if record.is_closed and not self._converts:
                return
            # A pipe may have ended early, so even a finished job may get more rows.
            record = replace(record, end=job.end, finished=False)
            record.save(self._record_path)
            file.truncate(record.size)
            try:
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


def _another_input(job: Job) -> InputError:
    return InputError(
        f"cannot resume: {job.source.name} is not the input of the earlier run; "
        f"give that one, or {START_AGAIN}"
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
