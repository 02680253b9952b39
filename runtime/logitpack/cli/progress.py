"""What a command says on standard error while it works, and when it is done."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self

_LOG_EVERY = 60  # seconds between lines, where there is no terminal for a bar

logger = logging.getLogger("logitpack")


class Progress:
    """One bar for a whole job. The time left is estimated from the mean speed of this run."""

    def __init__(self, total: int | None, done: int = 0, unit: str = "rows") -> None:
        from rich.console import Console
        from rich.progress import BarColumn, TimeElapsedColumn
        from rich.progress import Progress as Bar

        self._total, self._unit, self._earlier, self._done = total, unit, done, float(done)
        self._started = self._shown = time.monotonic()
        console = Console(stderr=True)
        columns = BarColumn(), TimeElapsedColumn(), "{task.description}"
        self._bar = Bar(*columns, console=console, transient=True, redirect_stdout=False)
        self._bar.disable = not console.is_terminal
        self._task = self._bar.add_task(self._describe(), total=total, completed=done)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        self.__exit__()
        yield
        self._bar.start()

    def advance(self, count: float) -> None:
        self._done += count
        if time.monotonic() - self._shown >= (_LOG_EVERY if self._bar.disable else 0.1):
            self._shown = time.monotonic()
            self._bar.update(self._task, completed=self._done, description=self._describe())
            if self._bar.disable:
                logger.info(self._describe())

    def _describe(self) -> str:
        if self._total is None:
            return f"{self._done:,.0f} {self._unit}"
        text = f"{self._done:,.0f} of {self._total:,} {self._unit}"
        if self._done <= self._earlier:
            return text
        each = (time.monotonic() - self._started) / (self._done - self._earlier)
        return f"{text}, {timedelta(seconds=round(each * max(self._total - self._done, 0)))} left"


def summarise(backend: str, requests: int, asked: int, computed: int, seconds: float) -> None:
    logger.info(
        f"{counted(requests, 'request')}, {asked:,} tokens asked, {computed:,} computed; "
        f"{seconds:.1f} s, {computed / seconds:,.0f} computed tokens/s on the {backend} back end"
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
