"""A job from start to end: its outputs, the check of its rows, and the loop over its batches."""

from __future__ import annotations

import errno
import json
import os
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Self

from logitpack.errors import Error, InputError
from logitpack.jobs import FORMATS, describe_output_suffixes, named_format
from logitpack.jobs.corpus import RECORDS, Corpus, Source, records_of
from logitpack.jobs.resume import Folder, Output, locked
from logitpack.jobs.rows import Columns, Example, Fields
from logitpack.jobs.shard import Position, Shard
from logitpack.jobs.tasks import Advance, RowError, Scored, Task
from logitpack.jobs.write import check_target, encode_in_pieces
from logitpack.options import SCORE_SETTINGS
from logitpack.text.cells import shorten
from logitpack.text.chat import parse_template_kwargs
from logitpack.threads import in_background, in_turn

if TYPE_CHECKING:
    from logitpack.model import Model

Show = Callable[[list[tuple[Scored, Fields]], "Model"], None]  # It gets each batch and its results.
Hook = Callable[[], AbstractContextManager[None]]
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NEVER_WRITTEN = (".zip", ".xls", ".xlsm")  # Other suffixes that name no format get JSON Lines.


class Job:
    """In its `with` block, no other job can write its outputs.

    Without `output`, rows go to standard output in `stdout_format`, or nowhere if that is None.
    """

    def __init__(
        self,
        task: Task,
        corpus: Corpus,
        output: str | None,
        stdout_format: str | None = None,
        *,
        resume: bool = False,
        overwrite: bool = False,
    ) -> None:
        if resume and overwrite:
            raise InputError("pass --resume or --overwrite, not both")
        self.task = task
        self._resume = resume
        self._overwrite = overwrite
        self.folder: Folder | None = None
        self._path = path = None if output is None or output == "-" else Path(output)
        self.sources = sources = corpus.sources(self._is_output)
        self.name = shorten(", ".join(corpus.names), 200) if len(sources) > 1 else sources[0].name
        statuses = [source.status for source in sources if source.status]
        self.inputs = {(status.st_dev, status.st_ino) for status in statuses}
        # For a folder or several files, a new name without a suffix means a folder of outputs.
        is_corpus = [source.name for source in sources] != [str(Path(corpus.names[0]))]
        is_corpus &= all(source.is_repeatable for source in sources)
        is_bare = path and not path.suffix and not path.exists()
        if path is None or path.is_fifo() or path.is_char_device():
            if resume:
                raise InputError("--resume needs a file to go on with; name it with -o")
            shard = Shard(sources, task, _format_of(path)[0] if path else stdout_format)
            self.outputs: list[Output | Stream] = [Stream(path, shard)]
        elif str(output).endswith("/") or path.is_dir() or (is_corpus and is_bare):
            path, first = Path(os.path.abspath(path)), Path(corpus.names[0])
            mode = (first.stat().st_mode & 0o777) | 0o700 if first.is_dir() else 0o777
            self.folder = Folder(path, mode)
            self.outputs = [self._in_folder(path, each) for each in sources]
            [(name, count)] = Counter(each.path for each in self.outputs).most_common(1)
            if count > 1:
                raise InputError(f"two inputs would both be written to {name}; rename one")
        else:
            format, compression = _format_of(path)
            self.outputs = [Output(path, Shard(sources, task, format), compression)]

    @property
    def files(self) -> list[Output]:
        return [each for each in self.outputs if isinstance(each, Output)]

    @property
    def shards(self) -> list[Shard]:
        return [each.shard for each in self.outputs]

    @property
    def num_rows(self) -> int | None:
        """It is None until every input has been read to its end."""
        ends = [shard.end for shard in self.shards if shard.end]
        return sum(end.rows for end in ends) if len(ends) == len(self.outputs) else None

    @property
    def num_skipped(self) -> int:
        return sum(shard.skipped for shard in self.shards)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(lambda: [each.copy.close() for each in self.sources if each.copy])
            files = self.files
            if self.folder:
                stack.enter_context(self.folder.held(files, self._overwrite))
            elif files:
                check_target(files[0].path, self.inputs, None)
                real = Path(os.path.realpath(files[0].path))
                stack.enter_context(locked(real.with_name(f".{real.name}.lock"), files[0].path))
            for file in files:
                file.claim(self.inputs, self._resume, self._overwrite)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    @property
    def first_fault(self) -> str:
        """The end of a message about skipped rows."""
        for shard in self.shards:
            if shard.first_fault:
                return f"; {shard.prefix if self.folder else ''}{shard.first_fault}"
        return ""

    def refuse_if_all_skipped(self) -> None:
        if self.num_rows and self.num_rows == self.num_skipped:
            raise InputError(f"every row is invalid, so nothing is left to score{self.first_fault}")

    def saved_results(self) -> Iterator[Fields]:
        """What each row of the finished files gained, whichever run wrote it."""
        for file in self.files:
            yield from (json.loads(line)[self.task.key] for line in file.lines())

    def _is_output(self, file: Path) -> bool:
        is_inside = self._path and not os.path.relpath(file, self._path).startswith("../")
        return bool(is_inside and records_of(file))

    def _in_folder(self, folder: Path, source: Source) -> Output:
        """An output has its input's name and format, except that plain text gives JSON Lines."""
        if not source.is_repeatable:
            raise InputError(f"{source.name} has no name for an output in {folder}; give -o a file")
        with source.opened(seekable=False):
            name, format = source.relative, str(source.format)
        compression = named_format(name)[1]
        is_written = FORMATS[format].writer is not None
        if compression and (FORMATS[format].is_binary or not is_written):
            name, compression = name.with_suffix(""), None
        if not is_written:
            name, format = Path(f"{name}.jsonl"), "jsonl"
        shard = Shard([source], self.task, format)
        return Output(folder / name, shard, compression, folder / RECORDS / name)


def _format_of(path: Path) -> tuple[str, str | None]:
    """The format and the compression of an output with this name."""
    format, compression = named_format(path)
    if format is None or FORMATS[format].writer is None:
        format = "jsonl"
    if (compression and FORMATS[format].is_binary) or path.suffix.lower() in _NEVER_WRITTEN:
        raise InputError(f"cannot write {path}: outputs are {describe_output_suffixes()}")
    return format, compression


@dataclass
class Stream:
    """Standard output, a pipe or a device. It has the methods of `Output`, and keeps no record."""

    path: Path | None
    shard: Shard
    record = None

    def check(self) -> None:
        if self.shard.is_repeatable:
            self.shard.check()

    def start(self, settings: dict[str, Any], models: list[Model]) -> bool:
        self._target = self.path.open("wb") if self.path else sys.stdout.buffer
        if not self.path and hasattr(self._target, "raw"):
            # A thread that waits on the shared buffer would hold its lock at exit.
            self._target = open(self._target.fileno(), "wb", closefd=False)  # noqa: SIM115
        is_direct = self.shard.format in ("jsonl", None)
        self._lines: IO[bytes] = self._target if is_direct else tempfile.TemporaryFile()  # noqa: SIM115
        self.shard.skipped = 0
        return True

    def kept_line(self, example: Example) -> None:
        return None

    def append(self, pieces: Iterable[bytes], done: Position, skipped: int) -> None:
        self._lines.writelines(pieces if self.shard.format else ())
        self._lines.flush()
        self.shard.skipped += skipped

    def allow_mending(self) -> None:
        pass

    def finish(self) -> None:
        if self._lines is not self._target:
            with self._lines:
                self.shard.convert(self._target, self._lines)
        self._target.flush()
        if self.path:
            self._target.close()


@dataclass
class _Batch:
    output: Output | Stream
    examples: list[Example]  # A batch without any ends its output.
    kept: list[bytes | None]  # A row may have a line from an earlier run that still holds.
    done: Position
    scored: list[Scored] = field(default_factory=list)
    error: RowError | None = None


class Summary(NamedTuple):
    # It counts "requests", those "truncated" at the start or "cut" at the end, "earlier" rows, and
    # tokens "asked" and "computed".
    counts: Counter[str]
    infos: list[dict[str, Any]]  # There is one for each model.
    tokenizer: Any = None


class Runner:
    """Scores batch after batch. Meanwhile the next is read and tokenised, and the last written."""

    def __init__(self, task: Task, columns: Columns, models: list[Model]) -> None:
        self.models = models
        self.model = models[0]
        self.task = task.for_model(*models)
        self._columns = columns
        self._counts = Counter[str]()

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What must stay the same, besides the input, for all rows of an output to be comparable.

        The fingerprint stands in for the name, so that a checkpoint may move. The back end, the
        degrees and the buckets change only rounding, so a job may go on with others.
        """
        settings: dict[str, Any] = {"job": None}  # Every task but scoring gives its name here.
        for prefix, model in zip(("", "other_"), self.models, strict=False):
            own = {"fingerprint": model.fingerprint()} | {n: model.info[n] for n in SCORE_SETTINGS}
            settings |= {prefix + name: value for name, value in own.items()}
        columns = asdict(self._columns)
        del columns["documents_only"]
        return settings | {
            **self.task.settings(),
            "output_key": self.task.key,
            "labels": columns.pop("labels"),
            "join": columns.pop("join"),
            "chat_template_kwargs": parse_template_kwargs(columns.pop("template_kwargs")),
            **{f"{name}_column": value for name, value in columns.items()},
        }

    def start(self, shards: list[Shard], folder: Folder | None) -> None:
        """Refuse what only the model shows, before anything is written."""
        for glued in filter(None, (shard.first_glued for shard in shards)):
            self.task.check_join(glued, self.model)
        if folder:
            folder.start(self.settings)

    def run(
        self,
        outputs: list[Output | Stream],
        advance: Advance,
        show: Show | None = None,
        while_writing: Hook = nullcontext,
    ) -> Summary:
        self._counts = Counter()
        before = self.model.stats
        batches = self._batches(outputs)
        scoring = in_turn(lambda: self._score(next(batches, None), advance), self._forget_prefixes)
        written: Future[None] | None = None
        # A job counts its truncated rows once, and it has checked every join itself.
        with warnings.catch_warnings(), closing(scoring):
            warnings.filterwarnings("ignore", ".*(lost the start|lack their leading space)")
            try:
                for batch in scoring:
                    if written:
                        written.result()
                    if batch.error:
                        batch.output.allow_mending()
                        raise batch.output.shard.with_remedy(batch.error)
                    written = in_background(self._write, batch, show, while_writing)
            except KeyboardInterrupt:
                if isinstance(outputs[0], Stream):  # Its reader may have stalled.
                    written = None
                raise
            finally:
                if written:
                    written.result()
        self._counts["asked"] = self.model.stats.tokens_requested - before.tokens_requested
        self._counts["computed"] = self.model.stats.tokens_computed - before.tokens_computed
        return Summary(self._counts, [model.info for model in self.models], self.model.tokenizer)

    def _forget_prefixes(self) -> None:
        """A cached prefix rounds differently, and a resumed job would not have it."""
        for model in self.models:
            model.reset_prefix_cache()

    def _batches(self, outputs: list[Output | Stream]) -> Iterator[_Batch]:
        for output in outputs:
            shard = output.shard
            shard.open(self.task)
            # Only a record needs the settings, whose fingerprint takes time to compute.
            settings = self.settings if isinstance(output, Output) else {}
            with _explaining_failure(output):
                has_more = output.start(settings, self.models)
            self._counts["earlier"] += output.record.done.rows if output.record else 0
            if has_more:
                for examples in self.task.batches(shard.examples):
                    kept = list(map(output.kept_line, examples))
                    yield _Batch(output, examples, kept, shard.position)
                if shard.end not in (None, shard.position):
                    raise InputError(f"{shard.name} changed while it was being scored; start again")
                yield _Batch(output, [], [], shard.position)
            shard.close()

    def _score(self, batch: _Batch | None, advance: Advance) -> _Batch | None:
        if batch is None:
            return None
        left: float = len(batch.examples)

        def advance_within(rows: float) -> None:
            nonlocal left
            advance(min(rows, left))
            left = max(left - rows, 0)

        new = [each for each, line in zip(batch.examples, batch.kept, strict=True) if line is None]
        try:
            batch.scored = self.task.run(self.model, new, advance_within)
        except RowError as error:
            batch.error = error
        advance(left)
        return batch

    def _write(self, batch: _Batch, show: Show | None, while_writing: Hook) -> None:
        output, shard, key = batch.output, batch.output.shard, self.task.key
        faults = [each.example.complaint for each in batch.scored if each.example.fault is not None]
        if faults and not shard.first_fault:
            shard.first_fault = faults[0]
        scores = [score for each in batch.scored for score in each.scores]
        truncated = sum(getattr(score, "truncated", False) for score in scores)
        cut = sum(getattr(score, "is_cut", False) for score in scores)
        self._counts.update(requests=len(scores), truncated=truncated, cut=cut)
        new = (self.task.result(each, self.model) for each in batch.scored)
        if show and batch.scored:
            shown = list(zip(batch.scored, new, strict=True))
            with while_writing():
                show(shown, self.model)
            new = (result for _, result in shown)

        def pieces() -> Iterator[bytes]:
            for example, line in zip(batch.examples, batch.kept, strict=True):
                yield from [line] if line else encode_in_pieces(example.fields, key, next(new))

        with _explaining_failure(output), while_writing():
            if batch.examples:
                output.append(pieces(), batch.done, len(faults))
            else:
                output.finish()
                shard.end = batch.done


@contextmanager
def _explaining_failure(output: Output | Stream) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _OUT_OF_ROOM or isinstance(output, Stream):
            raise
        raise Error(
            f"cannot write {output.path}: {os.strerror(error.errno)}; "
            "make room, then run the same command with --resume"
        ) from error
