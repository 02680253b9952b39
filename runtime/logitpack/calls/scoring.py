"""`score` and `score_documents`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from logitpack.arguments import each_request, listed
from logitpack.calls.calls import Calls, Details, check_callback, naming
from logitpack.errors import InputError
from logitpack.results import Score
from logitpack.running.readers import Predictions, ReadPredictions, Values
from logitpack.scheduling.batches import Request
from logitpack.scheduling.plan import Ids

OnScore = Callable[[int, Score], object] | None


def score(calls: Calls, pairs: Any, details: Details, on_result: OnScore) -> list[Score]:
    def fit(pair: tuple[Ids, Ids]) -> Ids:
        context, tokens = pair
        if len(tokens) > calls.max_length:
            raise InputError(
                f"the continuation has {len(tokens)} tokens, but max_length is {calls.max_length}; "
                "raise that, or use score_documents"
            )
        return context[-(calls.max_length + (calls.decoder_start is None) * (1 - len(tokens))) :]

    check_callback(on_result)
    encoded = calls.inputs.pairs(listed("pairs", pairs))
    contexts = each_request(fit, encoded)
    cut = [len(kept) < len(given) for kept, (given, _) in zip(contexts, encoded, strict=True)]
    calls.warn_of_truncation(sum(cut), len(cut))
    requests = [
        _request(calls, *pair) for pair in zip(contexts, (b for _, b in encoded), strict=True)
    ]
    scores: dict[int, Score] = {}
    with calls.reading(ReadPredictions(details.top_k), requests) as results:
        for index, values in results:
            scores[index] = _score(contexts[index], encoded[index][1], values, details, cut[index])
            if on_result:
                on_result(index, scores[index])
    return [scores[index] for index in range(len(requests))]


def score_documents(
    calls: Calls, texts: Any, details: Details, bos_per_window: bool, on_result: OnScore
) -> list[Score]:
    check_callback(on_result)
    documents = calls.inputs.documents(listed("texts", texts))
    starts = each_request(lambda _: calls.inputs.start(), documents)
    requests, owners, parts = list[Request](), list[int](), list[range]()
    for index, tokens in enumerate(documents):
        own = [
            _request(calls, *each)
            for each in windows(starts[index], tokens, calls.max_length, bos_per_window)
        ]
        parts.append(range(len(requests), len(requests) + len(own)))
        requests += own
        owners += [index] * len(own)

    scores: dict[int, Score] = {}
    found: dict[int, Values] = {}
    left = [len(own) for own in parts]
    top = np.empty((0, details.top_k), np.float32)
    nothing = Predictions(top[:, 0], top, top.astype(np.int32), top[:, 0])

    def finish(index: int) -> None:
        pieces = zip(nothing, *(found.pop(part) for part in parts[index]), strict=True)
        values = tuple(map(np.concatenate, pieces))
        scores[index] = _score(starts[index], documents[index], values, details, truncated=False)
        if on_result:
            on_result(index, scores[index])

    with calls.reading(ReadPredictions(details.top_k), requests) as results:
        for index in (index for index, own in enumerate(parts) if not own):
            finish(index)
        for part, values in naming(results, owners.__getitem__):
            found[part] = values
            left[owners[part]] -= 1
            if not left[owners[part]]:
                finish(owners[part])
    return [scores[index] for index in range(len(documents))]


def windows(start: Ids, tokens: Ids, length: int, start_each: bool) -> Iterator[tuple[Ids, Ids]]:
    """(context, targets) as in lm-eval: each token is a target once; the last window is full."""
    stream = np.concatenate([start, tokens])
    for first in range(0, len(tokens), length):
        stop = min(first + length, len(tokens))
        context = stream[max(stop - length, 0) : first + 1]
        yield np.concatenate([start, context[1:]]) if start_each else context, tokens[first:stop]


def _request(calls: Calls, context: Ids, tokens: Ids) -> Request:
    before, source = calls.fed_to(context)
    return Request(np.concatenate([before, tokens[:-1]]), len(before) - 1, tokens, source)


def _score(context: Ids, tokens: Ids, values: Values, details: Details, truncated: bool) -> Score:
    predictions = Predictions(*values)
    return Score(
        context_ids=context,
        token_ids=tokens,
        is_greedy=bool((predictions.top_ids[:, 0] == tokens).all()),
        truncated=truncated,
        **details.fields(predictions),
    )
