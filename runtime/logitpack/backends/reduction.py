"""Joins what was reduced over shares of the vocabulary: ranks on a chip, or tiles on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitpack.layers.vocabulary import Summary, summarise
from logitpack.scheduling.plan import Ids

Floats = NDArray[np.float32]


class Reduction(NamedTuple):
    log_totals: NDArray[np.float64]  # [rows]: a logit less this is a log-probability
    entropies: Floats  # [rows]
    top_logits: Floats  # [rows, k], best first
    top_ids: Ids
    target_logits: Floats  # [targets]

    @classmethod
    def join(cls, parts: Sequence["Reduction"]) -> "Reduction":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def combine(shares: Sequence[Summary], size: int, target_logits: Floats, top_k: int) -> Reduction:
    """Share i starts at id `i * size`."""
    moments = torch.stack([share.moments for share in shares]).cpu().numpy()
    peaks, sums, weighted = moments.transpose(2, 0, 1).astype(np.float64, "C")  # [shares, rows]
    peak = peaks.max(0)
    with np.errstate(all="ignore"):  # the runner looks for NaNs
        scales = np.exp(peaks - peak)
        total = (scales * sums).sum(0)
        log_total = np.log(total)
        entropies = log_total - (scales * (weighted + sums * (peaks - peak))).sum(0) / total
        log_totals = peak + log_total

    logits = torch.cat([share.top_logits for share in shares], 1).cpu().numpy()
    ids = torch.cat([share.top_ids + i * size for i, share in enumerate(shares)], 1).cpu().numpy()
    # Either way, ties go to the lowest id.
    order = logits.argmax(1)[:, None] if top_k == 1 else np.argsort(-logits, 1, kind="stable")
    best = np.arange(len(logits))[:, None], order[:, :top_k]
    return Reduction(
        log_totals, entropies.astype(np.float32), logits[best], ids[best], target_logits
    )


def reduce_logits(logits: Tensor, rows: Ids, targets: Ids, top_k: int) -> Reduction:
    """The same, from whole logits on the host."""
    return combine([summarise(logits, top_k)], 0, logits.numpy()[rows, targets], top_k)
