"""Means, standard errors and percentiles of a stream of numbers, in a fixed amount of memory."""

import math

import numpy as np

_DROPPED_BITS = 11  # of a float32's 23, so that a bin's start is within 0.025% of its values
_POOLS = 4096
_RESAMPLES = 4000  # A standard error is then within about 1% of its limit.


class RowBootstrap:
    """The means over tokens of several series, and their spread when whole rows are resampled.

    Each row has a pool to itself until there are too many. From then on, all the rows are spread
    over the pools at random, and resampling the pools gives the same spread as resampling rows.
    """

    def __init__(self, series: int) -> None:
        self.rows = 0
        self.tokens = 0
        self._pools = np.zeros((_POOLS, 1 + series))  # a count of tokens, then each series' sum
        self._random = np.random.default_rng(0)

    def add_row(self, values: np.ndarray) -> None:
        """`values` is [series, tokens], with at least one token."""
        if self.rows == _POOLS:
            rows, self._pools = self._pools, np.zeros_like(self._pools)
            np.add.at(self._pools, self._random.integers(_POOLS, size=_POOLS), rows)
        pool = self.rows if self.rows < _POOLS else self._random.integers(_POOLS)
        self._pools[pool] += [values.shape[1], *values.sum(1)]
        self.rows += 1
        self.tokens += values.shape[1]

    def means(self) -> np.ndarray:
        """[series]. They are NaN if there are no rows."""
        return _means(self._pools.sum(0))

    def resampled_means(self) -> np.ndarray:
        """[series, resamples]. The same rows always give the same resamples."""
        count, random = min(self.rows, _POOLS), np.random.default_rng(1)
        draws = (random.integers(count, size=count) for _ in range(_RESAMPLES))
        return _means(np.stack([self._pools.take(each, 0).sum(0) for each in draws], axis=1))


def _means(totals: np.ndarray) -> np.ndarray:
    means: np.ndarray = totals[1:] / totals[0]
    return means


class Histogram:
    """Counts float32 values by their leading bits. The least and the greatest are kept exactly."""

    def __init__(self) -> None:
        self._counts = np.zeros(1 << (32 - _DROPPED_BITS), np.int64)
        self._least, self._greatest = math.inf, -math.inf

    def add(self, values: np.ndarray) -> None:
        np.add.at(self._counts, values.astype(np.float32).view(np.uint32) >> _DROPPED_BITS, 1)
        self._least = min(self._least, float(values.min()))
        self._greatest = max(self._greatest, float(values.max()))

    def percentile(self, percent: float) -> float | None:
        """It is interpolated between the two nearest ranks, as by NumPy and llama.cpp."""
        if self._least > self._greatest:  # Nothing was added.
            return None
        if percent in (0, 100):
            return self._greatest if percent else self._least
        bins = np.flatnonzero(self._counts)
        values = (bins.astype(np.uint32) << _DROPPED_BITS).view(np.float32)
        order = values.argsort()
        ranks = self._counts[bins[order]].cumsum()
        rank = percent / 100 * (int(ranks[-1]) - 1)
        nearest = ranks.searchsorted([math.floor(rank), math.ceil(rank)], "right")
        low, high = values[order][nearest].tolist()
        value: float = low if low == high else low + (high - low) * (rank % 1)
        return min(max(value, self._least), self._greatest)
