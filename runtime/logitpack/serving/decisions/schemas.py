"""The body of a request for decisions, and the answer that each kind of question gets."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from logitpack.model import Model
from logitpack.serving.decisions.template import (
    YES_OR_NO,
    Option,
)
from logitpack.serving.requests import RequestBody, check_size
from logitpack.serving.schemas import OpenAIRequest

_MAX_QUESTIONS = 400
_MAX_CHOICES = 255


def _typed(*types: str) -> BeforeValidator:
    """Checks an object's `type`, which only a message may leave out."""

    def checked(given: Any) -> Any:
        if isinstance(given, dict) and "role" in given and given.get("type") is None:
            given = given | {"type": "message"}
        kind = given.get("type") if isinstance(given, dict) else None
        if kind == "input_image":
            raise ValueError("this server decides about text only; describe the image in words")
        if kind not in types:
            raise ValueError(f"give an object whose type is one of {', '.join(types)}")
        return given

    return BeforeValidator(checked)


def _object_with(key: str) -> BeforeValidator:
    def checked(given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError(f'give an object such as {{"{key}": "..."}}')
        return given

    return BeforeValidator(checked)


class TextPart(RequestBody):
    type: Literal["input_text", "output_text"]
    text: str
    prompt_cache_breakpoint: dict[str, Any] | None = None  # The prefix cache needs no marks.


class RefusalPart(RequestBody):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class JSONPart(RequestBody):
    type: Literal["input_json"]
    data: dict[str, Any] | list[Any]

    @property
    def text(self) -> str:
        return json.dumps(self.data, ensure_ascii=False)


def _as_parts(given: Any) -> Any:
    if not isinstance(given, str | list):
        raise ValueError("give text, or a list of parts")
    return [{"type": "input_text", "text": given}] if isinstance(given, str) else given


_Part = Annotated[
    TextPart | JSONPart | RefusalPart,
    Field(discriminator="type"),
    _typed("input_text", "input_json", "output_text", "refusal"),
]
_Parts = Annotated[list[_Part], Field(fail_fast=True), BeforeValidator(_as_parts)]


def _text(parts: _Parts) -> str:
    return "\n".join(part.text for part in parts)


class Message(RequestBody):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: _Parts
    phase: Literal["commentary", "final_answer"] | None = None

    def line(self) -> str:
        return f"{self.role}{_note(self.phase)}: {_text(self.content)}"


class _ToolItem(RequestBody):
    call_id: str
    id: str = ""
    status: Literal["in_progress", "completed", "incomplete"] | None = None


class ToolCall(_ToolItem):
    name: str
    namespace: str = ""

    def _line(self, arguments: str) -> str:
        name = f"{self.namespace}.{self.name}" if self.namespace else self.name
        return f"tool call {self.call_id}{_note(self.status)}: {name}({arguments})"


class FunctionCall(ToolCall):
    type: Literal["function_call"]
    arguments: str

    def line(self) -> str:
        return self._line(self.arguments)


class CustomToolCall(ToolCall):
    type: Literal["custom_tool_call"]
    input: str

    def line(self) -> str:
        return self._line(self.input)


class ToolOutput(_ToolItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    output: _Parts

    def line(self) -> str:
        return f"tool output {self.call_id}{_note(self.status)}: {_text(self.output)}"


def _note(word: str | None) -> str:
    return f" ({word})" if word else ""


_Item = Annotated[
    Message | FunctionCall | CustomToolCall | ToolOutput,
    Field(discriminator="type"),
    _typed(
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ),
]


class _Question(RequestBody):
    instructions: _Parts
    name: str | None = None

    def text(self) -> str:
        return _text(self.instructions)


class PredicateQuestion(_Question):
    type: Literal["predicate"]

    def options(self) -> Sequence[Option]:
        return YES_OR_NO

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        return {"probability": probabilities[0]}


class ChoiceOption(RequestBody):
    value: str | bool
    description: str = ""

    @field_validator("value", mode="before")
    @classmethod
    def _string_or_boolean(cls, value: Any) -> Any:
        if not isinstance(value, str | bool):
            raise ValueError("give a string or a boolean")
        return value


class ChoiceQuestion(_Question):
    type: Literal["choice"]
    choices: list[Annotated[ChoiceOption, _object_with("value")]] = Field(
        min_length=2, max_length=_MAX_CHOICES, fail_fast=True
    )

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        values = [each.value for each in self.choices]
        if len(set(values)) < len(values):
            raise ValueError(
                f"the value {max(values, key=values.count)!r:.60} is repeated; remove one"
            )
        return self

    def options(self) -> Sequence[Option]:
        return _options([(each.value, each.description) for each in self.choices])

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        return {
            "choice": self.choices[int(np.argmax(probabilities))].value,
            "confidence": _confidence(probabilities),
            "probabilities": [
                {"value": each.value, "probability": probability}
                for each, probability in zip(self.choices, probabilities, strict=True)
            ],
        }


class Level(RequestBody):
    label: str
    description: str = ""


class ScoreQuestion(_Question):
    type: Literal["score"]
    levels: list[Annotated[Level, _object_with("label")]] = Field(min_length=1, fail_fast=True)

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        levels = Counter((each.label, each.description) for each in self.levels)
        (label, _), count = levels.most_common(1)[0]
        if count > 1:
            raise ValueError(f"the level {label!r:.60} is repeated; remove or reword one")
        return self

    def options(self) -> Sequence[Option]:
        return _options([(each.label, each.description) for each in self.levels])

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        return {
            "score": sum(value * each for value, each in enumerate(probabilities)),
            "confidence": _confidence(probabilities),
            "probabilities": [
                {"value": value, "label": each.label, "probability": probabilities[value]}
                for value, each in enumerate(self.levels)
            ],
        }


def _options(given: Sequence[tuple[str | bool, str]]) -> list[Option]:
    """If a value is blank, or two would read alike as true and "true" do, all become JSON."""
    texts = [value.strip() if isinstance(value, str) else json.dumps(value) for value, _ in given]
    if not all(texts) or len(set(texts)) < len(texts):
        texts = [json.dumps(value, ensure_ascii=False) for value, _ in given]
    return [Option(text, about.strip()) for text, (_, about) in zip(texts, given, strict=True)]


def _confidence(probabilities: list[float]) -> float:
    """The best probability, rescaled so that an even spread gives 0 and certainty gives 1."""
    count = len(probabilities)
    return max(count * max(probabilities) - 1, 0) / (count - 1) if count > 1 else 1.0


Question = Annotated[
    PredicateQuestion | ChoiceQuestion | ScoreQuestion,
    Field(discriminator="type"),
    _typed("predicate", "choice", "score"),
]


class DecisionRequest(OpenAIRequest):
    input: list[_Item] = Field(fail_fast=True)
    questions: list[Question] = Field(min_length=1, max_length=_MAX_QUESTIONS, fail_fast=True)

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any, info: ValidationInfo[Model]) -> Any:
        if not isinstance(given, str | list):
            raise ValueError("give text, or a list of messages")
        check_size("input", given, info.context)
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def text(self) -> str:
        """A conversation is what the questions are about, so it becomes a transcript."""
        match self.input:
            case [Message(role="user", content=content)]:
                return _text(content)
        return "\n".join(item.line() for item in self.input)
