"""Times logitpack's types beside each other and OpenVINO, each in a process of its own."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from benchmarks import arithmetic
from benchmarks.contenders.contender import Absent
from benchmarks.contenders.remote import Remote
from benchmarks.cpu.openvino import OpenVino
from benchmarks.cpu.ours import Ours
from benchmarks.cpu.runner import Job, Outcome, Scoring
from benchmarks.cpu.turns import fastest, share, speed_up, summary, take_turns

TYPES = {"float32": {}, "bfloat16": {"dtype": "bfloat16"}, "int8": {"quantization": "int8"}}

_log = logging.getLogger("benchmarks")
# The mean gap from our float32 that is allowed, in nats a token. The wider one only shows that a
# runtime which rounds ran the same model.
_EXACT, _ROUNDED = 1e-3, 0.5


def measure(
    model: str,
    others: Sequence[str],
    jobs: Mapping[str, Job],
    text: str,
    length: int,
    rounds: int,
    threads: int | None,
) -> dict[str, Any]:
    """`others` run beside float32. `text` is for int8's perplexity. The result is fit for JSON."""
    remotes, absent, rows = {}, {}, []
    with ExitStack() as cleanup:
        for name in ("float32", *others):
            _log.info("loading %s", name)
            build = partial(Ours, model, TYPES[name]) if name in TYPES else partial(OpenVino, model)
            remote = Remote(name, build, threads)
            cleanup.callback(remote.stop)
            try:
                remote.start()
                remotes[name] = remote
            except Absent as reason:
                absent[name] = str(reason)
        for name, job in jobs.items():
            _log.info("timing %s", name)
            rows += [{"job": name} | row for row in _compare(remotes, job, rounds)]
        return {
            "models": {name: own.call(Ours.info) for name, own in remotes.items() if name in TYPES},
            "perplexity": {
                name: remotes[name].call(Ours.perplexity, text, 2 * length)
                for name in (("float32", "int8") if "int8" in remotes else ())
            },
            "rows": rows,
            "absent": absent,
        }


def _compare(remotes: Mapping[str, Remote], job: Job, rounds: int) -> list[dict[str, Any]]:
    """A row for each runtime that can do the job. The first is the reference."""
    entries = {
        name: fastest(remote, remote.call(methodcaller("settings", job)), job)
        for name, remote in remotes.items()
        if name in TYPES or isinstance(job, Scoring)
    }
    answers = [_answer(entry.run(job)) for entry in entries.values()]  # It is also the warm-up.
    peak = partial(remotes["float32"].call, Ours.peak_flops)
    seconds, peaks = take_turns(list(entries.values()), job, rounds, peak)
    rows = []
    for (name, entry), answer, own in zip(entries.items(), answers, seconds, strict=True):
        gap = float(abs(answer - answers[0]).mean())
        rows.append(
            {
                "runtime": name,
                "setting": entry.setting,
                "tokens": job.tokens,
                "tokens_per_second": summary(job.tokens / each for each in own),
                # Our other types are set against float32, and float32 against a peer.
                "speed_up": speed_up(own, seconds[0])
                if name in TYPES
                else speed_up(seconds[0], own),
                "gap": gap,
                "agrees": gap <= (_ROUNDED if name in TYPES else _EXACT),
            }
        )
    if isinstance(job, Scoring):
        architecture = remotes["float32"].call(Ours.architecture)
        tree = arithmetic.Tree.of(job.windows)
        flops = arithmetic.pruned_flops(architecture, tree)
        rows[0] |= {"necessary_flops": flops, "peak_flops_per_second": peaks}
        rows[0]["share"] = share(flops, seconds[0], peaks)
    return rows


def _answer(outcome: Outcome) -> np.ndarray:
    """After its first token, a runtime that rounds may generate another text."""
    return outcome.logprobs[:, 0] if outcome.token_ids.size else outcome.logprobs
