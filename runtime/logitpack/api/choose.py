"""`choose`: how the probabilities of labels become a decision."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitpack.api import Frontend, LogprobOptions, check_callback
from logitpack.api.score import score_pairs
from logitpack.arguments import each_request, listed, numbered
from logitpack.arrays import Floats, Ids
from logitpack.engine.call import Pending
from logitpack.errors import Error, InputError
from logitpack.results import Choice, Score
from logitpack.text.inputs import Pair, required
from logitpack.text.offsets import LazyOffsets, common_prefix
from logitpack.text.pairs import checked_labels, label_pairs


def choose(
    frontend: Frontend,
    given: Any,
    labels: Any,
    join: Any,
    options: LogprobOptions,
    on_result: Callable[[int, Choice], object] | None,
) -> Pending[list[Choice]]:
    check_callback(on_result)
    frontend.require("generate")
    if join is not None and not isinstance(join, str):
        raise InputError(f'join must be text, such as " " or "", not {join!r:.60}')
    prompts, tokenizer = listed("prompts", given), required(frontend.inputs.tokenizer)
    sets = _label_sets(labels, len(prompts))
    groups = each_request(
        lambda each: label_pairs(each[0], each[1], join, tokenizer.hf, tokenizer.for_encoder),
        zip(prompts, sets, strict=True),
    )
    owners = [index for index, own in enumerate(sets) for _ in own]
    places = [range(*span) for span in pairwise(accumulate(map(len, sets), initial=0))]
    with numbered(owners):
        read = frontend.inputs.pairs([item for group in groups for item in group])
    checked = each_request(
        lambda index: _label_tokens(sets[index], [read[i] for i in places[index]]), range(len(sets))
    )
    pairs = [pair for own in checked for pair in own]

    scores, choices = dict[int, Score](), dict[int, Choice]()
    left = list(map(len, sets))

    def collect(place: int, score: Score) -> None:
        scores[place], index = score, owners[place]
        left[index] -= 1
        if not left[index]:
            choices[index] = _choice(sets[index], [scores[i] for i in places[index]], index)
            if on_result:
                on_result(index, choices[index])

    with numbered(owners):
        scoring = score_pairs(frontend, pairs, options, collect, owners.__getitem__)
    return Pending(scoring.call, scoring.add, lambda: [choices[i] for i in range(len(prompts))])


def label_logprobs(ids: Sequence[Ids], token_logprobs: Sequence[Floats]) -> NDArray[np.float64]:
    """Each label's log-probability. One whose ids begin longer labels loses what those take."""
    keys = [tuple(each.tolist()) for each in ids]
    indices = {key: index for index, key in enumerate(keys)}
    taken = np.zeros(len(keys))  # This share of each label goes on to a longer one.
    for key, logprobs in zip(keys, token_logprobs, strict=True):
        length = next((n for n in range(len(key) - 1, 0, -1) if key[:n] in indices), 0)
        if length:
            taken[indices[key[:length]]] += np.exp(logprobs[length:].sum(dtype=np.float64))
    totals = np.array([each.sum(dtype=np.float64) for each in token_logprobs])
    with np.errstate(divide="ignore"):
        return np.asarray(totals + np.log1p(-taken.clip(max=1)))


def _label_sets(labels: Any, count: int) -> list[tuple[str, ...]]:
    given = listed("labels", labels)
    if all(isinstance(label, str) for label in given) and (given or count):
        return [checked_labels(given)] * count
    if len(given) != count:
        raise InputError(
            f"labels has {len(given)} entries for {count} prompts; "
            "give one list of texts, or one for each prompt"
        )
    return each_request(checked_labels, given)


def _label_tokens(labels: Sequence[str], pairs: list[Pair]) -> list[Pair]:
    """The pairs, with the tokens of any white space that ends the prompt back in the context."""
    seen: dict[bytes, str] = {}
    for label, pair in zip(labels, pairs, strict=True):
        if (other := seen.setdefault(pair.continuation.tobytes(), label)) != label:
            raise InputError(
                f"the labels {other!r} and {label!r} have the same tokens, so the model cannot "
                "tell them apart; reword one"
            )
    first = pairs[0]
    ids = first.continuation.tolist()
    shared = min(common_prefix(ids, each.continuation[:-1].tolist()) for each in pairs)
    if not shared or not first.offsets:
        return pairs
    count = int((first.offsets()[:shared, 1] == 0).sum())  # These hold none of the label.
    if not count:
        return pairs
    context = np.concatenate([first.context, first.continuation[:count]])

    def moved(pair: Pair) -> Pair:
        assert isinstance(pair.offsets, LazyOffsets)
        offsets = replace(pair.offsets, count=len(pair.continuation) - count)
        return replace(
            pair, context=context, continuation=pair.continuation[count:], offsets=offsets
        )

    return list(map(moved, pairs))


def _choice(labels: Sequence[str], scores: list[Score], request: int) -> Choice:
    logprobs = label_logprobs([s.token_ids for s in scores], [s.token_logprobs for s in scores])
    total = np.logaddexp.reduce(logprobs)
    if total == -np.inf:
        raise Error("the model gives every label a probability of 0; use other labels", request)
    return Choice(
        label=labels[int(logprobs.argmax())],
        probabilities=np.exp(logprobs - total),
        mass=float(np.exp(total)),
        scores=scores,
    )
