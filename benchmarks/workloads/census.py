"""A workload's size in tokens, and how lm-eval's `hf` back end will batch it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.workloads.window import Window
from benchmarks.workloads.workload import Kind


class Group(NamedTuple):
    """Requests that are fed the same tokens, which the logits cache runs as one sequence."""

    length: int
    requests: list[int]


@dataclass(frozen=True)
class Census:
    fed: list[int]  # tokens, for each request
    scored: list[int]
    groups: list[Group]  # longest first
    longest: int  # of any one forward
    flops: int | None  # the necessary arithmetic, where it is known beforehand

    @classmethod
    def of(cls, kind: Kind, windows: Sequence[Sequence[Window]], flops: int | None) -> "Census":
        """`windows` are those of each request: one, except in a long document."""
        fed = [sum(len(window.ids) for window in own) for own in windows]
        scored = [sum(len(each.ids) - each.first_wanted for each in own) for own in windows]
        members: dict[bytes | int, list[int]] = defaultdict(list)
        for index, own in enumerate(windows):
            members[own[0].ids.tobytes() if kind == "loglikelihood" else index].append(index)
        groups = sorted((Group(fed[each[0]], each) for each in members.values()), reverse=True)
        longest = max((len(window.ids) for own in windows for window in own), default=0)
        return cls(fed, scored, groups, longest, flops)

    def mixed(self) -> list[int]:
        """Requests whose group scores different numbers of tokens.

        lm-eval 0.4.13's logits cache reads the shorter of these from the wrong positions.
        """
        return [
            index
            for group in self.groups
            if len({self.scored[each] for each in group.requests}) > 1
            for index in group.requests
        ]


def middle(groups: Sequence[Group], count: int) -> Sequence[Group]:
    """Those of about the median length."""
    start = max(0, (len(groups) - count) // 2)
    return groups[start : start + count]


def requests_in(groups: Iterable[Group]) -> list[int]:
    return sorted(index for group in groups for index in group.requests)


def slots(groups: Sequence[Group], batch_size: int) -> int:
    """Tokens run, with each batch padded to its longest."""
    batches = (groups[start : start + batch_size] for start in range(0, len(groups), batch_size))
    return sum(batch[0].length * len(batch) for batch in batches)
