"""Relates a part of a text to its tokens, in time that does not grow with the rest of the text."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.text.detokenizer import detokenize
from logitpack.text.tokenizer import Tokenizer

# Tokenises a part of a text, and gets the ids that the part has within the whole.
#
# Tokenising can restart where a pre-tokenizer carries no state over, as at the end of a word. The
# first few ids after a restart may be wrong, because the tokenizer adds a space there or a token is
# cut in two. So two encodings are joined only where they overlap and agree. For BPE that proves the
# result, even with no pre-tokenizer: a list of tokens is a text's encoding exactly if each adjacent
# pair is the encoding of its own text.


CHUNK_CHARS = 2**17  # A longer text is tokenised in chunks of this size.
_OVERLAP_CHARS = 40
_OVERLAP_TOKENS = 2
_SEARCH_CHARS = 4096  # How far back to look for a place to restart.
_SLACK_TOKENS = 128  # Cutting a text changes far fewer tokens than this beside the cut.
_BEFORE_SPACE = re.compile(r"(?<=\S) |(?<=\w)\s")
# An apostrophe is left out, as some pre-tokenizers keep "'s" with its word.
_BEFORE_PUNCTUATION = re.compile(r"(?<=\S) |(?<=[^\W_])[\s!-&(-/:-@\[-^{-~\u3001\u3002\uff0c]")


@dataclass(frozen=True)
class Tail:
    """The end of a text, tokenised alone. Text that follows is tokenised after this much of it."""

    text: str
    ids: list[int]
    wrong: int  # How many ids at the start differ from the whole text's, because of the cut.
    is_whole: bool = False

    def leads_into(self, longer: list[int]) -> bool:
        """Whether `longer`, the ids of this tail and more text, can follow the whole text's ids."""
        end = self.wrong + _OVERLAP_TOKENS
        return self.is_whole or longer[:end] == self.ids[:end]


@dataclass(frozen=True)
class Chunk:
    """`ids` are a run of the ids of `text[start:stop]`, beginning at index `skip`."""

    start: int
    stop: int
    skip: int
    ids: list[int]


class Chunker:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def tail(self, text: str, ids: list[int]) -> Tail:
        """A short tail of `text`, whose ids end with `ids`; all of it if no restart is safe."""
        for start in self._restarts(text):
            own = self._tokenizer.encode(text[start:])
            shared = common_prefix(own[::-1], ids[: -len(own) - 1 : -1])
            if shared >= 2 * _OVERLAP_TOKENS:
                return Tail(text[start:], own, len(own) - shared)
        return Tail(text, ids, 0, is_whole=True)

    def chunks(self, text: str) -> Iterator[Chunk]:
        """The ids of a text of any length. A chunk grows if it has no safe restart."""
        start, stop, skip = 0, CHUNK_CHARS, 0
        ids = self._tokenizer.encode(text[:stop])
        while stop < len(text):
            tail = self.tail(text[start:stop], ids)
            if not tail.is_whole:
                restart = stop - len(tail.text)
                following = self._tokenizer.encode(text[restart : stop + CHUNK_CHARS])
                if tail.leads_into(following):
                    end = len(ids) - len(tail.ids) + tail.wrong
                    yield Chunk(start, stop, skip, ids[skip:end])
                    start, stop, skip, ids = restart, stop + CHUNK_CHARS, tail.wrong, following
                    continue
            stop += stop - start + 1
            ids = self._tokenizer.encode(text[start:stop])
        yield Chunk(start, len(text), skip, ids[skip:])

    def encode(self, text: str) -> list[int]:
        return [token for chunk in self.chunks(text) for token in chunk.ids]

    def last(self, text: str, count: int) -> tuple[str, list[int]]:
        """An end of `text` with its ids, of which the last `count` or more are the whole text's.

        This is exact unless the end lies in a word of more than `CHUNK_CHARS` characters.
        """
        size = enough_chars(count)
        while size < len(text):
            start = len(text) - size
            floor = max(start - CHUNK_CHARS, 0)
            start = next(self._word_ends(text, floor, start), floor)
            ids = self.encode(text[start:])
            if not start or len(ids) >= count + 2 * _SLACK_TOKENS:
                return text[start:], ids
            size = 4 * (len(text) - start)
        return text, self.encode(text)

    def far_exceeds(self, text: str, count: int) -> bool:
        """Whether a prefix of `text` shows that it has more than `count` tokens."""
        size = enough_chars(count)
        while size < len(text):
            if len(self.encode(text[:size])) > count + _SLACK_TOKENS:
                return True
            size *= 4
        return False

    def _restarts(self, text: str) -> Iterator[int]:
        """Places to try, from the shortest tail to longer ones."""
        end = len(text) - self._overlap
        if end < self._overlap:
            return
        for stop in (end, end - 4 * self._overlap):
            yield from islice(self._word_ends(text, max(end - _SEARCH_CHARS, 0), stop), 1)
            if self._restarts_in_words and stop < end:
                # In a run of one character, only a restart in step with the tokens agrees.
                yield from range(stop, max(stop - 64, 0), -1)

    def _word_ends(self, text: str, floor: int, stop: int) -> Iterator[int]:
        """The ends of words from `stop` back to `floor`."""
        pattern = _BEFORE_PUNCTUATION if self._is_bpe else _BEFORE_SPACE
        for end in range(stop, floor, -32):
            found = pattern.finditer(text, max(end - 32, floor), end)
            yield from reversed([match.start() for match in found])

    @cached_property
    def _overlap(self) -> int:
        """A tail holds all of an added token that the text after it completes."""
        lengths = (len(added.content) for added in self._tokenizer.added_tokens.values())
        return max(_OVERLAP_CHARS, max(lengths, default=0) + 8)

    @cached_property
    def _is_bpe(self) -> bool:
        """Unigram breaks ties by sums from the start of a word, so it restarts only at a space."""
        core = self._tokenizer.core
        return core is not None and type(core.model).__name__ == "BPE"

    @cached_property
    def _restarts_in_words(self) -> bool:
        """A regular expression may count from the start of a word, as in grouping digits."""
        splitter = self._tokenizer.core.pre_tokenizer if self._is_bpe else None
        return self._is_bpe and not (splitter and b'"Regex"' in splitter.__getstate__())


def enough_chars(tokens: int) -> int:
    """A length at which nearly any text has well over this many tokens."""
    return 8 * (tokens + 2 * _SLACK_TOKENS)


def common_prefix(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the prefix that two lists or strings share."""
    shortest = min(len(a), len(b))
    if a[:shortest] == b[:shortest]:
        return shortest
    return next(i for i in range(shortest) if a[i] != b[i])


# Finds each token's characters in the text that it came from.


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


# Tokenises the text that follows a context, in time that does not grow with the context.


_CONTEXT_TOKENS = 16  # How much of a context of ids is decoded to tokenise text after it.


class Continuation(NamedTuple):
    ids: list[int]
    before: str  # The ids are the last of this text and the continuation's, tokenised together.
    dropped: int = 0  # The context loses this many tokens, whose text the ids now cover.
    regained: tuple[int, ...] = ()  # Then it gains these, which cover only text of its own.


def split(
    tokenizer: Tokenizer, tail: Tail, text: str, whole: list[int], apart: bool
) -> Continuation:
    """Take the ids of `text` from `whole`, which encodes `tail.text + text`.

    If a token spans the join and `apart` is set, `text` is tokenised apart where that spells the
    same. Otherwise the spanning token goes to the continuation.
    """
    shared = common_prefix(tail.ids, whole)
    if apart and shared < len(tail.ids):
        spelled = tokenizer.decode(whole)
        for before in ("", "\n"):  # After a line break, a tokenizer adds no space of its own.
            ids = tokenizer.encode(before + text)[len(tokenizer.encode(before)) :]
            if tokenizer.decode(tail.ids + ids) == spelled:
                return Continuation(ids, before)
    own = shared
    if not apart and shared < len(tail.ids):
        # What follows may split the context's last token, as it does GPT-2's "\n\n".
        ends = token_spans(tokenizer, tail.text + text)[:-1, 1]
        own = max(int((ends <= len(tail.text)).sum()), shared)
    return Continuation(whole[own:], tail.text, len(tail.ids) - shared, tuple(whole[shared:own]))


def decoded_tail(tokenizer: Tokenizer, context: Ids) -> Tail:
    """The end of a context of ids, as text."""
    earlier, last = context[:-_CONTEXT_TOKENS], context[-_CONTEXT_TOKENS:]
    text, _ = detokenize(tokenizer, last.tolist(), earlier)
    return Tail(text, tokenizer.encode(text), 0)


def after_ids(tokenizer: Tokenizer, tail: Tail, text: str, whole: list[int]) -> Continuation:
    """Ids for `text` that leave the context's ids alone and, if any can, add no space."""

    def candidates() -> Iterator[Continuation]:
        if whole[: len(tail.ids)] == tail.ids:
            yield Continuation(whole[len(tail.ids) :], tail.text)
        yield Continuation(tokenizer.encode(text), "")
        for before in "\n0|":  # A tokenizer may turn a line break into a space.
            start, ids = tokenizer.encode(before), tokenizer.encode(before + text)
            if ids[: len(start)] == start:
                yield Continuation(ids[len(start) :], before)

    # A tokenizer that normalises text, or lacks a character, never spells it exactly.
    misses: list[tuple[bool, Continuation]] = []
    for candidate in candidates():
        spelled = tokenizer.decode_after(tokenizer.anchor, candidate.ids)
        if spelled == text:
            return candidate
        misses.append((_indent(spelled) > _indent(text), candidate))
    return min(misses, key=lambda miss: (not miss[1].ids, miss[0]))[1]


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())
