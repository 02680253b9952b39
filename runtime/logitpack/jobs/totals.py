"""The totals of `perplexity` and of `compare`, summed from rows' results in constant memory."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from logitpack.jobs.rows import Fields
from logitpack.jobs.tasks import perplexity
from logitpack.jobs.tasks.compare import CONTEXT_TOKENS

_WORST_TOKENS = 100
_LISTED_FLIPS = 1000
_FOLLOWING_TOKENS = 6
_PERCENTILES = {"min": 0, "p0.1": 0.1, "p1": 1, "p5": 5, "p10": 10, "median": 50}
_PERCENTILES |= {"p90": 90, "p95": 95, "p99": 99, "p99.9": 99.9, "max": 100}
_DROPPED_BITS = 11  # A float32 keeps 12 of its 23, so a bin's start is within 0.025% of its values.
_POOLS = 4096
_RESAMPLES = 4000  # A standard error is then within about 1% of its limit.


@dataclass
class Totals:
    """Sums over all rows. Words and bytes are unknown once a row is given as ids or a chat."""

    logprob: float = 0.0
    documents: int = 0
    continuations: int = 0
    skipped: int = 0
    tokens: int = 0
    words: int | None = 0
    bytes: int | None = 0

    def add(self, result: Fields) -> None:
        if result.get("error") is not None:
            self.skipped += 1
            return
        # JSON has null where a value was infinite.
        self.logprob += -math.inf if result["logprob"] is None else result["logprob"]
        self.tokens += result["num_tokens"]
        if result["is_document"]:
            self.documents += 1
        else:
            self.continuations += 1
        if result["num_words"] is None or self.words is None or self.bytes is None:
            self.words = self.bytes = None
        else:
            self.words += result["num_words"]
            self.bytes += result["num_bytes"]

    def figures(self, window: int) -> dict[str, float | None]:
        return {
            "token_perplexity": perplexity(self.logprob, self.tokens),
            "word_perplexity": perplexity(self.logprob, self.words),
            "byte_perplexity": perplexity(self.logprob, self.bytes),
            "bits_per_byte": -self.logprob / self.bytes / math.log(2) if self.bytes else None,
            "logprob": self.logprob,
            "num_documents": self.documents,
            "num_continuations": self.continuations,
            "num_skipped": self.skipped,
            "num_tokens": self.tokens,
            "num_words": self.words,
            "num_bytes": self.bytes,
            "window": window,
            "stride": window,  # Windows do not overlap.
        }


class RowBootstrap:
    """The means over tokens of several series, and their spread when whole rows are resampled.

    Each row has a pool to itself until there are too many. From then on, all the rows are spread
    over the pools at random, and resampling the pools gives the same spread as resampling rows.
    """

    def __init__(self, series: int) -> None:
        self.rows = 0
        self.tokens = 0
        # A pool holds a count of tokens, and then each series' sum.
        self._pools = np.zeros((_POOLS, 1 + series))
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


@dataclass(frozen=True, order=True)
class WorstToken:
    kl: float
    row: int
    before: list[int]
    token: int
    after: list[int]
    probabilities: list[float]  # The token has these in the base and in the other model.
    first_choices: list[int]


@dataclass
class Differences:
    """The totals of a comparison, by the definitions of llama.cpp's `--kl-divergence`."""

    rows: int = 0
    skipped: int = 0
    questions: int = 0  # These are the rows of choices or of two replies.
    flipped: int = 0
    flips: list[Fields] = field(default_factory=list)
    worst: list[WorstToken] = field(default_factory=list)  # It is a heap.
    all_text: RowBootstrap = field(default_factory=lambda: RowBootstrap(2))
    # This leaves out the questions.
    real_text: RowBootstrap = field(default_factory=lambda: RowBootstrap(4))
    kl: Histogram = field(default_factory=Histogram)
    delta_p: Histogram = field(default_factory=Histogram)

    def add(self, result: Fields) -> None:
        self.rows += 1
        if result.get("error") is not None:
            self.skipped += 1
        is_question = result.get("flipped") is not None
        if is_question:
            self.questions += 1
        if result.get("flipped"):
            self.flipped += 1
            if len(self.flips) < _LISTED_FLIPS:
                best = {name: result[name] for name in ("base_best", "other_best")}
                self.flips.append({"row": self.rows} | best)
        texts = [text for text in result.get("texts") or () if len(text["token_ids"])]
        if not texts:
            return
        kl, same_top, base_loss, other_loss = np.hstack([self._add_text(text) for text in texts])
        self.all_text.add_row(np.stack([kl, same_top]))
        self.kl.add(kl)
        if not is_question:  # No answer is known to be right, so its tokens are not true ones.
            delta_p = np.exp(-other_loss) - np.exp(-base_loss)
            self.real_text.add_row(np.stack([base_loss, other_loss, delta_p, delta_p**2]))
            self.delta_p.add(delta_p)

    def _add_text(self, text: Fields) -> np.ndarray:
        """Keep its worst tokens. Return the KL, agreement and both losses, as [4, tokens]."""
        # JSON has null where a value was infinite, and NumPy reads that as NaN.
        kl, base_loss, other_loss = (
            np.nan_to_num(sign * np.array(text[name], np.float64), nan=np.inf, posinf=np.inf)
            for sign, name in ((1, "token_kl"), (-1, "base_logprobs"), (-1, "other_logprobs"))
        )
        tops = np.array([text["base_top_ids"], text["other_top_ids"]])
        probabilities = np.exp(-np.stack([base_loss, other_loss]))
        ids = np.concatenate([text["context_ids"], text["token_ids"]]).astype(np.int64)
        for index in np.argsort(-kl)[:_WORST_TOKENS]:
            is_full = len(self.worst) == _WORST_TOKENS
            if is_full and kl[index] <= self.worst[0].kl:
                break
            at = len(text["context_ids"]) + index
            token = WorstToken(
                kl=float(kl[index]),
                row=self.rows,
                before=ids[max(at - CONTEXT_TOKENS, 0) : at].tolist(),
                token=int(ids[at]),
                after=ids[at + 1 : at + 1 + _FOLLOWING_TOKENS].tolist(),
                probabilities=probabilities[:, index].tolist(),
                first_choices=tops[:, index].tolist(),
            )
            heapq.heappush(self.worst, token)
            if is_full:
                heapq.heappop(self.worst)
        return np.stack([kl, tops[0] == tops[1], base_loss, other_loss])

    def figures(self) -> dict[str, Any]:
        figures = _estimates(self.all_text, _of_all_text)
        figures |= _estimates(self.real_text, _of_real_text)
        for name, histogram in (("kl", self.kl), ("delta_p", self.delta_p)):
            found = {label: histogram.percentile(at) for label, at in _PERCENTILES.items()}
            figures[f"{name}_percentiles"] = found
        return figures | {
            "num_tokens": self.all_text.tokens,
            "num_true_tokens": self.real_text.tokens,
            "num_rows": self.rows,
            "num_skipped": self.skipped,
            "num_questions": self.questions,
            "num_flipped": self.flipped,
            "flips": self.flips,
        }


def _of_all_text(means: np.ndarray) -> dict[str, np.ndarray]:
    kl, same_top = means
    return {"mean_kl": kl, "same_top": same_top}


def _of_real_text(means: np.ndarray) -> dict[str, np.ndarray]:
    base_loss, other_loss, delta_p, delta_p_squared = means
    return {
        "base_perplexity": np.exp(base_loss),
        "other_perplexity": np.exp(other_loss),
        "perplexity_change": np.exp(other_loss) - np.exp(base_loss),
        "perplexity_ratio": np.exp(other_loss - base_loss),
        "mean_delta_p": delta_p,
        "rms_delta_p": np.sqrt(delta_p_squared),
    }


@np.errstate(over="ignore", invalid="ignore")
def _estimates(
    sample: RowBootstrap, figures_of: Callable[[np.ndarray], dict[str, np.ndarray]]
) -> dict[str, Any]:
    """Each figure and its standard error. A figure needs one row, and a standard error two."""
    resampled = figures_of(sample.resampled_means()) if sample.rows > 1 else {}
    found = {}
    for name, value in figures_of(sample.means()).items():
        found[name] = float(value) if sample.rows else None
        found[f"{name}_stderr"] = float(resampled[name].std(ddof=1)) if resampled else None
    return found
