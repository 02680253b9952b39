"""OpenAI's decisions: questions about one input, answered by scoring their options' own words."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from fastapi import APIRouter, Response
from numpy.typing import NDArray

from logitpack.api.choose import label_logprobs
from logitpack.arguments import each_request, numbered
from logitpack.errors import InputError
from logitpack.model import Model
from logitpack.results import Choice
from logitpack.serving.decisions.schemas import DecisionRequest, Question
from logitpack.serving.decisions.template import DEFAULT_TEMPLATE, Option, Prompt, render
from logitpack.serving.replies import HTTPError, json_response
from logitpack.serving.requests import Handle, RequestHandle
from logitpack.text.offsets import common_prefix
from logitpack.text.pairs import label_pairs
from logitpack.threads import sized_work

router = APIRouter()


class _Prompts(NamedTuple):
    """Those of one question."""

    own: Prompt
    blank: Prompt | None  # For calibration, the same with no input and no instructions.


@router.post("/v1/decisions")
async def decisions(handle: Handle) -> Response:
    body = await handle.read(DecisionRequest)
    handle.refuse_encoder()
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
    if (longest := max(counts)) > (most := handle.state.limits.prompts):
        raise HTTPError(
            413,
            f"a question has {longest} options, but the limit is {most}; "
            f"give fewer, or serve with --max-prompts {longest}",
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
    questions: Sequence[Question],
    options: Sequence[Sequence[Option]],
) -> list[_Prompts]:
    source = handle.state.settings.decision_template or DEFAULT_TEMPLATE

    def prompts(index: int) -> _Prompts:
        kind, instructions = questions[index].type, questions[index].text()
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
        if prefix:  # A label follows the prefix as it would follow a prompt of text.
            pairs = label_pairs(prefix, labels, join=None, tokenizer=None, for_encoder=False)
            labels = tuple(start.given + label for start, label in pairs)
        return [{"role": "user", "content": prompt.text}], labels
    return (f"{prompt.text}\n{prefix}" if prefix else prompt.text), labels


def _probabilities(prompts: _Prompts, choices: dict[Prompt, Choice]) -> list[float]:
    """Calibration divides each label's probability by the one it has after the blank prompt."""
    logprobs = _logprobs(choices[prompts.own])
    if prompts.blank:
        logprobs -= _logprobs(choices[prompts.blank])
    weights = np.exp(logprobs - logprobs.max())
    return list((weights / weights.sum()).tolist())


def _logprobs(choice: Choice) -> NDArray[np.float64]:
    """`Choice.probabilities` would underflow for a label that is far longer than the others."""
    scores = choice.scores
    logprobs = label_logprobs([s.token_ids for s in scores], [s.token_logprobs for s in scores])
    # If longer labels seem to take all of one's probability, that is float32's rounding.
    least = np.array([each.logprob for each in scores]) + np.log(np.finfo(np.float32).eps)
    return np.asarray(np.maximum(logprobs, least))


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
