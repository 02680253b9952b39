"""Lets a caller end its own call between forwards, long before any result is due."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_watcher: ContextVar[Callable[[], None]] = ContextVar("watcher", default=lambda: None)


@contextmanager
def watched(watcher: Callable[[], None]) -> Iterator[None]:
    """Calls made within it, on this thread, run `watcher` often. It ends them by raising."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def check_in() -> None:
    _watcher.get()()
