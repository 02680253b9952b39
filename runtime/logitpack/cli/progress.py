"""What a command says on standard error while it works, and when it is done."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from logitpack.jobs.job import Job
    from logitpack.jobs.task import Scored
    from logitpack.model import Model

_LOG_EVERY = 60  # seconds between lines, where there is no terminal for a bar

logger = logging.getLogger("logitpack")


def run_with_progress(job: Job, model: Model) -> Iterator[list[Scored]]:
    """Yield the job's batches. The bar is hidden between them, so that the caller can print."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    on_terminal = console.is_terminal
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "rows",
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=600,
    )
    total = None if job.end is None else job.end.rows
    task = bar.add_task("", total=total, completed=job.position.rows)
    done: float = job.position.rows
    shown = time.monotonic()

    def advance(rows: float) -> None:
        nonlocal done, shown
        done += rows
        if time.monotonic() - shown >= (0.1 if on_terminal else _LOG_EVERY):
            shown = time.monotonic()
            bar.update(task, completed=done)
            if not on_terminal:
                logger.info(f"{done:,.0f}{'' if total is None else f' of {total:,}'} rows")

    batches = job.run(model, advance)
    while True:
        with bar if on_terminal else nullcontext():
            batch = next(batches, None)
        if batch is None:
            return
        done = job.position.rows
        yield batch


@contextmanager
def summarising(job: Job, model: Model) -> Iterator[None]:
    """Print the warnings and the summary of a job that ends without an error."""
    started = time.monotonic()
    yield
    counts = job.counts
    if not job.position.rows:
        logger.warning("warning: %s has no rows", job.source.name)
    if counts.truncated:
        logger.warning(
            f"warning: {_counted(counts.truncated, 'request')} lost the start of the context, "
            f"to fit {model.max_length:,} tokens (--max-length)"
        )
    if counts.skipped:
        logger.warning(f"warning: skipped {_counted(counts.skipped, 'row')}; {counts.first_fault}")
    summarise(model, counts.requests, time.monotonic() - started)


def summarise(model: Model, requests: int, seconds: float) -> None:
    stats = model.stats
    logger.info(
        f"{_counted(requests, 'request')}, {stats.tokens_requested:,} tokens asked, "
        f"{stats.tokens_computed:,} computed; {seconds:.1f} s, "
        f"{stats.tokens_computed / seconds:,.0f} computed tokens/s on the {model.backend} back end"
    )


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
