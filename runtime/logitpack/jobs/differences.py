"""The totals of a comparison, by the definitions of llama.cpp's `--kl-divergence`."""

import heapq
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from logitpack.jobs.rows import Fields
from logitpack.jobs.statistics import Histogram, Moments
from logitpack.jobs.tasks.comparing import CONTEXT_TOKENS

WORST_TOKENS = 100
LISTED_FLIPS = 1000
_FOLLOWING_TOKENS = 6
_PERCENTILES = {"min": 0, "p0.1": 0.1, "p1": 1, "p5": 5, "p10": 10, "median": 50}
_PERCENTILES |= {"p90": 90, "p95": 95, "p99": 99, "p99.9": 99.9, "max": 100}
_SERIES = ("kl", "same_top", "base_loss", "other_loss", "delta_p", "delta_p_squared")


@dataclass(frozen=True, order=True)
class WorstToken:
    kl: float
    row: int
    before: list[int]
    token: int
    after: list[int]
    probabilities: list[float]  # of the token, in the base and in the other model
    first_choices: list[int]


@dataclass
class Differences:
    """Sums up what `Comparing.describe` gives, so that it can also be fed from a saved output."""

    rows: int = 0
    skipped: int = 0
    questions: int = 0  # rows of choices or of two replies
    flipped: int = 0
    flips: list[Fields] = field(default_factory=list)
    worst: list[WorstToken] = field(default_factory=list)  # a heap
    moments: Moments = field(default_factory=lambda: Moments(len(_SERIES)))
    kl: Histogram = field(default_factory=Histogram)
    delta_p: Histogram = field(default_factory=Histogram)

    def add(self, result: Fields) -> None:
        self.rows += 1
        self.skipped += result.get("error") is not None
        self.questions += result.get("flipped") is not None
        self.flipped += bool(result.get("flipped"))
        if result.get("flipped") and len(self.flips) < LISTED_FLIPS:
            best = {name: result[name] for name in ("base_best", "other_best")}
            self.flips.append({"row": self.rows} | best)
        for text in result.get("texts") or ():
            if len(text["token_ids"]):
                with np.errstate(invalid="ignore"):
                    self._add_text(text)

    def _add_text(self, text: Fields) -> None:
        # JSON has null where a value was infinite, and NumPy reads that as NaN.
        kl, base_loss, other_loss = (
            np.nan_to_num(sign * np.array(text[name], np.float64), nan=np.inf, posinf=np.inf)
            for sign, name in ((1, "token_kl"), (-1, "base_logprobs"), (-1, "other_logprobs"))
        )
        tops = np.array([text["base_top_ids"], text["other_top_ids"]])
        probabilities = np.exp(-np.stack([base_loss, other_loss]))
        delta_p = probabilities[1] - probabilities[0]
        series = [kl, tops[0] == tops[1], base_loss, other_loss, delta_p, delta_p**2]
        self.moments.add(np.stack(series))
        self.kl.add(kl)
        self.delta_p.add(delta_p)

        ids = np.concatenate([text["context_ids"], text["token_ids"]]).astype(np.int64)
        for index in np.argsort(-kl)[:WORST_TOKENS]:
            is_full = len(self.worst) == WORST_TOKENS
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
            (heapq.heapreplace if is_full else heapq.heappush)(self.worst, token)

    @np.errstate(over="ignore", invalid="ignore")
    def figures(self) -> dict[str, Any]:
        """A function of the means has the standard error of its linear approximation."""
        mean = dict(zip(_SERIES, self.moments.means, strict=True))
        base, other = np.exp(mean["base_loss"]), np.exp(mean["other_loss"])
        ratio, rms = np.exp(mean["other_loss"] - mean["base_loss"]), mean["delta_p_squared"] ** 0.5
        values_and_slopes = {
            "mean_kl": (mean["kl"], {"kl": 1}),
            "same_top": (mean["same_top"], {"same_top": 1}),
            "base_perplexity": (base, {"base_loss": base}),
            "other_perplexity": (other, {"other_loss": other}),
            "perplexity_change": (other - base, {"other_loss": other, "base_loss": -base}),
            "perplexity_ratio": (ratio, {"other_loss": ratio, "base_loss": -ratio}),
            "mean_delta_p": (mean["delta_p"], {"delta_p": 1}),
            "rms_delta_p": (rms, {"delta_p_squared": 0.5 / rms if rms else 0}),
        }
        figures: dict[str, Any] = {}
        for name, (value, slopes) in values_and_slopes.items():
            weights = np.array([slopes.get(series, 0) for series in _SERIES], np.float64)
            figures |= {name: float(value), f"{name}_stderr": self.moments.standard_error(weights)}
        for name, histogram in (("kl", self.kl), ("delta_p", self.delta_p)):
            found = {label: histogram.percentile(at) for label, at in _PERCENTILES.items()}
            figures[f"{name}_percentiles"] = found
        return figures | {
            "num_tokens": self.moments.count,
            "num_rows": self.rows,
            "num_skipped": self.skipped,
            "num_questions": self.questions,
            "num_flipped": self.flipped,
            "flips": self.flips,
        }


# figure: (label, whether it is shown as a percentage, definition)
_LABELS = {
    "mean_kl": ("mean KL", False, "in nats, from base to other, over the whole vocabulary"),
    "same_top": ("same top token", True, "how often both have the same first choice"),
    "base_perplexity": ("base perplexity", False, "per token"),
    "other_perplexity": ("other perplexity", False, "per token"),
    "perplexity_change": ("perplexity change", False, "other - base"),
    "perplexity_ratio": ("perplexity ratio", False, "other / base"),
    "mean_delta_p": ("mean delta p", True, "the change in the probability of the true token"),
    "rms_delta_p": ("RMS delta p", True, "its root mean square"),
}


def labelled(figures: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each figure's label, value and definition, for a person to read."""
    lines = []
    for name, (label, is_percentage, definition) in _LABELS.items():
        scale, unit = (100, "%") if is_percentage else (1, "")
        value, error = figures[name], figures[f"{name}_stderr"]
        spread = f" +/- {error * scale:.2g}" if error is not None and math.isfinite(error) else ""
        lines.append((label, f"{value * scale:.5g}{spread}{unit}", definition))
    for name in ("median", "p90", "p99", "p99.9", "max"):
        lines.append((f"{name} KL", f"{figures['kl_percentiles'][name]:.3g}", ""))
    lines.append(("tokens", str(figures["num_tokens"]), "+/- is one standard error over these"))
    if figures["num_questions"]:
        rows = ", ".join(str(flip["row"]) for flip in figures["flips"][:10])
        where = f"in rows {rows}{', ...' * (figures['num_flipped'] > 10)}" if rows else ""
        count = f"{figures['num_flipped']} of {figures['num_questions']}"
        lines.append(("flipped answers", count, where))
    if figures["num_skipped"]:
        lines.append(("skipped rows", str(figures["num_skipped"]), "in none of the totals"))
    return lines
