"""Finds the request behind a NaN. A masked NaN still spreads, so its neighbours show it too."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeVar

from logitpack.errors import Error

Job = TypeVar("Job")
Result = TypeVar("Result")
Results = Generator[tuple[int, Result], None, None]  # with their indices, as they finish


class NotFinite(Exception):
    def __init__(self, suspects: Sequence[int]) -> None:
        self.suspects = suspects


def isolated(
    run: Callable[[Sequence[Job]], Iterator[tuple[int, Result]]],
    jobs: Sequence[Job],
    clear: Callable[[], None],
) -> Results[Result]:
    """What `run` yields. When it raises `NotFinite`, each suspect runs alone, and then the rest."""
    done = bytearray(len(jobs))
    waiting: list[Sequence[int]] = [range(len(jobs))]  # the last runs first
    while waiting:
        indices = waiting.pop()
        is_retry = len(indices) == 1 and bool(waiting)
        try:
            for place, result in run([jobs[index] for index in indices]):
                done[indices[place]] = True
                yield indices[place], result
        except NotFinite as fault:
            clear()
            if is_retry:
                raise Error(
                    "the model gave a NaN or an infinity; check its weights, and if dtype is "
                    "float16, use bfloat16 or float32",
                    indices[0],
                ) from None
            suspects = {indices[place] for place in fault.suspects}
            waiting.append(
                [index for index in indices if not done[index] and index not in suspects]
            )
            waiting += ([index] for index in sorted(suspects, reverse=True))
