"""Runs a job for a command that works on a file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import logitpack
from logitpack.cli.options import LoadKeywords
from logitpack.cli.progress import run_with_progress, summarising

if TYPE_CHECKING:
    from logitpack.jobs.job import Job
    from logitpack.jobs.reading.source import Source
    from logitpack.jobs.task import Task
    from logitpack.jobs.writing.destination import Destination
    from logitpack.model import Model


@contextmanager
def loaded(job: Job, name: str, load_options: LoadKeywords) -> Iterator[Model]:
    """The model for a job. The job's summary is printed at the end, unless it fails."""
    with logitpack.load(name, **load_options) as model:
        job.fit_to(model)
        with summarising(job, model):
            yield model


def run_job(
    task: Task, source: Source, destination: Destination, name: str, load_options: LoadKeywords
) -> None:
    """Check the rows, load the model, and write each row with what the task adds to it."""
    job = destination.start(source, task)
    with loaded(job, name, load_options) as model:
        destination.write(job, run_with_progress(job, model), model)
