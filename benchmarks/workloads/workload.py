"""Requests of one kind, in lm-eval's terms."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

# The names of lm-eval's three methods, and whole logits for rows of ids.
Kind = Literal["loglikelihood", "loglikelihood_rolling", "generate_until", "logits"]
Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Workload:
    name: str
    kind: Kind
    requests: list[Arguments]

    def only(self, indices: Iterable[int]) -> "Workload":
        return replace(self, requests=[self.requests[index] for index in indices])


def by_kind(name: str, requests: Iterable[tuple[Kind, Arguments]]) -> list[Workload]:
    kinds: dict[Kind, list[Arguments]] = defaultdict(list)
    for kind, arguments in requests:
        kinds[kind].append(arguments)
    return [
        Workload(name if len(kinds) == 1 else f"{name}:{kind}", kind, own)
        for kind, own in kinds.items()
    ]
