"""Whether two contenders gave the same answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarks.workloads.workload import Kind

# Nats a token. In 16 bits, `hf` also takes its softmax and sums in that type.
TOLERANCES = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25}


@dataclass(frozen=True)
class Agreement:
    tolerance: float
    exact: bool  # in 16 bits, near ties turn greedy choices, and so whole texts

    def gaps(
        self, kind: Kind, ours: Sequence[Any], theirs: Sequence[Any], scored: Sequence[int]
    ) -> list[float]:
        """For each request, in nats a token. Another text or greedy choice is infinitely far."""
        rows = zip(ours, theirs, scored, strict=True)
        return [
            float(np.nan_to_num(self._gap(kind, *row), nan=np.inf, posinf=np.inf)) for row in rows
        ]

    def holds(self, kind: Kind, gaps: Sequence[float]) -> bool:
        allowed = len(gaps) // 2 if kind == "generate_until" and not self.exact else 0
        return sum(gap > self.tolerance for gap in gaps) <= allowed

    def _gap(self, kind: Kind, ours: Any, theirs: Any, tokens: int) -> float:
        if kind == "generate_until":
            return 0.0 if ours == theirs else np.inf
        if kind == "logits":
            left, right = (torch.from_numpy(each).log_softmax(-1) for each in (ours, theirs))
            # In 16 bits the least likely of a whole vocabulary are rounded coarsely.
            return float((torch.amax if self.exact else torch.mean)((left - right).abs()))
        if kind == "loglikelihood":
            if self.exact and ours[1] != theirs[1]:
                return np.inf
            ours, theirs = ours[0], theirs[0]
        return float(abs(ours - theirs)) / max(tokens, 1)
