"""`surprisal`: adds up tokens' surprisals by word, or by the regions that the caller gives."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from logitpack.api import Frontend, LogprobOptions
from logitpack.api.logits import Window, distributions
from logitpack.api.score import score_documents, windows
from logitpack.arguments import each_request, listed
from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.results import Surprisal
from logitpack.text.inputs import Document, Inputs
from logitpack.text.offsets import Offsets
from logitpack.text.pairs import spaced_regions
from logitpack.threads import in_foreground


class _Sentence(NamedTuple):
    text: str  # It has no white space at either end.
    regions: list[str]
    ends: list[int]  # Each region ends before this character of `text`, and not in white space.


class _Tokens(NamedTuple):
    context: Ids
    ids: Ids
    regions: np.ndarray  # [tokens]: the index of each token's region.
    offsets: list[Offsets | None]  # There is one for each part that was tokenised by itself.


def surprisal(frontend: Frontend, given: Any, bow_correction: bool) -> list[Surprisal]:
    frontend.require("score")
    sentences, tokens = region_tokens(frontend.inputs, given)
    if bow_correction:
        with frontend.client.holding_weights():
            logprobs = in_foreground(_corrected_logprobs, frontend, tokens)
    else:
        ids = [each.ids for each in tokens]
        scores = score_documents(frontend, ids, LogprobOptions(), overlap=True)
        logprobs = [score.token_logprobs for score in scores]
    return list(map(by_region, sentences, (each.regions for each in tokens), logprobs))


def region_tokens(inputs: Inputs, given: Any) -> tuple[list[_Sentence], list[_Tokens]]:
    sentences = each_request(_sentence, listed("sentences", given))
    documents = inputs.documents([sentence.text for sentence in sentences])
    pairs = list(zip(sentences, documents, strict=True))
    return sentences, each_request(lambda each: _tokens(inputs, *each), pairs)


def _sentence(item: Any) -> _Sentence:
    if isinstance(item, str):
        text = item.strip()
        words = list(re.finditer(r"\S+", text))
        return _Sentence(text, [word[0] for word in words], [word.end() for word in words])
    if not isinstance(item, list | tuple) or not all(isinstance(each, str) for each in item):
        raise InputError(f"it must be a text, or a list of its regions as texts, not {item!r:.60}")
    pieces = spaced_regions(item)
    return _Sentence("".join(pieces), list(item), list(accumulate(map(len, pieces))))


def _tokens(inputs: Inputs, sentence: _Sentence, document: Document) -> _Tokens:
    """A token goes to the first region that ends after its start, so white space goes forward."""
    assert document.offsets is not None
    text, ends, offsets = sentence.text, np.array(sentence.ends, np.int64), document.offsets()
    regions = ends.searchsorted(np.minimum(offsets[:, 0], len(text) - 1), "right")
    overhangs = zip(ends[regions].tolist(), offsets[:, 1].tolist(), strict=True)
    if any(text[end:stop].strip() for end, stop in overhangs):
        return _tokens_apart(inputs, sentence)
    return _Tokens(document.context, document.ids, regions, [document.offsets])


def _tokens_apart(inputs: Inputs, sentence: _Sentence) -> _Tokens:
    """Tokenise each region by itself, since a token such as ".," would belong to two."""
    spans = enumerate(pairwise([0, *sentence.ends]))
    pieces = {index: sentence.text[start:end] for index, (start, end) in spans if start < end}
    first, *others = pieces.values()
    [document] = inputs.documents([first])
    # Text that follows ids is tokenised as the middle of a text, and leaves those ids alone.
    assert inputs.tokenizer is not None
    pairs = inputs.pairs([(inputs.tokenizer.anchor, each) for each in others])
    ids = [document.ids, *(pair.continuation for pair in pairs)]
    regions = np.repeat(list(pieces), list(map(len, ids)))
    offsets = [document.offsets, *(pair.offsets for pair in pairs)]
    return _Tokens(document.context, np.concatenate(ids), regions, offsets)


def by_region(sentence: _Sentence, regions: np.ndarray, logprobs: np.ndarray) -> Surprisal:
    count = len(sentence.regions)
    surprisals = np.bincount(regions, -logprobs.astype(np.float64), count)
    return Surprisal(
        texts=sentence.regions,
        surprisals=surprisals.astype(np.float64),
        num_tokens=np.bincount(regions, minlength=count).astype(np.int32),
    )


def _corrected_logprobs(frontend: Frontend, documents: Sequence[_Tokens]) -> list[np.ndarray]:
    """Move the probability that a word has ended from the next word to the word itself.

    A tokenizer that marks the beginnings of words charges a word's end to the token after it.
    This is the correction of Pimentel and Meister (2024) and of Oh and Schuler (2024).
    """
    begins_word = _word_beginnings(frontend)
    # One more token is appended, only so that the distribution after the last is computed.
    parts = [
        Window(index, *window)
        for index, each in enumerate(documents)
        for window in windows(
            frontend, each.context, np.append(each.ids, np.int32(0)), overlap=True
        )
    ]
    own: list[list[np.ndarray]] = [[] for _ in documents]
    boundaries: list[list[np.ndarray]] = [[] for _ in documents]
    for index, tokens, (logprobs,) in distributions([frontend], parts):
        own[index].append(logprobs.numpy()[np.arange(len(tokens)), tokens])
        boundaries[index].append(logprobs[:, begins_word].logsumexp(1).numpy())
    corrected = []
    for document, plain, boundary in zip(documents, own, boundaries, strict=True):
        # This is the log-probability of a word boundary before each token, where there is one.
        is_boundary = np.append(begins_word[document.ids], True)
        moved = np.where(is_boundary, np.concatenate(boundary), 0.0)
        moved[0] = 0
        corrected.append(np.concatenate(plain)[:-1] + moved[1:] - moved[:-1])
    return corrected


def _word_beginnings(frontend: Frontend) -> np.ndarray:
    """Which ids begin a word, by the rule of minicons."""
    tokenizer, vocab = frontend.inputs.tokenizer, frontend.architecture.vocab
    space = tokenizer.encode(" ") or tokenizer.encode(" a") if tokenizer else []
    if not tokenizer or not space or tokenizer.decode_after(tokenizer.anchor, space)[:1] != " ":
        raise InputError("bow_correction needs a tokenizer with tokens for spaces; leave it out")
    marker = tokenizer.hf.convert_ids_to_tokens(space[0])[0]
    ids = [index for token, index in tokenizer.hf.get_vocab().items() if token[:1] == marker]
    ids += [index for index, token in tokenizer.added_tokens.items() if token.lstrip]
    return np.isin(np.arange(vocab), ids)
