"""`score`, `score_documents` and `surprisal` for a masked language model.

A token is scored in a copy of its text, where it and the rest of its word are masked. The sum is
the pseudo-log-likelihood of Kauf and Ivanova (2023), which minicons calls `within_word_l2r`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitpack.api import Frontend, LogprobOptions, check_callback, encoder_ids
from logitpack.api.pieces import PendingPieces, Piece
from logitpack.api.score import OnScore, as_score, no_outputs, warn_of_glued_words
from logitpack.api.surprisal import by_region, region_tokens
from logitpack.arguments import each_request, listed
from logitpack.arrays import NO_IDS, Ids
from logitpack.backends.interface import BULK_TOKENS
from logitpack.engine.call import Call, Pending
from logitpack.engine.request import Request, RequestOutput, TokenOutputs
from logitpack.errors import InputError
from logitpack.results import Score, Surprisal
from logitpack.text.chat import is_chat
from logitpack.text.inputs import Pair
from logitpack.text.offsets import LazyOffsets, Offsets, Spans
from logitpack.text.pairs import Preference

PendingScores = Pending[list[Score]] | PendingPieces[list[Score]]
# Copies are submitted in pieces of about this many tokens. Only a piece's last pack is not full.
_PIECE_TOKENS = 16 * BULK_TOKENS
_BLOCK_COPIES = 64  # This many copies of a text are built in one array.


def score(
    frontend: Frontend, given: Any, options: LogprobOptions, on_result: OnScore
) -> PendingScores:
    check_callback(on_result)
    reader = _Reader(frontend)
    items = each_request(reader.plain_pair, listed("pairs", given))
    texts = each_request(reader.pair, reader.inputs.pairs(items))
    warn_of_glued_words(items)
    frontend.warn_of_truncation(sum(text.truncated for text in texts), len(texts), stacklevel=4)
    return _Scoring(reader, texts, options, on_result).pending()


def score_documents(
    frontend: Frontend,
    given: Any,
    options: LogprobOptions,
    on_result: OnScore = None,
    *,
    bos_per_window: bool = False,
) -> list[Score]:
    """`bos_per_window` changes nothing, since every window has the special tokens."""
    check_callback(on_result)
    reader = _Reader(frontend)
    documents = reader.inputs.documents(each_request(reader.plain_text, listed("texts", given)))
    texts = each_request(
        lambda each: reader.text(each.ids, reader.word_starts(each.offsets), each.offsets),
        documents,
    )
    return _Scoring(reader, texts, options, on_result).pending().wait()


def surprisal(frontend: Frontend, given: Any, bow_correction: bool) -> list[Surprisal]:
    reader = _Reader(frontend)
    if bow_correction:
        raise InputError(
            "bow_correction (--bow-correction) is for decoders; a masked model sees where a word "
            "ends, so leave it out"
        )
    reader.check_knows_words()
    sentences, tokens = region_tokens(reader.inputs, given)
    texts = each_request(
        lambda each: reader.text(each.ids, reader.word_starts(*each.offsets)), tokens
    )
    # A `Surprisal` cannot say that it was truncated, so only a chosen `max_length` may cut it.
    each_request(lambda text: frontend.check_cut(True) if text.truncated else None, texts)
    scores = _Scoring(reader, texts, LogprobOptions(), None).pending().wait()
    return [
        by_region(sentence, own.regions[reader.is_scored(own.ids)], found.token_logprobs)
        for sentence, own, found in zip(sentences, tokens, scores, strict=True)
    ]


@dataclass(frozen=True, slots=True)
class _Text:
    ids: Ids  # These lack the special tokens that go around each copy.
    targets: Ids  # The indices of the tokens to score.
    mask_ends: Ids  # For each target, the index after the last token of its word.
    context: Ids  # The tokens before the first that may be scored, with the opening ones.
    offsets: Offsets | None
    truncated: bool

    @property
    def key(self) -> tuple[bytes, ...]:
        """Texts with the same key have the same copies."""
        return self.ids.tobytes(), self.targets.tobytes(), self.mask_ends.tobytes()


class _Reader:
    """Turns the inputs of one call into texts, and a text into its masked copies."""

    def __init__(self, frontend: Frontend) -> None:
        frontend.require("score")
        tokenizer = frontend.inputs.tokenizer
        mask = tokenizer.hf.mask_token_id if tokenizer else None
        if tokenizer is None or mask is None or mask >= frontend.architecture.vocab:
            raise InputError(
                "this model is an encoder, so it scores a token by masking it, but it has no "
                "tokenizer with a mask token in its vocabulary; load it with tokenizer= "
                "(--tokenizer), and set that tokenizer's mask_token"
            )
        self.frontend, self._tokenizer, self._mask = frontend, tokenizer, mask
        self.inputs = replace(frontend.inputs, masked=True, add_special_tokens=False, start_id=None)
        self._opening = np.array(tokenizer.opening, np.int32)
        self._closing = np.array(tokenizer.own_closing, np.int32)
        named = tokenizer.hf.cls_token_id, tokenizer.hf.sep_token_id, tokenizer.hf.pad_token_id
        self._unscored = np.array([*self._opening, *self._closing, *set(named) - {None}])
        self._specials = len(self._opening) + len(self._closing)
        self._room = frontend.max_length - self._specials
        if self._room < 1:
            raise InputError(
                f"max_length={frontend.max_length} leaves no room beside the special tokens; "
                "raise it (--max-length)"
            )

    def plain_pair(self, item: Any) -> Any:
        """Whatever is not a pair is left for `Inputs.pairs` to refuse."""
        if isinstance(item, Preference):
            item = item.prompt, item.reply
        if isinstance(item, tuple | list) and len(item) == 2:
            return self.plain_text(item[0]), self.plain_text(item[1])
        return item

    def plain_text(self, item: Any) -> Any:
        if is_chat(item):
            raise InputError("a masked model does not score chats; give it their text")
        encoder_ids.check_item(self.frontend, item)
        return item

    def pair(self, pair: Pair) -> _Text:
        """A long pair loses the start of its context, as a decoder's does."""
        starts = self.word_starts(pair.offsets)
        text = self.text(pair.continuation, starts, pair.offsets, pair.context)
        if not len(text.targets):
            raise InputError("the continuation has only special tokens, so give it some text")
        if not text.truncated:
            return text
        excess = len(text.ids) - self._room
        if excess > text.targets[0]:
            count = len(text.ids) - text.targets[0] + self._specials
            raise InputError(
                f"the continuation has {count} tokens with the special ones, but max_length is "
                f"{self.frontend.max_length}; raise that (--max-length {count}), or score it as a "
                "document"
            )
        self.frontend.check_cut(pair.may_be_cut)
        return replace(
            text,
            ids=text.ids[excess:],
            targets=text.targets - excess,
            mask_ends=text.mask_ends - excess,
            context=np.append(self._opening, text.context[len(self._opening) + excess :]),
        )

    def text(
        self,
        tokens: Ids,
        word_starts: Ids | None,
        offsets: Offsets | None = None,
        context: Ids = NO_IDS,
    ) -> _Text:
        """`word_starts` are indices into `tokens`. Without them, each token is a word."""
        ids = np.concatenate([context, tokens])
        opening, closing = self._tokenizer.missing_special_tokens(ids)
        first, dropped = len(self._opening) - len(opening), len(self._closing) - len(closing)
        ids, shift = ids[first : len(ids) - dropped], len(context) - first
        scored = np.flatnonzero(self.is_scored(tokens)).astype(np.int32)
        ends = scored + 1
        if word_starts is not None:
            ends = np.append(word_starts, len(tokens))[word_starts.searchsorted(scored, "right")]
        if offsets and len(scored) < len(tokens):
            offsets = partial(_spans_at, offsets, scored)
        return _Text(
            ids,
            scored + shift,
            (ends + shift).clip(max=len(ids)).astype(np.int32),
            np.append(self._opening, context[first:]),
            offsets,
            len(ids) > self._room,
        )

    def is_scored(self, tokens: Ids) -> NDArray[np.bool_]:
        return np.asarray((tokens[:, None] != self._unscored).all(axis=1))

    def word_starts(self, *parts: Offsets | None) -> Ids | None:
        """The tokens that start a word, in a text that was tokenised in parts. Ids have none."""
        starts: list[bool] = []
        for part in parts:
            if not isinstance(part, LazyOffsets):
                return None
            self.check_knows_words()
            words = self._tokenizer.word_ids(part.before + part.text)
            starts += (a != b for a, b in pairwise([-1, *words[len(words) - part.count :]]))
        return np.flatnonzero(starts).astype(np.int32)

    def check_knows_words(self) -> None:
        if not getattr(self._tokenizer.hf, "is_fast", False):
            raise InputError(
                "a masked model masks the rest of each word, and this Python tokenizer does not "
                "say where words end; load a fast tokenizer, or pass ids to mask each token alone"
            )

    def copy_length(self, text: _Text) -> int:
        return min(len(text.ids), self._room) + self._specials

    def copies(self, text: _Text, options: LogprobOptions) -> Iterator[Request]:
        """A request for each target, with the target as near the middle as the text allows."""
        width, lead = min(len(text.ids), self._room), len(self._opening)
        for first in range(0, len(text.targets), _BLOCK_COPIES):
            block = slice(first, first + _BLOCK_COPIES)
            targets, ends = text.targets[block, None], text.mask_ends[block, None]
            starts = (targets - width // 2).clip(0, len(text.ids) - width)
            read = starts + np.arange(width)  # [copies, width]
            is_masked = (targets <= read) & (read < ends)
            rows = np.empty((len(read), width + self._specials), np.int32)
            rows[:, :lead], rows[:, lead + width :] = self._opening, self._closing
            rows[:, lead : lead + width] = np.where(is_masked, self._mask, text.ids[read])
            positions = (lead + targets - starts).ravel().tolist()
            for ids, token, position in zip(rows, text.ids[targets], positions, strict=True):
                yield Request(ids, token, options.spec, position=position, salt=self.frontend.salt)


class _Scoring:
    """Submits the copies of some texts, and gathers their outputs. Equal texts are scored once."""

    def __init__(
        self, reader: _Reader, texts: Sequence[_Text], options: LogprobOptions, on_result: OnScore
    ) -> None:
        self._reader, self._texts = reader, texts
        self._options, self._on_result = options, on_result
        by_key: dict[tuple[bytes, ...], list[int]] = {}
        for index, text in enumerate(texts):
            by_key.setdefault(text.key, []).append(index)
        self._alike = {indices[0]: indices for indices in by_key.values()}
        self._left = {index: len(texts[index].targets) for index in self._alike}
        self._tokens = sum(n * reader.copy_length(texts[i]) for i, n in self._left.items())
        self._found: dict[int, TokenOutputs] = {}
        self._scores: dict[int, Score] = {}

    def pending(self) -> PendingScores:
        for index, count in self._left.items():
            if not count:
                self._finish(index, no_outputs(self._options))
        if self._tokens < _PIECE_TOKENS + BULK_TOKENS:
            return Pending(*next(self._pieces()), self._results)
        return PendingPieces(self._reader.frontend.client, self._pieces(), self._results)

    def _pieces(self) -> Iterator[Piece]:
        """The last piece has at least `BULK_TOKENS`, so that all may use the same buckets."""
        requests, places = list[Request](), list[tuple[int, int]]()
        size, left = 0, self._tokens
        for index in self._alike:
            for row, request in enumerate(self._reader.copies(self._texts[index], self._options)):
                requests.append(request)
                places.append((index, row))
                size += len(request.prompt)
                if size >= _PIECE_TOKENS and left - size >= BULK_TOKENS:
                    yield self._piece(requests, places)
                    requests, places, size, left = [], [], 0, left - size
        yield self._piece(requests, places)

    def _piece(self, requests: list[Request], places: list[tuple[int, int]]) -> Piece:
        call = Call(self._reader.frontend.client, requests, input_of=lambda i: places[i][0])
        return call, partial(self._add, places)

    def _add(self, places: list[tuple[int, int]], output: RequestOutput) -> None:
        index, row = places[output.request]
        if index not in self._found:  # The first output gives the fields' shapes and types.
            self._found[index] = output.values.at(np.zeros(self._left[index], np.intp))
        for whole, own in zip(self._found[index], output.values, strict=True):
            if own is not None:
                whole[row] = own[0]
        self._left[index] -= 1
        if not self._left[index]:
            self._finish(index, self._found.pop(index))

    def _finish(self, first: int, values: TokenOutputs) -> None:
        for index in self._alike[first]:
            text = self._texts[index]
            own = values if index == first else values.at(np.arange(len(text.targets)))
            self._scores[index] = as_score(
                text.context, own.token_ids, own, self._options, text.truncated, text.offsets
            )
        if self._on_result:
            for index in self._alike[first]:
                self._on_result(index, self._scores[index])

    def _results(self) -> list[Score]:
        return [self._scores[index] for index in range(len(self._texts))]


def _spans_at(offsets: Offsets, indices: Ids) -> Spans:
    return offsets()[indices]
