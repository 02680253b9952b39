"""logitpack, through its public interface."""

import gc
import math
from typing import Any

import numpy as np
import torch

import logitpack
from benchmarks import arithmetic, machine
from benchmarks.cpu.runner import Job, Runner
from logitpack.arrays import Floats
from logitpack.families import describe

_PERPLEXITY_WINDOWS = 4


class Ours(Runner):
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        before = machine.resident_memory()
        self._model = logitpack.load(name, backend="torch", device="cpu", dp_degree=1, **options)
        self._model.score([([3, 4], [5])])
        gc.collect()
        self._held_bytes = machine.resident_memory() - before

    def info(self) -> dict[str, Any]:
        return self._model.info | {
            "held_bytes": self._held_bytes,
            "threads": torch.get_num_threads(),
        }

    def flops(self, job: Job) -> int:
        architecture = describe(self._model.config).architecture
        return arithmetic.necessary_flops(architecture, arithmetic.Tree.of(job.windows))

    def limits(self) -> tuple[float | None, float]:
        return arithmetic.peak_flops(), arithmetic.memory_bandwidth()

    def perplexity(self, text: str, length: int) -> float:
        ids = self._model.tokenizer(text, verbose=False)["input_ids"][
            : _PERPLEXITY_WINDOWS * length
        ]
        scores = self._model.score_documents(
            [ids[i : i + length] for i in range(0, len(ids), length)]
        )
        return math.exp(-np.concatenate([score.token_logprobs for score in scores]).mean())

    def forget(self) -> None:
        self._model.reset_prefix_cache()

    def run(self, job: Job, setting: None) -> Floats:
        if job.new_tokens:
            prompts = [window.ids for window in job.windows]
            found = self._model.generate(prompts, max_new_tokens=job.new_tokens, eos_token_ids=[])
            assert len(found[0].token_ids) == job.new_tokens
            return found[0].token_logprobs[:1]
        requests = [window.request() for window in job.windows]
        scores = self._model.score([(each.prompt, each.continuation) for each in requests])
        return np.concatenate([score.token_logprobs for score in scores])
