"""Goes through the logits of long texts a slice at a time, so that they are never held whole."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitpack.api.frontend import Frontend
from logitpack.arrays import NO_IDS, Ids
from logitpack.engine.call import Call
from logitpack.engine.request import OutputSpec, Request

_LOGITS_AT_A_TIME = 2**25  # from each model: 128 MiB
_MOST_ROWS = 1024
_ROWS_IN_FLOAT64 = 16


class Window(NamedTuple):
    owner: int  # the index of the input that it is a part of
    context: Ids
    tokens: Ids


class _Slice(NamedTuple):
    window: Window
    start: int
    stop: int


def distributions(
    frontends: Sequence[Frontend], windows: Sequence[Window]
) -> Iterator[tuple[int, Ids, list[Tensor]]]:
    """In order: an input's index, some of its tokens, and the distributions that predict them.

    Each model gives log-probabilities in float64, of shape [tokens, vocabulary]. This makes many
    calls, so hold the models' weights around it.
    """
    rows = min(max(_LOGITS_AT_A_TIME // frontends[0].architecture.vocab, 1), _MOST_ROWS)
    for slices in _batched(windows, rows):
        found = [_logits(frontend, slices) for frontend in frontends]
        for window, start, stop in slices:
            logits = [each.pop(0) for each in found]
            for first in range(0, stop - start, _ROWS_IN_FLOAT64):
                own = slice(first, first + _ROWS_IN_FLOAT64)
                logprobs = [each[own].double().log_softmax(1) for each in logits]
                yield window.owner, window.tokens[start:stop][own], logprobs
            del logits  # Otherwise they stay in memory while the next batch is computed.


def _batched(windows: Sequence[Window], rows: int) -> Iterator[list[_Slice]]:
    batch, room = [], rows
    for window in windows:
        start = 0
        while start < len(window.tokens):
            stop = min(start + room, len(window.tokens))
            batch.append(_Slice(window, start, stop))
            room, start = room - (stop - start), stop
            if not room:
                yield batch
                batch, room = [], rows
    if batch:
        yield batch


def _logits(frontend: Frontend, slices: Sequence[_Slice]) -> list[Tensor]:
    requests = []
    for window, start, stop in slices:
        scoring = frontend.request(window.context, OutputSpec())
        fed = np.concatenate([scoring.prompt, window.tokens[: stop - 1]])
        request = Request(fed, NO_IDS, OutputSpec(logits=True), stop - start)
        request.encoder_ids = scoring.encoder_ids
        request.will_be_extended = stop < len(window.tokens)
        requests.append(request)
    with Call(frontend.client, requests, input_of=lambda at: slices[at].window.owner) as call:
        found = {output.request: output.values.logits for output in call}
    return [torch.from_numpy(found[index]) for index in range(len(slices))]
