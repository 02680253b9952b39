"""Cuts a document that is longer than `max_length` into windows. Each token is a target once."""

from collections.abc import Iterator

import numpy as np

from logitpack.api.frontend import Frontend
from logitpack.arrays import Ids
from logitpack.text.inputs import Document


def document_windows(
    frontend: Frontend, document: Document, overlap: bool = False, bos_per_window: bool = False
) -> list[tuple[Ids, Ids]]:
    """A chat's windows always overlap. Only the perplexity of a text has lm-eval's convention."""
    how = {"overlap": overlap or document.scored is not None, "bos_per_window": bos_per_window}
    return list(windows(frontend, document.context, document.ids, **how))


def windows(
    frontend: Frontend, start: Ids, tokens: Ids, *, overlap: bool, bos_per_window: bool = False
) -> Iterator[tuple[Ids, Ids]]:
    """Each window's context and targets. `start` is the one token before `tokens`.

    Without `overlap`, these are lm-eval's windows. With it, every token after the first window has
    at least half a window of context.
    """
    length, tokenizer = frontend.max_length, frontend.inputs.tokenizer
    if not overlap:
        return strided_windows(start, tokens, length, length, bos_per_window)
    if len(tokens) > length:
        frontend.check_cut(may_be_cut=True)
    # A model that was always trained with a BOS predicts badly without one.
    has_bos = tokenizer is not None and tokenizer.opening[:1] == start.tolist()
    return strided_windows(start, tokens, length, max(length // 2, 1), bos_per_window or has_bos)


def strided_windows(
    start: Ids, tokens: Ids, length: int, stride: int, start_each: bool = False
) -> Iterator[tuple[Ids, Ids]]:
    """The first window has `length` targets. The others have `stride`, and context fills them."""
    stream, first = np.concatenate([start, tokens]), 0
    while first < len(tokens):
        stop = min(first + (stride if first else length), len(tokens))
        context = stream[max(stop - length, 0) : first + 1]
        yield np.concatenate([start, context[1:]]) if start_each else context, tokens[first:stop]
        first = stop
