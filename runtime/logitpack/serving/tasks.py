"""The model's work on one prompt. Tasks of one kind run together, in one call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from logitpack.arrays import Ids
from logitpack.model import Model
from logitpack.results import Generation, Score

Result = TypeVar("Result")
OnResult = Callable[[int, Any], None]  # it may raise, to end the call


class Task(ABC, Generic[Result]):
    most_per_call: ClassVar[int | None] = None

    @property
    @abstractmethod
    def cost(self) -> int:
        """In tokens, to compare with tasks of the same kind."""

    @classmethod
    @abstractmethod
    def run(cls, model: Model, tasks: Sequence[Self], on_result: OnResult) -> None: ...


@dataclass(frozen=True)
class Scoring(Task[Score]):
    context: Ids
    continuation: Ids
    top_logprobs: int  # the result may have more

    @property
    def cost(self) -> int:
        return len(self.context) + len(self.continuation)

    @classmethod
    def run(cls, model: Model, tasks: Sequence[Self], on_result: OnResult) -> None:
        model.score(
            [(task.context, task.continuation) for task in tasks],
            top_logprobs=max(task.top_logprobs for task in tasks),
            on_result=on_result,
        )


@dataclass(frozen=True)
class Generating(Task[Generation]):
    prompt: Ids
    options: Mapping[str, Any]  # `generate`'s per-prompt keywords, the same ones in every task
    top_logprobs: int

    @property
    def cost(self) -> int:
        return int(self.options["max_new_tokens"])

    @classmethod
    def run(cls, model: Model, tasks: Sequence[Self], on_result: OnResult) -> None:
        options: dict[str, Any] = {
            name: [task.options[name] for task in tasks] for name in tasks[0].options
        }
        model.generate(
            [task.prompt for task in tasks],
            top_logprobs=max(task.top_logprobs for task in tasks),
            on_result=on_result,
            **options,
        )


@dataclass(frozen=True)
class Embedding(Task[list[float]]):
    prompt: Ids

    most_per_call = 64  # `hidden_states` gives no early results, so all wait for the last

    @property
    def cost(self) -> int:
        return len(self.prompt)

    @classmethod
    def run(cls, model: Model, tasks: Sequence[Self], on_result: OnResult) -> None:
        states = model.hidden_states([task.prompt for task in tasks], positions="last")
        for index, state in enumerate(states):
            on_result(index, state.tolist())
