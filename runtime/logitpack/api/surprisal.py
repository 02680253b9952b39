"""`surprisal`: adds up tokens' surprisals by word, or by the regions that the caller gives."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from logitpack.api.frontend import Frontend, LogprobOptions
from logitpack.api.logit_slices import Window, distributions
from logitpack.api.scoring import score_documents
from logitpack.api.windows import windows
from logitpack.arguments import each_request, listed
from logitpack.errors import InputError
from logitpack.results import Surprisal
from logitpack.text.inputs import Document


class _Sentence(NamedTuple):
    text: str
    regions: list[str]
    ends: list[int]  # in `text`: the character after each region's last that is not white space


def surprisal(frontend: Frontend, given: Any, bow_correction: bool) -> list[Surprisal]:
    sentences = each_request(_sentence, listed("sentences", given))
    texts = [sentence.text for sentence in sentences]
    if bow_correction:
        documents = frontend.inputs.documents(texts)
        offsets = each_request(lambda each: each.offsets(), documents)
        logprobs = _corrected_logprobs(frontend, documents)
    else:
        scores = score_documents(frontend, texts, LogprobOptions(), False, None, overlap=True)
        offsets = each_request(lambda score: score.offsets, scores)
        logprobs = [score.token_logprobs for score in scores]
    return list(map(_by_region, sentences, offsets, logprobs))


def _sentence(item: Any) -> _Sentence:
    if isinstance(item, str):
        words = list(re.finditer(r"\S+", item))
        return _Sentence(item * bool(words), [w[0] for w in words], [w.end() for w in words])
    if not isinstance(item, list | tuple) or not all(isinstance(each, str) for each in item):
        raise InputError(f"it must be a text, or a list of its regions as texts, not {item!r:.60}")
    ends, length = [], -1
    for region in item:
        length += len(region.strip()) + 1 if region.strip() else 0
        ends.append(max(length, 0))
    return _Sentence(" ".join(filter(None, map(str.strip, item))), list(item), ends)


def _by_region(sentence: _Sentence, offsets: np.ndarray, logprobs: np.ndarray) -> Surprisal:
    """A token goes to the first region that ends after its start, so white space goes forward."""
    ends, count = np.array(sentence.ends, np.int64), len(sentence.ends)
    starts = np.minimum(offsets[:, 0], ends.max(initial=0) - 1)
    regions = ends.searchsorted(starts, "right")
    return Surprisal(
        texts=sentence.regions,
        surprisals=np.bincount(regions, -logprobs.astype(np.float64), count).astype(np.float64),
        num_tokens=np.bincount(regions, minlength=count).astype(np.int32),
    )


def _corrected_logprobs(frontend: Frontend, documents: Sequence[Document]) -> list[np.ndarray]:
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
    own, boundaries = ([list[np.ndarray]() for _ in documents] for _ in range(2))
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
