"""Finds a peer's best batch size from a few batches, since whole passes would take too long."""

from collections.abc import Callable, Sequence

from benchmarks.workloads.census import Group, middle, requests_in, slots

_TRIAL_TOKENS = 1024  # at least, or noise decides
_PATIENCE = 2  # sizes in a row that are no better


def trial(groups: Sequence[Group], batch_size: int) -> Sequence[Group]:
    """A few whole batches of typical length."""
    batch_tokens = max(1, middle(groups, 1)[0].length) * batch_size
    return middle(groups, batch_size * -(-_TRIAL_TOKENS // batch_tokens))


def search(
    groups: Sequence[Group],
    sizes: Sequence[int],
    seconds_for: Callable[[list[int], int], float | None],
) -> dict[int, float]:
    """For each size tried, the seconds that all of `groups` would take, padding included.

    `seconds_for(requests, batch_size)` is None where that fails, as for want of memory.
    """
    covering = min((size for size in sizes if size >= len(groups)), default=max(sizes))
    forecasts: dict[int, float] = {}
    misses = 0
    for size in (size for size in sizes if size <= covering):
        sample = trial(groups, size)
        seconds = seconds_for(requests_in(sample), size)
        if seconds is not None:
            forecasts[size] = seconds * slots(groups, size) / max(1, slots(sample, size))
        if forecasts:
            misses = 0 if min(forecasts, key=forecasts.__getitem__) == size else misses + 1
        if misses == _PATIENCE:
            break
    return forecasts
