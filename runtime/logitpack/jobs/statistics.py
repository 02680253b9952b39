"""Means, standard errors and percentiles of a stream of numbers, in a fixed amount of memory."""

import math

import numpy as np

_DROPPED_BITS = 11  # of a float32's 23, so that a bin's start is within 0.025% of its values


class Moments:
    """The means and covariances of several series that come together."""

    def __init__(self, series: int) -> None:
        self.count = 0
        self.means = np.zeros(series)
        self._products = np.zeros((series, series))  # of deviations from the means

    def add(self, values: np.ndarray) -> None:
        """`values` is [series, observations]."""
        added, means = values.shape[1], values.mean(1)
        total, shift, centred = self.count + added, means - self.means, values - means[:, None]
        self._products += centred @ centred.T + np.outer(shift, shift) * self.count * added / total
        self.means += shift * added / total
        self.count = total

    def standard_error(self, weights: np.ndarray) -> float | None:
        """That of a weighted sum of the means. One observation has none."""
        if self.count < 2:
            return None
        used = np.flatnonzero(weights)  # An infinity in another series must not spoil it.
        spread = weights[used] @ self._products[np.ix_(used, used)] @ weights[used]
        return math.sqrt(max(spread, 0) / self.count / (self.count - 1))


class Histogram:
    """Counts float32 values by their leading bits. The least and the greatest are kept exactly."""

    def __init__(self) -> None:
        self._counts = np.zeros(1 << (32 - _DROPPED_BITS), np.int64)
        self._least, self._greatest = math.inf, -math.inf

    def add(self, values: np.ndarray) -> None:
        np.add.at(self._counts, values.astype(np.float32).view(np.uint32) >> _DROPPED_BITS, 1)
        self._least = min(self._least, float(values.min()))
        self._greatest = max(self._greatest, float(values.max()))

    def percentile(self, percent: float) -> float:
        """It is interpolated between the two nearest ranks, as by NumPy and llama.cpp."""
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
