"""Finds each token's characters in the text that it came from."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from logitpack.errors import InputError
from logitpack.text.chunking import Chunker
from logitpack.text.detokenizer import detokenize
from logitpack.text.tokenizer import Tokenizer

Spans = NDArray[np.int32]  # [tokens, 2]: the first character, and the one after the last
Offsets = Callable[[], Spans]

_NOT_SPACE = re.compile(r"\S*")


@dataclass(frozen=True, slots=True)
class LazyOffsets:
    """The offsets of the last `count` tokens of `before + text`, found when they are asked for.

    They count from character `origin` of `text`, and are clipped to the `length` given from there.
    """

    tokenizer: Tokenizer
    before: str
    text: str
    count: int
    origin: int
    length: int

    def __call__(self) -> Spans:
        spans = token_spans(self.tokenizer, self.before + self.text)
        shifted = spans[len(spans) - self.count :] - (len(self.before) + self.origin)
        return shifted.clip(0, self.length).astype(np.int32)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the offsets themselves, which are far smaller than a tokenizer."""
        try:
            return partial, (np.array, self())
        except InputError:
            return partial, (_refuse,)


def token_spans(tokenizer: Tokenizer, text: str) -> Spans:
    """The characters of each token of `tokenizer.encode(text)`."""
    chunker = Chunker(tokenizer)
    if not getattr(tokenizer.hf, "is_fast", False):
        return _spans_by_decoding(tokenizer, text, chunker.encode(text))
    parts = []
    for chunk in chunker.chunks(text):
        mapping = tokenizer.offset_mapping(text[chunk.start : chunk.stop])
        own = np.array(mapping[chunk.skip : chunk.skip + len(chunk.ids)], np.int32)
        parts.append(own.reshape(-1, 2) + chunk.start)
    return _with_merged_characters(text, np.concatenate(parts))


def _with_merged_characters(text: str, spans: Spans) -> Spans:
    """Give each token the characters that a normaliser merged into its last, such as an accent.

    The tokenizers library leaves those out of every token's offsets.
    """
    starts, ends = spans.T
    # The tokens that share a character's bytes all end with it, and so they all grow.
    following = np.append(starts, len(text))[ends.searchsorted(ends, "right")]
    for index in np.flatnonzero(ends < following):
        ends[index] = next(_NOT_SPACE.finditer(text, ends[index], following[index])).end()
    return spans


def _spans_by_decoding(tokenizer: Tokenizer, text: str, ids: list[int]) -> Spans:
    """A Python tokenizer gives no offsets, so its decoded text is lined up with the given one."""
    decoded, offsets = detokenize(tokenizer, ids)
    starts = np.array(offsets, np.int64)
    ends = np.append(starts[1:], len(decoded))[: len(ids)]
    for index, token in enumerate(ids):
        # A token that ends inside a character covers that character.
        raw = tokenizer.raw_bytes(ids[index + 1]) if index + 1 < len(ids) else None
        ends[index] += bool(raw and raw[0] & 0xC0 == 0x80 and tokenizer.raw_bytes(token))
    spans = np.stack([starts, ends], axis=1)
    if decoded != text:  # Decoding may change white space and case, but must keep the rest.
        theirs, ours = (
            np.array([i for i, char in enumerate(each) if not char.isspace()], np.int64)
            for each in (decoded, text)
        )
        if "".join(decoded.lower().split()) != "".join(text.lower().split()):
            _refuse()
        spans = np.append(0, ours + 1)[np.searchsorted(theirs, spans).clip(max=len(ours))]
    return spans.astype(np.int32)


def _refuse() -> NoReturn:
    raise InputError(
        "this Python tokenizer gives no offsets, and its tokens do not decode to the text; "
        "load the model with a fast tokenizer"
    )
