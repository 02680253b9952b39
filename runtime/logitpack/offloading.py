"""Keeps long work off an event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
_SCALARS = {bool, float, int, type(None)}
_MOST_ON_LOOP = 4096  # characters, tokens or numbers: a few milliseconds of work


async def in_thread(work: Callable[[], T]) -> T:
    """Each piece of work gets a thread of its own. In a pool, long work would hold up the rest."""
    executor = ThreadPoolExecutor(1, "logitpack")
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, work)
    finally:
        executor.shutdown(wait=False)


async def sized_work(size: int, work: Callable[[], T]) -> T:
    """Large work goes to a thread, so that it holds up nobody. For small work that costs more."""
    return work() if size <= _MOST_ON_LOOP else await in_thread(work)


def size_of(value: Any, most: int = _MOST_ON_LOOP, counts_text: bool = True) -> int:
    """The characters and other values in nested lists and dicts. It stops counting above `most`.

    A value of unknown size, such as a generator or an image, counts as too large for the loop.
    """
    size, unread = 0, [value]
    while unread and size <= most:
        each = unread.pop()
        if isinstance(each, str):
            size += len(each) if counts_text else 0
        elif isinstance(each, list | tuple | dict):
            size += len(each)
            items = each.values() if isinstance(each, dict) else each
            if size <= most and not set(map(type, items)) <= _SCALARS:
                unread += items
        elif isinstance(each, np.ndarray):
            size += each.size
        elif type(each) not in _SCALARS:
            size += _MOST_ON_LOOP + 1
    return size
