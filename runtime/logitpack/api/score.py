"""`score` and `score_documents`, and how they fit long inputs into `max_length`."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from logitpack.api import Frontend, LogprobOptions, check_callback
from logitpack.api.lengths import room_beside
from logitpack.arguments import each_request, listed
from logitpack.arrays import NO_IDS, Ids
from logitpack.engine.call import Call, Pending
from logitpack.engine.request import Request, RequestOutput, TokenOutputs
from logitpack.errors import InputError
from logitpack.results import Score
from logitpack.text.inputs import Document, Pair
from logitpack.text.offsets import Offsets
from logitpack.text.pairs import is_glued

OnScore = Callable[[int, Score], object] | None
_CODE = re.compile(r"[=_{};]|\w\(|^\s*(?:def|class|import|from|return) ", re.MULTILINE)
# The search for missing spaces reads about this many pairs, and these characters beside a join.
_PAIRS_SEARCHED = 256
_CHARS_SEARCHED = 80


def score(
    frontend: Frontend, given: Any, options: LogprobOptions, on_result: OnScore
) -> Pending[list[Score]]:
    check_callback(on_result)
    frontend.require("score")
    items = listed("pairs", given)
    pairs = frontend.inputs.pairs(items)
    if not frontend.is_encoder_decoder:  # An encoder's text is not joined to the decoder's.
        warn_of_glued_words(items)
    return score_pairs(frontend, pairs, options, on_result)


def score_pairs(
    frontend: Frontend,
    pairs: Sequence[Pair],
    options: LogprobOptions,
    on_result: OnScore,
    input_of: Callable[[int], int] = int,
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
        scores[index] = as_score(
            contexts[index], pair.continuation, output.values, options, cut[index], pair.offsets
        )
        if on_result:
            on_result(index, scores[index])

    call = Call(frontend.client, requests, input_of=input_of)
    return Pending(call, add, lambda: [scores[index] for index in range(len(pairs))])


def score_documents(
    frontend: Frontend,
    given: Any,
    options: LogprobOptions,
    on_result: OnScore = None,
    *,
    bos_per_window: bool = False,
    overlap: bool = False,
) -> list[Score]:
    check_callback(on_result)
    frontend.require("score")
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
    nothing = no_outputs(options)  # An empty document has no window.

    def finish(index: int) -> None:
        document = documents[index]
        values = TokenOutputs.concatenate([nothing, *map(found.pop, parts[index])])
        if document.scored is not None:
            values = values.at(document.scored)
        scores[index] = as_score(
            document.context, values.token_ids, values, options, cut[index], document.offsets
        )
        if on_result:
            on_result(index, scores[index])

    for index, part in enumerate(parts):
        if not part:
            finish(index)
    with Call(frontend.client, requests, input_of=owners.__getitem__) as call:
        for output in call:
            found[output.request], owner = output.values, owners[output.request]
            left[owner] -= 1
            if not left[owner]:
                finish(owner)
    return [scores[index] for index in range(len(documents))]


def document_windows(
    frontend: Frontend, document: Document, overlap: bool = False, bos_per_window: bool = False
) -> list[tuple[Ids, Ids]]:
    """A chat's windows always overlap. Only the perplexity of a text has lm-eval's convention."""
    overlap = overlap or document.scored is not None
    start, tokens = document.context, document.ids
    return list(windows(frontend, start, tokens, overlap=overlap, bos_per_window=bos_per_window))


def windows(
    frontend: Frontend, start: Ids, tokens: Ids, *, overlap: bool, bos_per_window: bool = False
) -> Iterator[tuple[Ids, Ids]]:
    """Each window's context and targets. Each of `tokens` is a target once, and `start` leads them.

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
        if start_each:
            context = np.concatenate([start, context[1:]])
        yield context, tokens[first:stop]
        first = stop


def fitted_contexts(frontend: Frontend, pairs: Sequence[Pair]) -> list[Ids]:
    """Each pair's own context, or as much of its end as fits beside the continuation."""
    tails: dict[tuple[int, int], Ids] = {}  # Equal contexts stay one array when they are cut.

    def fitted(pair: Pair) -> Ids:
        count, limit = len(pair.continuation), frontend.max_length
        if count > limit and pair.may_be_cut:
            raise InputError(
                f"the continuation has {count} tokens, but max_length is {limit}; "
                f"raise that (--max-length {count}), or score it as a document"
            )
        if count + len(pair.context) <= limit:
            return pair.context
        room = room_beside(frontend, count - 1)  # The last token is predicted, and never fed.
        if count <= limit and len(pair.context) <= room:
            return pair.context
        frontend.check_cut(pair.may_be_cut)
        return tails.setdefault((id(pair.context), room), pair.context[-room:])

    return each_request(fitted, pairs)


def as_score(
    context: Ids,
    tokens: Ids,
    values: TokenOutputs,
    options: LogprobOptions,
    truncated: bool,
    offsets: Offsets | None,
) -> Score:
    return Score(
        context_ids=context,
        token_ids=tokens,
        is_greedy=values.top_ids[:, 0].tolist() == tokens.tolist(),
        truncated=truncated,
        find_offsets=offsets,
        **options.fields(values),
    )


def no_outputs(options: LogprobOptions) -> TokenOutputs:
    top = np.empty((0, options.spec.top_k), np.float32)
    entropies = top[:, 0] if options.entropy else None
    ranks = NO_IDS if options.ranks else None
    return TokenOutputs(NO_IDS, top[:, 0], top.astype(np.int32), top, entropies, ranks=ranks)


def warn_of_glued_words(items: Sequence[Any]) -> None:
    """A program's strings are scored as they are, since they may well cut a word or be code."""
    stride = len(items) // _PAIRS_SEARCHED | 1  # An odd stride sees both of two alternating kinds.
    sample = (item for item in items[::stride] if isinstance(item, tuple | list))
    texts = [(a, b) for a, b in sample if isinstance(a, str) and isinstance(b, str)]
    joins = [a[-_CHARS_SEARCHED:] + b[:_CHARS_SEARCHED] for a, b in texts if is_glued(a, b)]
    if sum(not _CODE.search(join) for join in joins) > max(len(texts) / 2, 1):
        warnings.warn(
            "many continuations seem to lack their leading space; no space is added, so start "
            "each with one unless it is meant to finish a word",
            stacklevel=4,
        )
