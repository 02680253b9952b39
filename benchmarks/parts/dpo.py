"""DPO's pass of the reference model over a data set, in our trainer and in TRL's own."""

import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import trl
from datasets import Dataset

from benchmarks.timing import Seconds, timed
from benchmarks.workloads.generated import WORDS
from logitpack.errors import Error
from logitpack.integrations.trl import DPOTrainer

_TOLERANCE = 1e-4  # This is the most that a sum may differ in float32, for each of its tokens.


def pairs_of(rows: int, prompt: int, reply: int) -> list[dict[str, str]]:
    """Random words. Each length is from half to one and a half times its mean."""
    random = np.random.default_rng(0)

    def text(mean: int) -> str:
        length = max(round(mean * random.uniform(0.5, 1.5)), 1)
        return "".join(f" {word}" for word in random.choice(WORDS, length))

    return [
        {"prompt": text(prompt), "chosen": text(reply), "rejected": text(reply)}
        for _ in range(rows)
    ]


def measure(
    name: str, pairs: list[dict[str, str]], batch_sizes: Sequence[int], repeats: int
) -> dict[str, Any]:
    """Both run in float32. Our time includes copying the policy, and TRL runs it in place."""
    with tempfile.TemporaryDirectory() as folder:
        config = trl.DPOConfig(
            folder,
            bf16=False,
            max_length=None,
            pad_to_multiple_of=None,
            precompute_ref_log_probs=True,
            report_to=[],
            disable_tqdm=True,
        )
        # Making a trainer runs the pass over its one row, which warms it up.
        first = Dataset.from_list(pairs[:1])
        stock = trl.DPOTrainer(name, args=config, train_dataset=first)
        ours = DPOTrainer(stock.model, args=config, train_dataset=first)
    # TRL keeps no sums for a data set that is in memory, so every pass computes them.
    data = stock._prepare_dataset(Dataset.from_list(pairs), stock.processing_class, config, "train")

    def run(trainer: Any, size: int) -> tuple[float, np.ndarray]:
        seconds, found = timed(lambda: trainer._precompute_ref_logps(data, "train", size))
        return seconds, np.array([list(found[f"ref_{s}_logps"]) for s in ("chosen", "rejected")])

    tried = {size: run(stock, size)[0] for size in batch_sizes}
    best = min(tried, key=tried.__getitem__)
    runs = [(run(ours, best), run(stock, best)) for _ in range(repeats)]
    own, other = (Seconds.of([each[side][0] for each in runs]) for side in (0, 1))

    lengths = np.array([[len(ids) for ids in data[f"{s}_ids"]] for s in ("chosen", "rejected")])
    differences = np.abs([found - expected for (_, found), (_, expected) in runs])
    if not (differences <= _TOLERANCE * lengths).all():
        raise Error(f"our sums differ from TRL's by up to {differences.max():.3g}")
    return {
        "trl": trl.__version__,
        "device": str(stock.accelerator.device),
        "tokens": int(lengths.sum()) + 2 * sum(map(len, data["prompt_ids"])),
        "trl_seconds_by_batch_size": tried,
        "trl_batch_size": best,
        "runs": {"logitpack": own.runs, "trl": other.runs},
        "seconds": own.median,
        "trl_seconds": other.median,
        "speed": other.median / own.median,
        "largest_difference": float(differences.max()),
    }
