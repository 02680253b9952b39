"""Times one task for logitpack and its peers, each in a process of its own."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.contenders.contender import Absent
from benchmarks.contenders.remote import Remote
from benchmarks.cpu.turns import Entry, speed_up, summary, take_turns
from benchmarks.encoders.contenders import PEERS, Inputs, Ours, SentenceTransformers, Setting, Task
from logitpack.arrays import Floats
from logitpack.errors import InputError

TOLERANCE = 1e-3

_log = logging.getLogger("benchmarks")
_WARM_UP_INPUTS = 8
_PATIENCE = 2  # sizes in a row that are no better


def measure(
    task: Task,
    model: str,
    inputs: Inputs,
    peers: Mapping[str, Path | None],
    batch_sizes: Sequence[int],
    rounds: int,
    threads: int | None,
) -> dict[str, Any]:
    """`peers` gives the packages of those that have their own. The result is fit for JSON."""
    with ExitStack() as cleanup:
        remotes, absent = {}, {}
        for name, packages in peers.items():
            remotes[name] = Remote(name, partial(PEERS[name], task, model), threads, packages)
            cleanup.callback(remotes[name].stop)
        _log.info("%s: loading", task)
        with ThreadPoolExecutor() as pool:  # Imports and exports take long, and use one core each.
            loads = {name: pool.submit(remote.start) for name, remote in remotes.items()}
        for name, load in loads.items():
            try:
                load.result()
            except Absent as reason:
                absent[name] = str(reason)
                del remotes[name]
        if not remotes:
            raise InputError(f"no peer can run: {'; '.join(absent.values())}")
        infos = {name: own.call(SentenceTransformers.info) for name, own in remotes.items()}
        max_length = next(iter(infos.values()))["max_length"]
        ours = Remote("logitpack", partial(Ours, task, model, max_length), threads)
        cleanup.callback(ours.stop)

        entries, sweeps = {"logitpack": Entry(ours)}, {}
        expected = entries["logitpack"].run(inputs).values  # It is also the warm-up.
        tokens = ours.call(Ours.tokens_computed)
        for name, remote in remotes.items():
            _log.info("%s: tuning %s", task, name)
            sweep = sweeps[name] = _Sweep(remote, inputs, expected)
            entries[name] = Entry(remote, sweep.search(infos[name]["graphs"], batch_sizes))
        _log.info("%s: timing", task)
        seconds, _ = take_turns(list(entries.values()), inputs, rounds, lambda: None)
        infos["logitpack"] = ours.call(Ours.info)

    rows = []
    for (name, entry), own in zip(entries.items(), seconds, strict=True):
        gap = sweeps[name].gaps[entry.setting] if name in sweeps else 0.0
        rows.append(
            {
                "runtime": name,
                "info": infos[name],
                "setting": entry.setting and entry.setting._asdict(),
                "sweep": sweeps[name].trials() if name in sweeps else [],
                "inputs_per_second": summary(len(inputs) / each for each in own),
                "tokens_per_second": summary(tokens / each for each in own),
                "speed_up": speed_up(seconds[0], own),
                "gap": gap,
                "agrees": gap <= TOLERANCE,
            }
        )
    return {"model": model, "inputs": len(inputs), "tokens": tokens, "rows": rows, "absent": absent}


class _Sweep:
    """Each trial takes all the inputs, since fewer of them would need more padding."""

    def __init__(self, remote: Remote, inputs: Inputs, expected: Floats) -> None:
        self._remote, self._inputs, self._expected = remote, inputs, expected
        self.seconds: dict[Setting, float] = {}
        self.gaps: dict[Setting, float] = {}

    def search(self, graphs: Sequence[str], batch_sizes: Sequence[int]) -> Setting:
        """Sizes are tried in order with the first graph, and then the best with the others."""
        sizes = sorted(batch_sizes)
        for graph in graphs:
            Entry(self._remote, Setting(sizes[0], graph)).run(self._inputs[:_WARM_UP_INPUTS])
        for index, size in enumerate(sizes):
            self._try(Setting(size, graphs[0]))
            if index - sizes.index(self._best().batch_size) == _PATIENCE:
                break
        for graph in graphs[1:]:
            self._try(self._best()._replace(graph=graph))
        return self._best()

    def trials(self) -> list[dict[str, Any]]:
        return [
            setting._asdict() | {"seconds": seconds, "gap": self.gaps[setting]}
            for setting, seconds in self.seconds.items()
        ]

    def _try(self, setting: Setting) -> None:
        outcome = Entry(self._remote, setting).run(self._inputs)
        self.seconds[setting] = outcome.seconds
        self.gaps[setting] = float(abs(outcome.values - self._expected).max())

    def _best(self) -> Setting:
        """The fastest of those that agree with logitpack, or else of all."""
        agreeing = [setting for setting, gap in self.gaps.items() if gap <= TOLERANCE]
        return min(agreeing or self.seconds, key=self.seconds.__getitem__)
