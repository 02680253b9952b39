"""Outputs that a later run can take up after a kill, and the records that let it.

The record of OUT is the JSON file `OUT.resume`. In a folder of outputs, records and working files
are under `.logitpack/`. Format 1 has these fields:

    version           The format. It also stands for the rules by which rows were scored, so raise
                      it when a default changes a result.
    settings          What must not change between runs, as `Runner.settings` lists it.
    end               The whole input, as its number of `rows` and a SHA-256 `digest` of them. It is
                      null for a pipe, and once a bad row has stopped the job and may be mended.
    done              The rows that have been written, in the same form.
    size, checksum    The number of bytes that were written for those rows, and their CRC-32.
    finished          Whether the output is complete.
    parquet_checksum  The CRC-32 of a file that was made from the rows at the end, in any format.

Format 2 adds these:

    earlier_rows      How many rows of a job in format 1 wait in `OUT.resume.rows`, to be copied
                      back or scored again. `_Migration` says which rules have changed.
    skipped           How many of the rows that are done have an error.
    input_checksum    A CRC-32 of the input's bytes and of the flags that say how to read it. While
                      it holds, a finished input is not parsed again.
    in_place          Whether the output is JSON Lines that grows in place. Format 1 wrote those
                      under names such as `.json` too, and such a job goes on so.

The fingerprint in the settings of format 1 covers the tokenizer as the `tokenizers` library
describes it. That of format 2 covers the vocabulary, the merges, the chat template and the ids of
some probe texts, so no job could be resumed if a probe changed.
"""

from __future__ import annotations

import gzip
import json
import logging
import math
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from filelock import FileLock, Timeout

from logitpack.errors import Error, InputError
from logitpack.jobs import FORMATS, arrow
from logitpack.jobs.corpus import RECORDS, records_of, save_dataset_info
from logitpack.jobs.read import unpack
from logitpack.jobs.rows import Example, Fields, Row
from logitpack.jobs.shard import Position, Shard
from logitpack.jobs.tasks.pooling import Embedding
from logitpack.jobs.write import check_target, compressing, create, encode_row, replacing
from logitpack.text.chat import Chat

if TYPE_CHECKING:
    from logitpack.model import Model

_VERSION = 2
_REMEDY = "pass --resume to go on with it, or --overwrite to replace it"
_START_AGAIN = "pass --overwrite in place of --resume to start again"
_LONGEST_DEFAULT = 8192  # In format 1, `max_length` was at most this by default.
# A job in format 1 could not have had these flags, and may need one in order to go on.
_NEW_SETTINGS = ("join", "no_add_eos", "chat_template_kwargs")

logger = logging.getLogger("logitpack")


@dataclass(frozen=True)
class Record:
    settings: dict[str, Any]
    end: Position | None
    done: Position = field(default_factory=Position)
    size: int = 0
    checksum: int = 0
    finished: bool = False
    parquet_checksum: int | None = None
    earlier_rows: int = 0
    skipped: int = 0
    input_checksum: int | None = None
    in_place: bool = False
    version: int = _VERSION

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            format = stored["version"]
            if format in (1, _VERSION):
                stored["settings"] = dict(stored["settings"])
                stored["end"] = stored["end"] and Position(**stored["end"])
                stored["done"] = Position(**stored["done"])
                if format == 1:
                    stored["in_place"] = not path.stem.lower().endswith((".csv", ".parquet", ".pq"))
                return cls(**stored)
        except FileNotFoundError:
            raise InputError(f"there is no {path} to resume from; {_START_AGAIN}") from None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise InputError(f"{path} is damaged; {_START_AGAIN}") from None
        raise InputError(
            f"{path} has format {format}, and this logitpack reads up to {_VERSION}; "
            f"use the release that wrote it, or {_START_AGAIN}"
        )

    @property
    def is_closed(self) -> bool:
        """Whether the job read a whole file, which unlike a pipe cannot have ended early.

        Release 0.1.0 recorded the end of a pipe as it did a file's, so its jobs are never closed.
        """
        return self.finished and self.end is not None and "release" in self.settings

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(json.dumps(asdict(self), indent=1).encode())

    def require(
        self, settings: dict[str, Any], remedy: str = _START_AGAIN, refusal: str = "cannot resume"
    ) -> None:
        """A setting that a record lacks was off, so a new one must default to a false value."""
        for name, now in json.loads(json.dumps(settings)).items():  # JSON has no tuples.
            before = self.settings.get(name)
            # Labels get a space by default, so for them an empty join is not the same as none.
            if before != now and (before or now or (name == "join" and settings.get("labels"))):
                change = "the model or tokenizer files are not those of the earlier run"
                if settings.get(name.replace("fingerprint", "quantization")) == "int4":
                    change += ", or that run's release rounded int4 differently"
                if not name.endswith("fingerprint"):
                    if name == "job":
                        before, now = before or "score", now or "score"
                    change = f"{name} was {before!r} in the earlier run, and is now {now!r}"
                raise InputError(f"{refusal}: {change}; go back to that, or {remedy}")


class Output:
    """Each batch is appended and synced before the record counts it. So whenever a run dies, the
    record describes a whole prefix of the rows, and the next run cuts off whatever follows.

    A single .jsonl or .jsonl.gz file grows in place. Others are made at the end, from `rows_path`.
    """

    def __init__(
        self, path: Path, shard: Shard, compression: str | None, stem: Path | None = None
    ) -> None:
        """The names of the record and of other working files start with `stem`, or else `path`."""
        self.path = path
        self.shard = shard
        self._compression = compression
        self._stem = stem
        self.record_path = Path(f"{stem or path}.resume")
        self._aside_path = Path(f"{stem or path}.resume.rows")  # See `_Migration`.
        self.record: Record | None = None
        self._stamp: tuple[int, int, int] | None = None
        self._kept: Iterator[bytes] = iter(())

    @property
    def _converts(self) -> bool:
        """Whether rows are collected in a working file, from which the output is made."""
        is_plain = self.shard.format == "jsonl" and self._compression in (None, "gzip")
        return self._stem is not None or not is_plain

    @property
    def rows_path(self) -> Path:
        return Path(f"{self._stem or self.path}.partial") if self._converts else self.path

    @property
    def _can_read_back(self) -> bool:
        """Whether the finished file gives back each result as it was."""
        return self.shard.format in ("jsonl", "json") or FORMATS[str(self.shard.format)].is_arrow

    @property
    def _is_converted(self) -> bool:
        """Whether the rows are only in the finished file."""
        finished = self.record is not None and self.record.finished and self.path.exists()
        return self._converts and finished and (self._can_read_back or not _stamp(self.rows_path))

    def claim(self, inputs: set[tuple[int, int]], resume: bool, overwrite: bool) -> None:
        """Refuse what must not be written, and find the earlier run. The caller holds the lock."""
        own_record = Path(os.path.abspath(self.record_path))
        if self.path.exists() and any(each != own_record for each in records_of(self.path)):
            raise InputError(f"{self.path} is another job's output; remove it, or name another")
        for path in (self.path, self.rows_path):
            if self._stem is None or path.exists():
                check_target(path, inputs, None if resume or overwrite else _REMEDY)
        self._stamp = _stamp(self.path)
        if resume:
            self._load()

    def _load(self) -> None:
        """With nothing to keep there is no earlier run, so one command both starts and resumes."""
        self._stamp = _stamp(self.path)
        if self._stamp and self._converts and Record.load(self.record_path).in_place:
            self.shard.format = "jsonl"
            self._compression = "gzip" if self._compression == "gzip" else None
        has_rows = any(map(_stamp, (self.path, self.rows_path, self._aside_path)))
        self.record = Record.load(self.record_path) if has_rows else None

    def check(self) -> None:
        """Read the input through, unless it is done, and compare it with the earlier run's."""
        shard, record = self.shard, self.record
        if not shard.is_repeatable:
            return
        checksums = [_checksum(source.path) for source in shard.sources if source.path]
        shard.checksum = zlib.crc32(repr((checksums, shard.sources[0].dialect)).encode())
        if record and record.is_closed and record.input_checksum == shard.checksum and self._stamp:
            shard.end, shard.skipped = record.end, record.skipped
            return
        shard.check()
        if not record or not record.end or not shard.end or record.end == shard.end:
            return
        if not (record.end.rows == shard.end.rows and self._compares_rows(record)):
            # The digest also differs if a row is now refused, and no lines are left to compare.
            is_unclear = record.version < _VERSION and self._is_converted
            raise self._outdated() if is_unclear else self._another_input()

    def start(self, settings: dict[str, Any], models: list[Model]) -> bool:
        """Move the shard past the rows that are done. Return whether there is more to write."""
        if self._stem is not None:  # The folder may have been emptied since, or a worker have died.
            self._stem.parent.mkdir(parents=True, exist_ok=True)
            self._load()
        self._refuse_other_writer()
        old = self.record
        if old is None:
            self.record = Record({"release": version("logitpack")} | settings, None)
        elif old.version == _VERSION:
            old.require(settings)
            self._check_unchanged(old)
            self.record = old
        else:
            migration = _Migration(old.settings, settings, models, self.shard)
            old = replace(old, settings=migration.settings)
            old.require(settings)
            self._check_unchanged(old)
            self.record = old = self._migrated(old, migration)
        if old and not self._skip_done(old):
            self._finish(replace(self.record, version=_VERSION))
            return False
        # A pipe may have ended early, so even a finished job may get more rows.
        record = replace(self.record, end=self.shard.end, finished=False)
        self._save(replace(record, version=_VERSION, in_place=not self._converts))
        if not self._converts and not self.path.exists():
            self.path.touch(self.shard.mode)
        elif self._converts and not record.size:
            create(self.rows_path, self.path, self.shard.mode)
        os.truncate(self.rows_path, record.size)
        if record.done.rows < record.earlier_rows and self._aside_path.exists():
            self._kept = islice(_lines(self._aside_path), record.done.rows, None)
        self._stamp = _stamp(self.path)
        return True

    def kept_line(self, example: Example) -> bytes | None:
        """The line that a migration set aside for the next row, if it still holds."""
        line = next(self._kept, None)
        return line if line and self._result_in(line, example) is not None else None

    def append(self, pieces: Iterable[bytes], done: Position, skipped: int) -> None:
        assert self.record is not None
        size, checksum = self.record.size, self.record.checksum
        pieces = _gzip_member(pieces) if self._compression and not self._converts else pieces
        with self.rows_path.open("ab") as file:
            for piece in pieces:
                file.write(piece)
                size += len(piece)
                checksum = zlib.crc32(piece, checksum)
            file.flush()
            os.fsync(file.fileno())
        skipped += self.record.skipped
        self._save(replace(self.record, done=done, size=size, checksum=checksum, skipped=skipped))

    def allow_mending(self) -> None:
        """A bad row has stopped the job, so the rows that are not done may change."""
        assert self.record is not None
        self._save(replace(self.record, end=None))

    def finish(self) -> None:
        assert self.record is not None
        record = replace(self.record, finished=True)
        self._kept = iter(())
        if self._converts:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path, self.shard.mode) as file, self.rows_path.open("rb") as lines:
                try:
                    with compressing(file, self._compression) as target:
                        self.shard.convert(target, lines)
                except InputError as error:
                    raise InputError(f"{error}; the scored rows are in {self.rows_path}") from None
                self._refuse_other_writer()
            record = replace(record, parquet_checksum=_checksum(self.path))
        self._finish(record)

    def lines(self) -> Iterator[bytes]:
        """The rows that are done, as JSON Lines."""
        assert self.record is not None
        if not self._is_converted or not self._can_read_back:
            yield from islice(_lines(self.rows_path), self.record.done.rows)
        elif self.shard.format not in ("jsonl", "json"):
            with self.path.open("rb") as file:
                for batch in arrow.read_batches(file, str(self.shard.format)):
                    yield from map(encode_row, arrow.to_fields(batch))
        else:
            yield from (line.rstrip(b",\n") for line in _lines(self.path) if line[:1] == b"{")

    def _save(self, record: Record) -> None:
        record.save(self.record_path)
        self.record = record

    def _finish(self, record: Record) -> None:
        end = record.done if self.shard.end or record.end else None
        self._save(replace(record, end=end, input_checksum=self.shard.checksum))
        self.shard.end, self.shard.skipped = record.done, record.skipped
        if record.earlier_rows <= record.done.rows:
            self._aside_path.unlink(missing_ok=True)
        # A table cannot be read back, so its rows stay for the totals, or if a pipe may bring more.
        if self._converts and (self._can_read_back or (end and not self.shard.task.has_totals)):
            self.rows_path.unlink(missing_ok=True)

    def _check_unchanged(self, record: Record) -> None:
        if self._converts and record.finished and self.path.exists():
            if _checksum(self.path) != record.parquet_checksum:
                raise self._changed(self.path)
            if self._is_converted and (self._can_read_back or not self.shard.task.has_totals):
                return
        size = self.rows_path.stat().st_size if self.rows_path.exists() else 0
        # What follows the rows of a finished job was put there by someone else.
        if size < record.size or (record.finished and size > record.size):
            raise self._changed(self.rows_path)
        if record.size and _checksum(self.rows_path, record.size) != record.checksum:
            raise self._changed(self.rows_path)

    def _migrated(self, old: Record, migration: _Migration) -> Record:
        """The old record if all its rows hold. If not, a new one that keeps those that do."""
        if not self._is_converted:
            stale = sum(map(migration.is_stale, self.lines()))
        elif self.shard.is_repeatable:
            examples = self.shard.sources[0].examples()
            stale = old.done.rows if any(map(migration.has_changed, examples)) else 0
        elif not self._can_read_back or any(map(migration.is_stale, self.lines())):
            raise self._outdated()
        else:
            stale = 0
        if not stale:
            return old
        logger.warning(
            f"scoring {stale:,} of the {old.done.rows:,} rows of the earlier run again, since this "
            "release has changed a rule that they used; CHANGELOG.md lists the changes"
        )
        kept = 0 if self._is_converted else old.done.rows
        if kept:
            with replacing(self._aside_path, self.rows_path.stat().st_mode & 0o666) as file:
                file.writelines(map(migration.without_stale_result, self.lines()))
        settings = old.settings | {"release": version("logitpack")}
        record = Record(settings, self.shard.end, earlier_rows=kept)
        self._save(record)
        return record

    def _compares_rows(self, record: Record) -> bool:
        """Whether to compare the rows themselves with the earlier run's, in place of their digest.

        The digest covers the words of a row's fault, which another release may have changed.
        """
        release = record.settings.get("release")
        is_ours = record.version == _VERSION and release == version("logitpack")
        return not is_ours and self.shard.task.skip_invalid and not self._is_converted

    def _skip_done(self, record: Record) -> bool:
        """Return whether there is more to write."""
        shard = self.shard
        is_whole = record.finished and self.path.exists()
        if is_whole and shard.end == record.done:
            return False
        done = islice(shard.examples, record.done.rows)
        is_same = False
        if self._compares_rows(record):
            for example, line in zip(done, self.lines(), strict=False):
                self._result_in(line, example)
            is_same = shard.position.rows == record.done.rows
        elif self._is_converted and self._can_read_back and not record.is_closed:
            self._read_back(done, record)
        for _ in done:
            pass
        self.record = replace(self.record or record, done=shard.position)
        is_same = is_same or shard.position == record.done
        has_more = shard.has_more()
        is_closed = record.is_closed or (self._is_converted and not self._can_read_back)
        if not is_same or (has_more and is_closed):
            if self._is_converted:
                self.rows_path.unlink(missing_ok=True)
            raise self._another_input()
        return has_more or not is_whole

    def _read_back(self, done: Iterator[Example], record: Record) -> None:
        """Make the file of rows again from the finished file, in case more rows follow."""
        key = self.shard.task.key
        create(self.rows_path, self.path, self.shard.mode)
        with self.rows_path.open("wb") as file:
            for example, line in zip(done, self.lines(), strict=False):
                file.write(encode_row(example.fields | {key: json.loads(line)[key]}))
            file.flush()
            os.fsync(file.fileno())
        size, checksum = self.rows_path.stat().st_size, _checksum(self.rows_path)
        self.record = replace(record, size=size, checksum=checksum)

    def _result_in(self, line: bytes, example: Example) -> Fields | None:
        """The result in a line of the output, whose other columns must be those of `example`."""
        written = json.loads(line)
        result: Fields | None = written.pop(self.shard.task.key)
        # A row that could not be read was written with no columns.
        if written and written != json.loads(encode_row(example.fields)):
            raise self._another_input()
        return result

    def _refuse_other_writer(self) -> None:
        if _stamp(self.path) != self._stamp:
            raise Error(
                f"something else wrote {self.path} during this run; "
                "move it away, then run the same command with --resume"
            )

    @property
    def _start_again(self) -> str:
        files = " and ".join(str(each) for each in (self.path, self.rows_path) if each.exists())
        return f"remove {files} to score that input again" if self._stem else _START_AGAIN

    def _another_input(self) -> InputError:
        return InputError(
            f"cannot resume: {self.shard.name} is not the input of the earlier run; "
            f"give that one, or {self._start_again}"
        )

    def _outdated(self) -> InputError:
        return InputError(
            f"cannot resume: an earlier release finished {self.path}, from another input or under "
            f"rules that have changed; keep it as it is, or {_START_AGAIN}"
        )

    def _changed(self, path: Path) -> InputError:
        return InputError(f"cannot resume: {path} has changed; {self._start_again}")


@dataclass(frozen=True)
class Folder:
    """A folder of outputs, all of which have the settings of one job."""

    path: Path
    mode: int  # A folder that is new gets these permissions.

    @contextmanager
    def held(self, outputs: list[Output], overwrite: bool) -> Iterator[None]:
        """Nothing is replaced until a model has loaded, so the outputs to replace are listed."""
        records = self.path / RECORDS
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; name a folder, or leave out the slash")
        made = [each for each in (records, self.path) if not each.exists()]
        self.path.mkdir(self.mode, parents=True, exist_ok=True)
        records.mkdir(exist_ok=True)
        try:
            with locked(records / "lock", self.path):
                names = [str(each.path.relative_to(self.path)) for each in outputs if overwrite]
                (records / "replaced").write_text(json.dumps(names))
                try:
                    yield
                    for target, output in {each.path.parent: each for each in outputs}.items():
                        source = output.shard.sources[0].folder
                        settings = Record.load(output.record_path).settings
                        save_dataset_info(source, target, settings, has_splits=target != self.path)
                finally:
                    (records / "replaced").unlink()
                    (records / "start.lock").unlink(missing_ok=True)
        finally:
            for folder in made:
                with suppress(OSError):  # It stays if anything was written.
                    folder.rmdir()

    def refuse_repeats(self, outputs: list[Output]) -> None:
        """An output's name depends on the other inputs, so a finished input may get a new one."""
        own = {each.record_path for each in outputs}
        new = {each.shard.checksum: each.shard for each in outputs if each.record is None}
        for path, name in self._records():
            record = None if path in own else Record.load(path)
            if record and record.done.rows and record.input_checksum in new:
                raise InputError(
                    f"{new[record.input_checksum].name} has been scored into {self.path / name}, "
                    "and would now get a second output; name the inputs as before, or remove it"
                )

    def _records(self) -> Iterator[tuple[Path, str]]:
        """The record and the name of each output that has rows."""
        for path in (self.path / RECORDS).rglob("*.resume"):
            name = str(path.relative_to(self.path / RECORDS).with_suffix(""))
            if _stamp(self.path / name) or _stamp(path.with_suffix(".partial")):
                yield path, name

    def start(self, settings: dict[str, Any]) -> None:
        """Each process that has loaded the model calls it before it writes."""
        records = self.path / RECORDS
        with FileLock(records / "start.lock"):
            replaced = set(json.loads((records / "replaced").read_bytes()))
            for path, name in self._records():
                if name not in replaced:
                    remedy = f"replace or remove every output in {self.path}, such as {name}"
                    Record.load(path).require(settings, remedy, "cannot add to that folder")
            for name in replaced:
                # An empty file keeps its links and permissions, and none of the old job's rows.
                with suppress(FileNotFoundError):
                    os.truncate(self.path / name, 0)
                (records / f"{name}.partial").unlink(missing_ok=True)
                (records / f"{name}.resume").unlink(missing_ok=True)
            with replacing(records / "replaced") as file:
                file.write(b"[]")


class _Migration:
    """Takes up a job in format 1, some of whose rows followed rules that have since changed.

    The job's lines are first set aside, without the results that no longer hold. The job then
    starts from its first row, copies back each line that still has a result, and scores the others.
    `settings` are the recorded ones in today's form, which must match like any others.
    """

    def __init__(
        self, recorded: dict[str, Any], settings: dict[str, Any], models: list[Model], shard: Shard
    ) -> None:
        model = models[0]
        self._source = shard.sources[0]
        self._key = shard.task.key
        self._all_changed = settings["job"] == "surprisal"
        for name, each in zip(("fingerprint", "other_fingerprint"), models, strict=False):
            if recorded.get(name) == each._fingerprint_in_format_1():
                recorded = recorded | {name: settings[name]}
        if isinstance(shard.task, Embedding):
            recorded, is_same = upgraded_embedding(shard.task, recorded, model)
            self._all_changed = not is_same
        recorded = recorded | {name: settings.get(name) for name in _NEW_SETTINGS}
        # A file of choices whose context was left unnamed is now refused until it is named.
        if recorded.get("choices_column") and not recorded.get("context_column"):
            self._all_changed |= settings["context_column"] is not None
            recorded["context_column"] = settings["context_column"]
        # A row of up to this many tokens was not cut, or would be cut alike today.
        self._safe_length = math.inf if model.info["truncates"] else model.max_length
        default = min(model.info["model_limit"], _LONGEST_DEFAULT)
        for name in ("max_length", "other_max_length"):
            if recorded.get(name) == default < settings.get(name, 0):
                recorded[name], self._safe_length = settings[name], default
        tokenizer, start = model.tokenizer, model.info["start_token_id"]
        self._start_changed = (
            tokenizer is not None
            and not model.info["add_bos"]
            and start not in (tokenizer.bos_token_id, tokenizer.eos_token_id)
        )
        self.settings = recorded

    def has_changed(self, example: Example) -> bool:
        """Whether today's rules may give the row another result."""
        if example.fault is not None:
            return False
        contents = example.context, *example.targets
        columns = self._source.columns
        if self._all_changed or columns.labels or example.kind == "preference":
            return True
        if any(isinstance(each, Chat) for each in contents):
            return True
        if columns.join and not example.is_document:
            return True
        if self._start_changed and (not example.context or str(example.context).isspace()):
            return True
        # A token takes at least a byte, except for a few special ones.
        sizes = [len(str(each).encode()) for each in contents]
        return sizes[0] + max(sizes[1:]) + 4 > self._safe_length

    def without_stale_result(self, line: bytes) -> bytes:
        return encode_row(json.loads(line) | {self._key: None}) if self.is_stale(line) else line

    def is_stale(self, line: bytes) -> bool:
        """A row that was skipped, and would be skipped again, stays as it is."""
        fields = json.loads(line)
        was_skipped = fields.pop(self._key).get("error") is not None
        is_table = self._source.format in ("csv", "tsv", None)
        row = Row("", fields, origin="table" if is_table else "json")
        example = self._source.columns.parse(row)
        return not was_skipped if example.fault is not None else self.has_changed(example)


def upgraded_embedding(
    task: Embedding, recorded: dict[str, Any], model: Model
) -> tuple[dict[str, Any], bool]:
    """A record's settings in today's form, and whether its vectors are those of today.

    An earlier release recorded only how it pooled, as an object under "pooling". If it would
    not have recorded that for this task's options, the settings are left to be refused.
    """
    before, now = recorded.get("pooling"), task.resolved
    if not isinstance(before, dict):
        return recorded, True
    keys = ("mode", "normalize", "prompt", "as_chat")
    has_modules = model.info["pooling_from"] == "sentence-transformers"
    then, today = [before[key] for key in keys], [now[key] for key in keys]
    # That release followed only modules.json, and only if no pooling was chosen.
    plain = ["last" if task.pooling == "auto" else task.pooling, task.normalize, "", False]
    if then != (today if has_modules and task.pooling == "auto" else plain):
        return recorded, True
    had_eos = has_modules or "score" not in model.info["tasks"]
    longest = model.max_length
    limits = {min(each["max_tokens"] or longest, longest) for each in (before, now)}
    is_same = then == today and len(limits) == 1 and (had_eos or not now["add_eos"])
    return recorded | task.settings() | {"prompt_name": None}, is_same


@contextmanager
def locked(lock: Path, output: Path) -> Iterator[None]:
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise Error(f"another run is writing {output}; let it end first") from None
    with held:
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """A value that changes whenever the file is written. It is None for a missing or empty file."""
    if not path.exists() or not (status := path.stat()).st_size:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        # `unpack` reads ahead, and so would fail at a batch that a kill has cut short.
        is_gzip = file.peek(2).startswith(b"\x1f\x8b")
        yield from gzip.GzipFile(fileobj=file) if is_gzip else unpack(file)[1]


def _gzip_member(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """One batch, compressed by itself. Readers join a gzip file's members into one stream."""
    compressor = zlib.compressobj(6, wbits=31)
    yield from map(compressor.compress, pieces)
    yield compressor.flush()


def _checksum(path: Path, size: int | None = None) -> int:
    """The CRC-32 of a file, or of its first `size` bytes."""
    checksum = 0
    left = path.stat().st_size if size is None else size
    with path.open("rb") as file:
        while block := file.read(min(left, 1 << 20)):
            checksum = zlib.crc32(block, checksum)
            left -= len(block)
    return checksum
