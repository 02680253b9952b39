"""logitpack, through its public interface."""

import gc
import math
import os
from itertools import islice
from typing import Any

import numpy as np
import torch

import logitpack
from benchmarks import arithmetic, machine
from benchmarks.cpu.runner import UNTIMED_TOKENS, Generation, Job, Outcome, Runner, Scoring
from benchmarks.timing import timed
from logitpack.errors import Error
from logitpack.families import describe
from logitpack.layers.architecture import Architecture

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
            "pytorch_instructions": torch.backends.cpu.get_cpu_capability(),
        }

    def architecture(self) -> Architecture:
        return describe(self._model.config).architecture

    def peak_flops(self) -> float | None:
        """That of the instructions which the model uses."""
        return arithmetic.peak_flops(os.environ.get("LOGITPACK_KERNELS", ""))

    def perplexity(self, text: str, length: int) -> float:
        ids = self._model.tokenizer(text, verbose=False)["input_ids"][
            : _PERPLEXITY_WINDOWS * length
        ]
        scores = self._model.score_documents(
            [ids[i : i + length] for i in range(0, len(ids), length)]
        )
        return math.exp(-np.concatenate([score.token_logprobs for score in scores]).mean())

    def run(self, job: Job, setting: None) -> Outcome:
        if isinstance(job, Generation) and job.steps:
            return self._decode(job)
        self._model.reset_prefix_cache()
        return self._score(job) if isinstance(job, Scoring) else self._prefill(job)

    def _score(self, job: Scoring) -> Outcome:
        requests = [window.request() for window in job.windows]
        pairs = [(each.prompt, each.continuation) for each in requests]
        seconds, scores = timed(lambda: self._model.score(pairs))
        return Outcome(seconds, np.concatenate([score.token_logprobs for score in scores]))

    def _prefill(self, job: Generation) -> Outcome:
        seconds, found = timed(lambda: self._model.generate(list(job.prompts), max_new_tokens=1))
        logprobs = np.stack([each.token_logprobs for each in found])
        return Outcome(seconds, logprobs, np.stack([each.token_ids for each in found]))

    def _decode(self, job: Generation) -> Outcome:
        """After the first run, the prompts come from the prefix cache."""
        model, count = self._model, len(job.prompts)
        # The last step is not read, since it also does the work of ending each request.
        options: dict[str, Any] = {"max_new_tokens": job.new_tokens + 1, "eos_token_ids": []}
        with model.stream_batch(list(job.prompts), **options) as stream:
            unread = iter(stream)
            chunks = list(islice(unread, count * UNTIMED_TOKENS))
            before = model.stats.forwards
            seconds, _ = timed(lambda: chunks.extend(islice(unread, job.tokens)))
            forwards = model.stats.forwards - before
        if forwards != job.steps:
            raise Error(
                f"logitpack took {forwards} forwards for {job.steps} steps of {count} sequences, "
                "so they cannot be timed; try fewer sequences"
            )
        chunks.sort(key=lambda chunk: chunk.index)
        logprobs = np.concatenate([chunk.token_logprobs for chunk in chunks])
        token_ids = np.concatenate([chunk.token_ids for chunk in chunks])
        return Outcome(seconds, logprobs.reshape(count, -1), token_ids.reshape(count, -1))
