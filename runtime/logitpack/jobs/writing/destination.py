"""Where a job's rows go: a file that can be resumed, a device or standard output."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from logitpack.errors import InputError
from logitpack.jobs.job import Job
from logitpack.jobs.reading.source import Source
from logitpack.jobs.rows import Request
from logitpack.jobs.task import Scored, Task
from logitpack.jobs.writing.csv import write_csv
from logitpack.jobs.writing.jsonl import write_stream
from logitpack.jobs.writing.output import OutputFile

if TYPE_CHECKING:
    from logitpack.model import Model


class Destination:
    """A file's name decides its format. A stream gets JSON Lines, unless `streams_csv` is set."""

    def __init__(
        self,
        path: Path | None,
        source: Source,
        *,
        resume: bool = False,
        overwrite: bool = False,
        streams_csv: bool = False,
    ) -> None:
        if resume and overwrite:
            raise InputError("pass --resume or --overwrite, not both")
        self._path = path = None if str(path) == "-" else path
        self._is_csv = streams_csv if path is None else path.name.lower().endswith(".csv")
        self.file = None
        if path is not None and not (path.is_fifo() or path.is_char_device()):
            self.file = OutputFile(path, source, resume=resume, overwrite=overwrite)
        elif resume:
            raise InputError("--resume needs a file to go on with; name it with -o")

    def start(self, source: Source, task: Task) -> Job:
        """The job, past any rows that an earlier run wrote."""

        def clash(request: Request) -> str | None:
            for name in request.fields:
                if name == task.key or (self._is_csv and task.adds_csv_column(name)):
                    return task.clash(name)
            return None

        job = Job(source, task, clash)
        if self.file is not None:
            self.file.catch_up(job)
        return job

    def write(self, job: Job, batches: Iterable[list[Scored]], model: Model) -> None:
        if self.file is not None:
            self.file.write(job, batches, model)
            return
        with self._path.open("wb") if self._path else nullcontext(sys.stdout.buffer) as stream:
            if not self._is_csv:
                write_stream(stream, batches, job.task, model)
                return
            with tempfile.TemporaryFile() as lines:
                write_stream(lines, batches, job.task, model)
                write_csv(stream, lines, job.task)
