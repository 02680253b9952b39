"""OpenAI's decisions: questions about one input, answered by scoring their options' own words."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise, starmap
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from logitpack.api.choose import label_logprobs
from logitpack.arguments import each_request, numbered
from logitpack.errors import InputError
from logitpack.model import Model
from logitpack.results import Choice
from logitpack.serving.decision_template import (
    DEFAULT_TEMPLATE,
    YES_OR_NO,
    Option,
    Prompt,
    render,
)
from logitpack.serving.replies import HTTPError, json_response
from logitpack.serving.requests import Handle, RequestBody, RequestHandle, check_size
from logitpack.text.offsets import common_prefix
from logitpack.threads import sized_work

router = APIRouter()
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


_AnyQuestion = Annotated[
    PredicateQuestion | ChoiceQuestion | ScoreQuestion,
    Field(discriminator="type"),
    _typed("predicate", "choice", "score"),
]


class DecisionRequest(RequestBody):
    input: list[_Item] = Field(fail_fast=True)
    questions: list[_AnyQuestion] = Field(min_length=1, max_length=_MAX_QUESTIONS, fail_fast=True)
    # These cannot change an answer.
    model: str = ""
    prompt_cache_key: str = ""
    prompt_cache_options: dict[str, Any] = Field({})
    safety_identifier: str = ""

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


class _Prompts(NamedTuple):
    """Those of one question."""

    own: Prompt
    blank: Prompt | None  # For calibration, the same with no input and no instructions.


@router.post("/v1/decisions")
async def decisions(handle: Handle) -> Response:
    body = await handle.read(DecisionRequest)
    model = handle.model
    text, options = await handle.parse(
        lambda: (body.text(), [question.options() for question in body.questions])
    )
    _admit(handle, list(map(len, options)))
    try:
        await sized_work(handle.size, partial(_check_input, handle, text, len(options)))
        prompts = await handle.parse(partial(_prompts, handle, text, body.questions, options))
        await sized_work(handle.size, lambda: each_request(partial(_check_labels, model), prompts))
        choices = await _choose(handle, prompts)
    except InputError as error:
        if error.request is None:
            raise
        name = body.questions[error.request].name
        place = f"question {error.request}" + (f" ({name!r:.60})" if name else "")
        raise HTTPError(400, f"{place}: {error.reason}", "questions") from None

    def reply() -> dict[str, Any]:
        answers = [
            {"type": question.type, "name": question.name}
            | question.answer(_probabilities(each, choices))
            for question, each in zip(body.questions, prompts, strict=True)
        ]
        usage = _usage(choices.values(), model.is_encoder_decoder)
        return {"model": handle.state.model_name, "answers": answers, "usage": usage}

    size = len(text) * len(options) + 32 * sum(map(len, options))
    return await json_response(size, await sized_work(size, reply))


def _admit(handle: RequestHandle, counts: list[int]) -> None:
    """Each option takes a place in the queue, and --max-prompts limits those of one question."""
    if (total := sum(counts)) > (most := handle.state.limits.queue):
        raise HTTPError(
            413,
            f"the questions have {total} options in all, but the limit is {most}; "
            f"ask fewer at once, or serve with --max-queue {total}",
            "questions",
        )
    for count in counts:
        handle.admit(count)


def _check_input(handle: RequestHandle, text: str, questions: int) -> None:
    """Each question's prompt repeats the input, so this comes before any is built."""
    _check_length(handle.model, text, "the input")
    if (size := len(text) * questions) > handle.state.limits.body_mib << 20:
        raise HTTPError(
            413,
            f"{questions} questions each repeat the input, which makes {size:,} characters; "
            f"ask fewer at once, or serve with --max-body-mib {-(-size // 2**20)}",
            "questions",
        )


def _check_labels(model: Model, prompts: _Prompts) -> None:
    _check_length(model, max(prompts.own.labels, key=len), "an option")


def _check_length(model: Model, text: str, name: str) -> None:
    """Refuse a text that is too long by itself. `choose` checks the prompt with its labels."""
    limit = model.max_length
    if len(text) > limit and len(model.encode([text], truncate_to=limit + 1)[0]) > limit:
        raise InputError(
            f"{name} has more tokens than the model's max_length of {limit}; "
            "shorten it, or raise --max-length if the model has more positions"
        )


def _prompts(
    handle: RequestHandle,
    text: str,
    questions: Sequence[_AnyQuestion],
    options: Sequence[Sequence[Option]],
) -> list[_Prompts]:
    source = handle.state.settings.decision_template or DEFAULT_TEMPLATE

    def prompts(index: int) -> _Prompts:
        kind, instructions = questions[index].type, _text(questions[index].instructions)
        own = render(source, text, instructions, kind, options[index])
        return _Prompts(
            own, render(source, "", "", kind, options[index]) if own.calibrate else None
        )

    return each_request(prompts, range(len(questions)))


async def _choose(handle: RequestHandle, prompts: list[_Prompts]) -> dict[Prompt, Choice]:
    """All go in one call, so that they share the input. Equal prompts are scored once."""
    is_chat = bool(getattr(handle.model.tokenizer, "chat_template", None))

    def arguments() -> tuple[dict[Prompt, int], list[tuple[Any, Sequence[str]]]]:
        owners: dict[Prompt, int] = {}
        for index, pair in enumerate(prompts):
            for prompt in filter(None, pair):
                owners.setdefault(prompt, index)
        return owners, [_for_model(prompt, is_chat) for prompt in owners]

    owners, pairs = await handle.parse(arguments)
    with numbered(list(owners.values())):
        choices = await handle.model.choose_async(*zip(*pairs, strict=True))
    return dict(zip(owners, choices, strict=True))


def _for_model(prompt: Prompt, is_chat: bool) -> tuple[Any, Sequence[str]]:
    """In a chat, the answer's prefix belongs to the assistant's turn."""
    prefix, labels = prompt.answer_prefix, prompt.labels
    if is_chat:
        replies = [f"{prefix} {label}" for label in labels] if prefix else labels
        return [{"role": "user", "content": prompt.text}], replies
    return (f"{prompt.text}\n{prefix}" if prefix else prompt.text), labels


def _probabilities(prompts: _Prompts, choices: dict[Prompt, Choice]) -> list[float]:
    """Calibration divides each label's probability by the one it has after the blank prompt."""
    own = choices[prompts.own].scores
    # `Choice.probabilities` would underflow for a label that is far longer than the others.
    logprobs = label_logprobs([s.token_ids for s in own], [s.token_logprobs for s in own])
    if prompts.blank:
        logprobs -= [score.logprob for score in choices[prompts.blank].scores]
    weights = np.exp(logprobs - logprobs.max())
    return list((weights / weights.sum()).tolist())


def _usage(choices: Iterable[Choice], is_encoder_decoder: bool) -> dict[str, Any]:
    """The tokens of the prompts and the labels. A beginning that several share counts once."""
    labels = defaultdict[tuple[int, ...], list[list[int]]](list)  # by prompt
    for choice in choices:
        context = tuple(choice.scores[0].context_ids.tolist())
        labels[context] += [score.token_ids.tolist() for score in choice.scores]
    # An encoder reads each prompt whole.
    tokens = sum(map(len, labels)) if is_encoder_decoder else _distinct_tokens(labels)
    tokens += sum(map(_distinct_tokens, labels.values()))
    return {
        "input_tokens": tokens,
        # The engine counts the hits of its prefix cache only in total, for /metrics.
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": 0,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": tokens,
    }


def _distinct_tokens(sequences: Iterable[Sequence[int]]) -> int:
    ordered = sorted(sequences, key=tuple)
    return sum(map(len, ordered)) - sum(starmap(common_prefix, pairwise(ordered)))
