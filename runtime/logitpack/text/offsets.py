"""Relates a part of a text to its tokens, in time that does not grow with the rest of the text.

`Chunker` tokenises a long text piece by piece, `token_spans` finds each token's characters, and the
`continuation_after_*` functions find the ids of the text that follows a context.

Tokenising can restart where a pre-tokenizer carries no state over, as at the end of a word. The
first few ids after a restart are unstable, because the tokenizer adds a space there or a token is
cut in two. So two encodings are joined only where they overlap and agree. For BPE that proves the
result, even with no pre-tokenizer: a list of tokens is a text's encoding exactly if each adjacent
pair is the encoding of its own text.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, pairwise
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.text.detokenizer import detokenize
from logitpack.text.tokenizer import Tokenizer

Spans = NDArray[np.int32]  # [tokens, 2]: the first character, and the one after the last
Offsets = Callable[[], Spans]

_CHUNK_CHARS = 2**17  # A longer text is tokenised in chunks of this size.
_OVERLAP_CHARS = 40
_OVERLAP_TOKENS = 2
_SEARCH_CHARS = 4096  # How far back to look for a place to restart.
_SLACK_TOKENS = 128  # Cutting a text changes far fewer tokens than this beside the cut.
_CONTEXT_TOKENS = 16  # How much of a context of ids is decoded to tokenise text after it.
_NOT_SPACE = re.compile(r"\S*")
_BEFORE_SPACE = re.compile(r"(?<=\S) |(?<=\w)\s")
# An apostrophe is left out, as some pre-tokenizers keep "'s" with its word.
_BEFORE_PUNCTUATION = re.compile(r"(?<=\S) |(?<=[^\W_])[\s!-&(-/:-@\[-^{-~\u3001\u3002\uff0c]")


class Encoded(NamedTuple):
    text: str
    ids: Ids  # Equal texts may share this array.


@dataclass(frozen=True)
class Suffix:
    """The end of a text, tokenised alone. Text that follows is tokenised after this much of it."""

    text: str
    ids: list[int]
    unstable: int = 0  # How many of the first ids differ from the whole text's, because of the cut.
    is_whole: bool = False

    def agrees_with(self, longer: list[int]) -> bool:
        """Whether `longer`, the ids of this suffix and more text, can be joined to the whole's."""
        end = self.unstable + _OVERLAP_TOKENS
        return self.is_whole or longer[:end] == self.ids[:end]


class _Chunk(NamedTuple):
    """`ids` are a run of the ids of `text[start:stop]`, beginning at index `skip`."""

    start: int
    stop: int
    skip: int
    ids: list[int]


class Chunker:
    """Tokenises a text of any length in bounded memory, or only as much of it as is needed."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def suffix(self, text: str, ids: list[int]) -> Suffix:
        """A short suffix of `text`, whose ids end with `ids`; all of it if no restart is safe."""
        for start in self._restarts(text):
            own = self._tokenizer.encode(text[start:])
            stable = common_prefix(own[::-1], ids[: -len(own) - 1 : -1])  # Both are read backwards.
            if stable >= 2 * _OVERLAP_TOKENS:
                return Suffix(text[start:], own, len(own) - stable)
        return Suffix(text, ids, is_whole=True)

    def chunks(self, text: str) -> Iterator[_Chunk]:
        """The ids of a text, chunk by chunk. Each chunk starts with a suffix of the one before."""
        start, stop, skip = 0, _CHUNK_CHARS, 0
        ids = self._tokenizer.encode(text[:stop])
        while stop < len(text):
            suffix = self.suffix(text[start:stop], ids)
            if not suffix.is_whole:
                restart = stop - len(suffix.text)
                following = self._tokenizer.encode(text[restart : stop + _CHUNK_CHARS])
                if suffix.agrees_with(following):
                    end = len(ids) - len(suffix.ids) + suffix.unstable
                    yield _Chunk(start, stop, skip, ids[skip:end])
                    start, stop = restart, stop + _CHUNK_CHARS
                    skip, ids = suffix.unstable, following
                    continue
            stop += stop - start + 1  # The chunk has no safe restart, so it doubles.
            ids = self._tokenizer.encode(text[start:stop])
        yield _Chunk(start, len(text), skip, ids[skip:])

    def encode(self, text: str) -> Ids:
        return np.concatenate([np.array(chunk.ids, np.int32) for chunk in self.chunks(text)])

    def encode_each(self, texts: list[str], keep: int | None) -> Iterator[Encoded]:
        """Short texts go in batches. With `keep`, a long text is cut to enough of its end."""
        limit = _CHUNK_CHARS if keep is None else min(enough_chars(keep), _CHUNK_CHARS)
        batched = self._tokenizer.encode_each(text for text in texts if len(text) <= limit)
        for text in texts:
            if len(text) <= limit:
                yield Encoded(text, next(batched))
            elif keep is None:
                yield Encoded(text, self.encode(text))
            else:
                yield self._encode_end(text, keep)

    def far_exceeds(self, text: str, count: int) -> bool:
        """Whether a prefix of `text` shows that it has more than `count` tokens."""
        return len(self.start(text, count)) < len(text)

    def start(self, text: str, count: int) -> str:
        """A prefix of `text` whose first `count` tokens are the whole text's, or all of it."""
        size = enough_chars(count)
        while size < len(text):
            if len(self.encode(text[:size])) > count + _SLACK_TOKENS:
                return text[:size]
            size *= 4
        return text

    def _encode_end(self, text: str, count: int) -> Encoded:
        """An end of `text` with its ids, of which the last `count` or more are the whole text's.

        This is exact unless the end lies in a word of more than `_CHUNK_CHARS` characters.
        """
        size = enough_chars(count)
        while size < len(text):
            start = len(text) - size
            floor = max(start - _CHUNK_CHARS, 0)
            start = next(self._word_ends(text, floor, start), floor)
            ids = self.encode(text[start:])
            if not start or len(ids) >= count + 2 * _SLACK_TOKENS:
                return Encoded(text[start:], ids)
            size = 4 * (len(text) - start)
        return Encoded(text, self.encode(text))

    def _restarts(self, text: str) -> Iterator[int]:
        """Places to try, from the shortest suffix to longer ones."""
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
        """The fewest characters in a suffix. It holds all of an added token that spans its end."""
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
        if not self._is_bpe:
            return False
        splitter = self._tokenizer.core.pre_tokenizer
        return not (splitter and b'"Regex"' in splitter.__getstate__())


def enough_chars(tokens: int) -> int:
    """A length at which nearly any text has well over this many tokens."""
    return 8 * (tokens + 2 * _SLACK_TOKENS)


def common_prefix(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the prefix that two lists or strings share."""
    shortest = min(len(a), len(b))
    if a[:shortest] == b[:shortest]:
        return shortest
    return next((i for i in range(shortest) if a[i] != b[i]), shortest)


@dataclass(slots=True, eq=False)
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
        return _spans_by_decoding(tokenizer, text, chunker.encode(text).tolist())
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
    for index, (token, following) in enumerate(pairwise(ids)):
        # A token that ends inside a character covers that character.
        raw = tokenizer.raw_bytes(following)
        is_continuation_byte = raw and raw[0] & 0xC0 == 0x80
        if is_continuation_byte and tokenizer.raw_bytes(token):
            ends[index] += 1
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


@dataclass(slots=True)
class Continuation:
    """The ids of the text after a context, and how they change the context's last tokens."""

    ids: list[int]
    before: str  # The text was tokenised after this one, which its offsets must allow for.
    context_removed: int = 0  # The context loses this many tokens, which merged with the text.
    context_added: tuple[int, ...] = ()  # Then it gains these, which cover only its own text.


def continuation_after_text(
    tokenizer: Tokenizer, suffix: Suffix, text: str, joined: list[int], split: bool
) -> Continuation:
    """Take the ids of `text` from `joined`, which encodes `suffix.text + text`.

    If a token spans the boundary and `split` is set, `text` is tokenised apart where that spells
    the same. Otherwise the spanning token goes to the continuation.
    """
    if joined[: len(suffix.ids)] == suffix.ids:
        return Continuation(joined[len(suffix.ids) :], suffix.text)
    start = shared = common_prefix(suffix.ids, joined)
    if split:
        spelled = tokenizer.decode(joined)
        for before in ("", "\n"):  # After a line break, a tokenizer adds no space of its own.
            ids = tokenizer.encode(before + text)[len(tokenizer.encode(before)) :]
            if tokenizer.decode(suffix.ids + ids) == spelled:
                return Continuation(ids, before)
    else:
        # What follows may divide the context's last token, as it does GPT-2's "\n\n".
        ends = token_spans(tokenizer, suffix.text + text)[:-1, 1]
        start = max(int((ends <= len(suffix.text)).sum()), shared)
    removed = len(suffix.ids) - shared
    return Continuation(joined[start:], suffix.text, removed, tuple(joined[shared:start]))


def decoded_suffix(tokenizer: Tokenizer, context: Ids) -> Suffix:
    """The end of a context of ids, as text."""
    earlier, last = context[:-_CONTEXT_TOKENS], context[-_CONTEXT_TOKENS:]
    text, _ = detokenize(tokenizer, last.tolist(), earlier)
    return Suffix(text, tokenizer.encode(text))


def continuation_after_ids(
    tokenizer: Tokenizer, suffix: Suffix, text: str, joined: list[int]
) -> Continuation:
    """Ids for `text` that leave the context's ids alone and, if any can, add no space."""

    def candidates() -> Iterator[Continuation]:
        if joined[: len(suffix.ids)] == suffix.ids:
            yield Continuation(joined[len(suffix.ids) :], suffix.text)
        yield Continuation(tokenizer.encode(text), "")
        for before in ("\n", "0", "|"):  # A tokenizer may turn a line break into a space.
            start, ids = tokenizer.encode(before), tokenizer.encode(before + text)
            if ids[: len(start)] == start:
                yield Continuation(ids[len(start) :], before)

    # A tokenizer that normalises text, or lacks a character, never spells it exactly. The best
    # candidate is then the first that has tokens and adds no space.
    inexact = []
    for candidate in candidates():
        spelled = tokenizer.decode_after(tokenizer.anchor, candidate.ids)
        if spelled == text:
            return candidate
        flaws = (not candidate.ids, _indent(spelled) > _indent(text))
        inexact.append((flaws, candidate))
    return min(inexact, key=itemgetter(0))[1]


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())
