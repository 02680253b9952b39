"""Times logitpack and llama.cpp on the same GGUF files, each in a process of its own."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import arithmetic
from benchmarks.contenders.remote import Remote
from benchmarks.cpu.gguf_files import FLOATS, step_bytes
from benchmarks.cpu.llama_cpp import KV_BYTES, MOST_STEPS, LlamaCpp, Setting
from benchmarks.cpu.ours import Ours
from benchmarks.cpu.runner import UNTIMED_TOKENS, Generation
from benchmarks.cpu.turns import Entry, busy_core, fastest, share, speed_up, summary, take_turns
from benchmarks.workloads.window import Window
from logitpack.errors import InputError

FEWEST_STEPS = 4

_log = logging.getLogger("benchmarks")
_SIDES = ("logitpack", "llama.cpp")
# The mean gap between the two sides that is allowed, in nats a token. llama.cpp rounds its
# activations to the type of the weights, or to 8 bits. Unrelated models differ by more than 2.
_FLOAT_GAP, _QUANTISED_GAP = 0.05, 0.3


@dataclass(frozen=True)
class Settings:
    jobs: Mapping[str, Generation]
    seconds: float  # A timed run of decoding takes about this long.
    rounds: int
    busy: bool  # Each job is also timed beside a program that takes a core.
    threads: int | None
    options: Mapping[str, Any]  # These are for `logitpack.load`.
    folder: Path


def measure(files: Mapping[str, Path], settings: Settings) -> dict[str, Any]:
    """`files` has one model in each format. The result is fit for JSON."""
    if settings.threads:  # This process measures the bandwidth.
        torch.set_num_threads(settings.threads)
    # llama.cpp's settings concern only attention, so the first format finds them for all.
    tuned: dict[str, Setting] = {}
    rows: list[dict[str, Any]] = []
    infos = {}
    for kind, path in files.items():
        with ExitStack() as cleanup:
            pair = _Pair(kind, path, settings, cleanup)
            infos[kind] = pair.infos
            for name, job in settings.jobs.items():
                rows += pair.measure(name, job, tuned)
    return {"formats": infos, "rows": rows}


class _Pair:
    """Both runtimes, with one file loaded."""

    def __init__(self, kind: str, path: Path, settings: Settings, cleanup: ExitStack) -> None:
        self._kind, self._path, self._settings = kind, path, settings
        kept = max(job.prompts.size for job in settings.jobs.values()) + 2 * MOST_STEPS
        options = {"prefix_cache": kept, **settings.options}
        self.ours = Remote("logitpack", partial(Ours, str(path), options), settings.threads)
        self._peer = Remote("llama.cpp", partial(LlamaCpp, path, settings.folder), settings.threads)
        cleanup.callback(self.ours.stop)
        cleanup.callback(self._peer.stop)
        self.infos = {
            "logitpack": self.ours.call(Ours.info),
            "llama.cpp": self._peer.call(LlamaCpp.info),
        }
        self._architecture = self.ours.call(Ours.architecture)

    def measure(
        self, name: str, job: Generation, tuned: dict[str, Setting]
    ) -> Iterator[dict[str, Any]]:
        """A row for the quiet machine, and perhaps one for the busy one."""
        ours, most_steps = Entry(self.ours), self._most_steps(name, job)
        answer = ours.run(job)  # This is also its warm-up, as the check below is llama.cpp's.
        if name not in tuned:
            trial = self._lasting(job, answer.seconds, most_steps)
            choices = self._peer.call(LlamaCpp.settings, job)
            tuned[name] = fastest(self._peer, choices, trial).setting
        entries = ours, Entry(self._peer, tuned[name])
        logprobs = self._peer.call(LlamaCpp.logprobs, job, tuned[name], answer.token_ids)
        gap = float(abs(logprobs - answer.logprobs).mean())
        row = {"format": self._kind, "job": name, "setting": tuned[name]._asdict(), "gap": gap}
        row["agrees"] = gap <= (_FLOAT_GAP if self._kind in FLOATS else _QUANTISED_GAP)
        peak = partial(self.ours.call, Ours.peak_flops)
        read_limit = arithmetic.memory_bandwidth if job.steps else peak
        for is_busy in (False, True) if self._settings.busy else (False,):
            with busy_core() if is_busy else nullcontext():
                sized = job
                if job.steps:
                    pace = sum(entry.run(job).seconds for entry in entries) / len(entries)
                    sized = self._lasting(job, pace, most_steps)
                seconds, limits = take_turns(entries, sized, self._settings.rounds, read_limit)
            figures = self._figures(sized, seconds, limits)
            label = f"{name}, busy" if is_busy else name
            _log.info("%s %s: %.2fx", self._kind, label, figures["speed_up"]["median"])
            yield row | {"busy": is_busy} | figures

    def _most_steps(self, name: str, job: Generation) -> int:
        length, limit = job.prompts.shape[1], self.infos["logitpack"]["max_length"]
        room: int = limit - length - UNTIMED_TOKENS - 1
        if room < job.steps:
            raise InputError(
                f"the job {name} has a prompt of {length:,} tokens, and {self._path.name} holds "
                f"only {limit:,} with the new ones; lower --length or --context"
            )
        return min(room, MOST_STEPS)

    def _lasting(self, job: Generation, seconds: float, most_steps: int) -> Generation:
        """The job, which took `seconds`, with as many steps as a timed run has time for."""
        steps = round(job.steps * self._settings.seconds / seconds)
        return replace(job, steps=min(max(steps, job.steps), most_steps))

    def _figures(
        self, job: Generation, seconds: list[list[float]], limits: list[float]
    ) -> dict[str, Any]:
        (sequences, length), architecture = job.prompts.shape, self._architecture
        sides: dict[str, dict[str, Any]] = {
            side: {"tokens_per_second": summary(job.tokens / each for each in own)}
            for side, own in zip(_SIDES, seconds, strict=True)
        }
        figures = {"sequences": sequences, "prompt_tokens": length, "steps": job.steps}
        if job.steps:
            weights = step_bytes(self._path, architecture, sequences)
            keys = length + UNTIMED_TOKENS + job.steps // 2  # This is the mean over the steps.
            sizes = getattr(torch, self.infos["logitpack"]["dtype"]).itemsize, KV_BYTES
            caches = [
                sequences * arithmetic.cache_bytes(architecture, keys, size) for size in sizes
            ]
            for own, cache in zip(sides.values(), caches, strict=True):
                own |= {"weight_bytes_per_step": weights, "cache_bytes_per_step": cache}
            work = [(weights + cache) * job.steps for cache in caches]
        else:
            tree = arithmetic.Tree.of([Window(ids, length - 1) for ids in job.prompts])
            figures["necessary_flops"] = arithmetic.pruned_flops(architecture, tree)
            work = [figures["necessary_flops"]] * len(sides)
        for own, amount, times in zip(sides.values(), work, seconds, strict=True):
            own["share"] = share(amount, times, limits)
        limit = "memory_bytes_per_second" if job.steps else "peak_flops_per_second"
        return figures | {"speed_up": speed_up(*seconds), "sides": sides, limit: limits}
