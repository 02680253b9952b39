"""Pairs of replies to long prompts, beside two forwards for each pair in transformers."""

from typing import Any

import numpy as np
import torch

from benchmarks.timing import Seconds, timed
from logitpack import Model


def measure(
    model: Model, peer: Any, rows: int, prompt: int, reply: int, repeats: int
) -> dict[str, Any]:
    """The peer has no padding, and computes logits only where a reply's token is predicted."""
    ids = np.random.default_rng(0).integers(model.vocab_size, size=(rows, prompt + 2 * reply))
    pairs = [(row[:prompt], each) for row in ids for each in np.split(row[prompt:], 2)]

    def ours() -> list[float]:
        model.reset_prefix_cache()
        return [score.logprob for score in model.score(pairs)]

    @torch.inference_mode()
    def one(context: np.ndarray, tokens: np.ndarray) -> float:
        fed = torch.from_numpy(np.concatenate([context, tokens[:-1]]))[None]
        logits = peer(fed, use_cache=False, logits_to_keep=reply).logits[0]
        return float(logits.float().log_softmax(1)[range(reply), tokens].sum())

    # The first run only warms up.
    runs = [
        (timed(ours), timed(lambda: [one(*pair) for pair in pairs])) for _ in range(repeats + 1)
    ]
    own, other = (Seconds.of([run[side][0] for run in runs[1:]]).median for side in (0, 1))
    difference = float(np.abs(np.subtract(runs[0][0][1], runs[0][1][1])).max())
    return {
        "seconds": own,
        "transformers_seconds": other,
        "speed": other / own,
        "largest_difference": difference,
    }
