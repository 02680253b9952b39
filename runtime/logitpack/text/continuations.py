"""Tokenises the text that follows a context, in time that does not grow with the context."""

from collections.abc import Iterator
from typing import NamedTuple

from logitpack.arrays import Ids
from logitpack.text.chunking import Tail, common_prefix
from logitpack.text.detokenizer import detokenize
from logitpack.text.offsets import token_spans
from logitpack.text.tokenizer import Tokenizer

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
