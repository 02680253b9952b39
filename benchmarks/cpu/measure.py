"""Times every runtime in turns, each in a process of its own."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from benchmarks.contenders.contender import Absent
from benchmarks.contenders.remote import Remote
from benchmarks.cpu.llama_cpp import LlamaCpp
from benchmarks.cpu.openvino import OpenVino
from benchmarks.cpu.ours import Ours
from benchmarks.cpu.runner import Job, Runner, jobs
from benchmarks.timing import Seconds

_log = logging.getLogger("benchmarks")
_ALL = ("passages", "documents", "prefill", "decode")
_OURS = {"float32": {}, "bfloat16": {"dtype": "bfloat16"}, "int8": {"quantization": "int8"}}
# The mean gap from our float32 that is allowed, in nats a token. The wider ones only show that a
# runtime which rounds ran the same model.
_EXACT, _ROUNDED = 1e-3, 0.5


@dataclass
class _Entry:
    remote: Remote
    job: Job
    setting: Any = None
    gap: float = 0.0
    seconds: list[float] = field(default_factory=list)

    def time(self, setting: Any) -> tuple[float, np.ndarray]:
        return self.remote.call(Runner.time, self.job, setting)

    def tune(self, expected: np.ndarray | None) -> np.ndarray:
        """Warm up, measure the gap from `expected`, and find the fastest setting."""
        settings = self.remote.call(methodcaller("settings", self.job))
        _, answer = self.time(settings[0])
        self.gap = 0.0 if expected is None else float(abs(answer - expected).mean())
        self.setting = settings[0]
        if len(settings) > 1:
            self.setting = min(settings, key=lambda each: min(self.time(each)[0] for _ in range(2)))
        return answer

    def figures(self) -> dict[str, Any]:
        seconds = Seconds.of(self.seconds)
        speed = {"seconds": asdict(seconds), "tokens_per_second": self.job.tokens / seconds.median}
        return speed | {"setting": self.setting, "gap": self.gap}


def _runners(
    model: str, peers: Sequence[str], length: int
) -> dict[str, tuple[Callable[[], Runner], Sequence[str], float]]:
    """By name: how to build each, its jobs and its tolerance. The first is the reference."""
    runners: dict[str, tuple[Callable[[], Runner], Sequence[str], float]] = {
        name: (partial(Ours, model, options), _ALL[2:] if name == "int8" else _ALL, _ROUNDED)
        for name, options in _OURS.items()
    }
    if "openvino" in peers:
        runners["OpenVINO"] = partial(OpenVino, model), _ALL[:2], _EXACT
    if "llama.cpp" in peers:
        for kind in ("F32", "BF16", "F16", "Q8_0"):
            names = _ALL[2:] if kind in ("F16", "Q8_0") else ["prefill"]
            runners[f"llama.cpp {kind}"] = partial(LlamaCpp, model, kind, length), names, _ROUNDED
    return runners


def measure(
    model: str, peers: Sequence[str], text: str, length: int, repeats: int, threads: int | None
) -> dict[str, Any]:
    """`text` is for the perplexity. The result is fit for JSON."""
    work, expected = jobs(length), dict[str, np.ndarray]()
    remotes, absent, entries = {}, {}, dict[str, dict[str, _Entry]]()
    with ExitStack() as cleanup:
        for name, (build, job_names, tolerance) in _runners(model, peers, length).items():
            _log.info("loading and tuning %s", name)
            remote = remotes[name] = Remote(name, build, threads)
            cleanup.callback(remote.stop)
            try:
                remote.start()
            except Absent as reason:
                absent[name] = str(reason)
                continue
            for job in job_names:
                entry = _Entry(remote, work[job])
                expected.setdefault(job, entry.tune(expected.get(job)))
                if entry.gap <= tolerance:
                    entries.setdefault(job, {})[name] = entry
                else:
                    absent[f"{name} on {job}"] = f"it differs by {entry.gap:.2g} nats a token"

        ours, limits = remotes["float32"], []
        for number in range(repeats):
            _log.info("round %d", number + 1)
            limits.append(ours.call(Ours.limits))
            for entry in (each for own in entries.values() for each in own.values()):
                entry.seconds.append(entry.time(entry.setting)[0])
        peaks, bandwidths = zip(*limits, strict=True)
        return {
            "models": {name: remotes[name].call(Ours.info) for name in _OURS},
            "peak_flops_per_second": peaks[0] and max(peaks),
            "memory_bytes_per_second": max(bandwidths),
            "perplexity": {
                name: remotes[name].call(Ours.perplexity, text, 2 * length)
                for name in ("float32", "int8")
            },
            "jobs": {
                job: {
                    "tokens": work[job].tokens,
                    "necessary_flops": None
                    if job == "decode"
                    else ours.call(Ours.flops, work[job]),
                    "results": {name: entry.figures() for name, entry in own.items()},
                }
                for job, own in entries.items()
            },
            "absent": absent,
        }
