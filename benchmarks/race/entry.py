"""One contender on one workload."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.contenders.remote import Remote
from benchmarks.race import tuning
from benchmarks.race.agreement import Agreement
from benchmarks.workloads.census import Census, Group, requests_in
from benchmarks.workloads.workload import Workload

_log = logging.getLogger("benchmarks")


@dataclass
class Entry:
    remote: Remote
    workload: Workload
    census: Census
    groups: Sequence[Group]  # those that it runs: all, or a sample
    batch_size: int = 1
    forecasts: dict[int, float] = field(default_factory=dict)  # seconds, by batch size
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    answers: list[Any] = field(default_factory=list)  # of the last pass
    largest_gap: float = 0.0
    cache_faults: int = 0  # answers that were right only when asked for alone
    disagreement: str | None = None
    failure: str | None = None

    @property
    def indices(self) -> list[int]:
        return requests_in(self.groups)

    def tune(self, sizes: Sequence[int]) -> None:
        """Which also warms it up."""
        if self.workload.kind == "logits":
            sizes = [len(self.groups)]
        self.batch_size = min(sizes)
        if len(sizes) == 1:
            sample = requests_in(tuning.trial(self.groups, 1))
            self.remote.run(self.workload.only(sample), self.batch_size)
            return
        self.forecasts = tuning.search(self.groups, sizes, self._try)
        self.batch_size = min(self.forecasts, key=self.forecasts.__getitem__, default=min(sizes))

    def run(self) -> None:
        done = self.remote.run(self.workload.only(self.indices), self.batch_size)
        self.seconds.append(done.seconds)
        self.answers, self.peak_bytes = done.answers, max(self.peak_bytes, done.peak_bytes)

    def check(self, ours: "Entry", agreement: Agreement) -> None:
        """Compare the last pass with logitpack's."""

        def gaps_of(indices: list[int], answers: list[Any]) -> list[float]:
            expected = [ours.answers[index] for index in indices]
            scored = [self.census.scored[index] for index in indices]
            return agreement.gaps(self.workload.kind, expected, answers, scored)

        answers = dict(zip(self.indices, self.answers, strict=True))
        gaps = dict(zip(answers, gaps_of(self.indices, self.answers), strict=True))
        suspects = [each for each in self.census.mixed() if gaps.get(each, 0) > agreement.tolerance]
        for index in suspects:
            alone = self.remote.run(self.workload.only([index]), 1).answers
            (answers[index],), (gaps[index],) = alone, gaps_of([index], alone)
        self.cache_faults = sum(gaps[index] <= agreement.tolerance for index in suspects)
        self.largest_gap = max(self.largest_gap, *gaps.values())
        if not agreement.holds(self.workload.kind, list(gaps.values())):
            count = sum(gap > agreement.tolerance for gap in gaps.values())
            worst = max(gaps, key=gaps.__getitem__)
            shown = f"{answers[worst]!r:.200} against {ours.answers[worst]!r:.200}"
            shown = f"by {gaps[worst]:.2g}" if self.workload.kind == "logits" else shown
            self.disagreement = f"{count} of {len(gaps)} answers differ; request {worst}: {shown}"

    def _try(self, indices: list[int], batch_size: int) -> float | None:
        try:
            return self.remote.run(self.workload.only(indices), batch_size).seconds
        except Exception as error:  # a peer's libraries raise what they like
            _log.info("%s failed at batch size %d: %s", self.remote.name, batch_size, error)
            return None
