"""Where scored rows go: a stream, or a file that a later run can take up after a kill."""

from __future__ import annotations

import errno
import fcntl
import gzip
import logging
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import pyarrow as pa

from logitpack.errors import Error, InputError
from logitpack.jobs.job import Job
from logitpack.jobs.reading.source import Source
from logitpack.jobs.reports import Report
from logitpack.jobs.scoring import RowError, Scored
from logitpack.jobs.writing.jsonl import encode_rows
from logitpack.jobs.writing.parquet import write_parquet
from logitpack.jobs.writing.record import START_AGAIN, Record, replacing

if TYPE_CHECKING:
    from logitpack.model import Model

Batches = Iterable[list[Scored]]
_NOT_WRITTEN = (".csv", ".tsv", ".xlsx", ".arrow", ".parquet.gz", ".zst", ".xz", ".bz2", ".zip")
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

logger = logging.getLogger("logitpack")


def check_target(path: Path, source: Source, *, may_exist: bool, remedy: str) -> None:
    """Refuse an output that cannot or must not be written, before any work is done for it."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file in it")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device; name an ordinary file")
    if not os.access(path.parent, os.W_OK):
        reason = "is not writable" if path.parent.is_dir() else "does not exist"
        raise InputError(f"cannot write {path}: the folder {path.parent} {reason}")
    if source.reads(path):
        raise InputError(f"{path} is the input; name another file for the output")
    if path.exists() and not may_exist:
        raise InputError(f"{path} already exists; {remedy}")


def write_stream(stream: IO[bytes], batches: Batches, report: Report, model: Model) -> None:
    for batch in batches:
        stream.write(_encode(batch, report, model))
        stream.flush()


def _encode(batch: list[Scored], report: Report, model: Model) -> bytes:
    return encode_rows(
        scored.request.fields | {report.key: report.describe(scored, model.tokenizer)}
        for scored in batch
    )


class OutputFile:
    """Each batch is appended and synced before the record counts it. So whenever a run dies, the
    record describes a whole prefix of the file, and the next run cuts off whatever follows.
    """

    def __init__(self, path: Path, source: Source, *, resume: bool, overwrite: bool) -> None:
        name = path.name.lower()
        if name.endswith(_NOT_WRITTEN) or name.removesuffix(".gz").endswith(_NOT_WRITTEN):
            raise InputError(f"cannot write {path}: outputs are .jsonl, .jsonl.gz or .parquet")
        self.path = path
        self._gzipped = name.endswith(".gz")
        self._parquet = name.endswith((".parquet", ".pq"))
        self._rows_path = Path(f"{path}.partial") if self._parquet else path
        self._record_path = Path(f"{path}.resume")
        self._may_exist = resume or overwrite
        remedy = "pass --resume to go on with it, or --overwrite to replace it"
        for each in (path, self._rows_path):
            check_target(each, source, may_exist=self._may_exist, remedy=remedy)
        self._earlier = self._earlier_record() if resume else None

    def _earlier_record(self) -> Record | None:
        """None if there is nothing to keep, so that one command line can both start and resume."""
        if not any(each.exists() and each.stat().st_size for each in (self.path, self._rows_path)):
            return None
        return Record.load(self._record_path)

    def catch_up(self, job: Job) -> None:
        """Move `job` past the rows that are done, if it reads the same input as before."""
        if (earlier := self._earlier) is None:
            return
        changed = None not in (earlier.end, job.end) and earlier.end != job.end
        if changed or not job.skip_to(earlier.done) or (earlier.finished and job.has_more()):
            raise InputError(
                f"cannot resume: {job.source.name} is not the input of the earlier run; "
                f"give that one, or {START_AGAIN}"
            )

    def write(self, job: Job, batches: Batches, report: Report, model: Model) -> None:
        settings = _settings(job, report, model)
        if self._earlier is not None:
            self._earlier.require(settings)
            logger.info("%s rows were done by an earlier run", f"{self._earlier.done.rows:,}")
        record = replace(self._earlier or Record(settings, job.end), end=job.end)
        if self._parquet and record.finished and self.path.exists():
            if _file_checksum(self.path) != record.parquet_checksum:
                raise _changed(self.path)
            self._rows_path.unlink(missing_ok=True)
            return
        with self._explaining_failure(), self._open_rows(record) as file:
            try:
                for batch in batches:
                    record = self._append(file, _encode(batch, report, model), record, job)
            except RowError:
                replace(record, end=None).save(self._record_path)  # the row may now be mended
                raise
            if self._parquet:
                score = pa.field(report.key, report.arrow_type(job.scoring))
                with replacing(self.path) as target:
                    write_parquet(target, self._rows_path, score, job.source.parquet)
                record = replace(record, parquet_checksum=_file_checksum(self.path))
            replace(record, end=job.position, finished=True).save(self._record_path)
            if self._parquet:
                self._rows_path.unlink()

    @contextmanager
    def _open_rows(self, record: Record) -> Iterator[IO[bytes]]:
        """The file of rows, held against other runs and cut back to what `record` counts."""
        with self._rows_path.open("a+b" if self._may_exist else "x+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(f"another run is writing {self.path}; let it end first") from None
            except OSError:
                logger.info("%s cannot be locked; see that no other run writes it", self.path)
            # What follows the rows of a finished job was put there by someone else.
            added_to = record.finished and file.seek(0, os.SEEK_END) > record.size
            if added_to or _checksum(file, record.size) != record.checksum:
                raise _changed(self._rows_path)
            record.save(self._record_path)
            file.truncate(record.size)
            yield file

    def _append(self, file: IO[bytes], data: bytes, record: Record, job: Job) -> Record:
        if self._gzipped:
            data = gzip.compress(data, compresslevel=6, mtime=0)  # members join into one stream
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
        size, checksum = record.size + len(data), zlib.crc32(data, record.checksum)
        record = replace(record, done=job.position, size=size, checksum=checksum)
        record.save(self._record_path)
        return record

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


def _settings(job: Job, report: Report, model: Model) -> dict[str, Any]:
    """The fingerprint stands for the model's name, so a checkpoint may move. So may a job."""
    free = ("name", "adapter", "device")
    info = {key: value for key, value in model.info.items() if key not in free}
    scoring = asdict(job.scoring)
    del scoring["skip_invalid"]  # it is the way past a row that stopped the earlier run
    return (
        {"logitpack": version("logitpack"), "fingerprint": model.fingerprint()}
        | info
        | scoring
        | {"output_key": report.key, "tokens": report.tokens}
        | {f"{name}_column": value for name, value in asdict(job.source.columns).items()}
    )
