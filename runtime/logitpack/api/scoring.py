"""`score` and `score_documents`."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from logitpack.api.frontend import Frontend, LogprobOptions, check_callback
from logitpack.api.windows import document_windows
from logitpack.arguments import each_request, listed
from logitpack.arrays import NO_IDS, Ids
from logitpack.engine.call import Call, Pending
from logitpack.engine.request import Request, RequestOutput, TokenOutputs
from logitpack.errors import InputError
from logitpack.results import Score
from logitpack.text.inputs import Pair
from logitpack.text.spacing import is_glued

OnScore = Callable[[int, Score], object] | None
_CODE = re.compile(r"[=_{};]|\w\(|^\s*(?:def|class|import|from|return) ", re.MULTILINE)
_LOOKED_AT = 80  # characters on each side of the join
_SAMPLE = 256  # pairs


def score(
    frontend: Frontend, given: Any, options: LogprobOptions, on_result: OnScore
) -> Pending[list[Score]]:
    check_callback(on_result)
    items = listed("pairs", given)
    pairs = frontend.inputs.pairs(items)
    if frontend.decoder_start is None:  # An encoder's text is not joined to the decoder's.
        _warn_of_glued_words(items)
    return score_pairs(frontend, pairs, options, on_result)


def score_pairs(
    frontend: Frontend, pairs: Sequence[Pair], options: LogprobOptions, on_result: OnScore
) -> Pending[list[Score]]:
    contexts = fitted_contexts(frontend, pairs)
    cut = [context is not pair.context for context, pair in zip(contexts, pairs, strict=True)]
    frontend.warn_of_truncation(sum(cut), len(cut), stacklevel=5)
    requests = [
        frontend.request(context, options.spec, pair.continuation)
        for context, pair in zip(contexts, pairs, strict=True)
    ]
    scores: dict[int, Score] = {}

    def add(output: RequestOutput) -> None:
        index, pair = output.request, pairs[output.request]
        about = {"truncated": cut[index], "find_offsets": pair.offsets}
        scores[index] = as_score(
            contexts[index], pair.continuation, output.values, options, **about
        )
        if on_result:
            on_result(index, scores[index])

    call = Call(frontend.client, requests)
    return Pending(call, add, lambda: [scores[index] for index in range(len(pairs))])


def score_documents(
    frontend: Frontend,
    given: Any,
    options: LogprobOptions,
    bos_per_window: bool,
    on_result: OnScore,
    overlap: bool = False,
) -> list[Score]:
    check_callback(on_result)
    documents = frontend.inputs.documents(listed("texts", given))
    requests, owners, parts = list[Request](), list[int](), list[range]()
    all_windows = each_request(
        lambda each: document_windows(frontend, each, overlap, bos_per_window), documents
    )
    cut = [each.scored is not None and len(each.ids) > frontend.max_length for each in documents]
    frontend.warn_of_truncation(sum(cut), len(cut), stacklevel=4)
    for index, own in enumerate(all_windows):
        parts.append(range(len(requests), len(requests) + len(own)))
        requests += [frontend.request(context, options.spec, tokens) for context, tokens in own]
        owners += [index] * len(own)

    scores: dict[int, Score] = {}
    found: dict[int, TokenOutputs] = {}
    left = [len(own) for own in parts]
    top = np.empty((0, options.spec.top_k), np.float32)
    entropies = top[:, 0] if options.entropy else None
    nothing = TokenOutputs(NO_IDS, top[:, 0], top.astype(np.int32), top, entropies)

    def finish(index: int) -> None:
        document = documents[index]
        values = TokenOutputs.concatenate([nothing, *map(found.pop, parts[index])])
        if document.scored is not None:
            values = values.at(document.scored)
        about = {"truncated": cut[index], "find_offsets": document.offsets}
        scores[index] = as_score(document.context, values.token_ids, values, options, **about)
        if on_result:
            on_result(index, scores[index])

    for index in (index for index, own in enumerate(parts) if not own):
        finish(index)
    with Call(frontend.client, requests, input_of=owners.__getitem__) as call:
        for output in call:
            found[output.request], owner = output.values, owners[output.request]
            left[owner] -= 1
            if not left[owner]:
                finish(owner)
    return [scores[index] for index in range(len(documents))]


def fitted_contexts(frontend: Frontend, pairs: Sequence[Pair]) -> list[Ids]:
    """Each pair's own context, or as much of its end as fits beside the continuation."""
    tails: dict[tuple[int, int], Ids] = {}  # Equal contexts stay one array when they are cut.

    def fitted(pair: Pair) -> Ids:
        count, limit = len(pair.continuation), frontend.max_length
        if count > limit and pair.may_be_cut:
            raise InputError(
                f"the continuation has {count} tokens, but max_length is {limit}; "
                f"raise that (--max-length {count}), or use score_documents"
            )
        room = limit + 1 - count if frontend.decoder_start is None else limit
        if count <= limit and len(pair.context) <= room:
            return pair.context
        frontend.check_cut(pair.may_be_cut)
        return tails.setdefault((id(pair.context), room), pair.context[-room:])

    return each_request(fitted, pairs)


def as_score(
    context: Ids, tokens: Ids, values: TokenOutputs, options: LogprobOptions, **others: Any
) -> Score:
    is_greedy = bool((values.top_ids[:, 0] == tokens).all())
    fields = options.fields(values)
    return Score(context_ids=context, token_ids=tokens, is_greedy=is_greedy, **fields, **others)


def _warn_of_glued_words(items: Sequence[Any]) -> None:
    """A program's strings are scored as they are, since they may well cut a word or be code."""
    sample = (item for item in items[:: len(items) // _SAMPLE | 1] if isinstance(item, Sequence))
    texts = [(a, b) for a, b in sample if isinstance(a, str) and isinstance(b, str)]
    joins = [a[-_LOOKED_AT:] + b[:_LOOKED_AT] for a, b in texts if is_glued(a, b)]
    if sum(not _CODE.search(join) for join in joins) > max(len(texts) / 2, 1):
        warnings.warn(
            "many continuations seem to lack their leading space; no space is added, so start "
            "each with one unless it is meant to finish a word",
            stacklevel=4,
        )
