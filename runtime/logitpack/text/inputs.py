"""Turns what callers pass, text or ids, into checked ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from logitpack.arguments import each_request
from logitpack.errors import InputError
from logitpack.scheduling.plan import Ids
from logitpack.text.codec import Codec

Input = str | Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor


@dataclass(frozen=True)
class Inputs:
    vocab: int
    codec: Codec | None
    start_id: int | None  # stands for an empty context: the BOS, else the EOS

    def ids(self, given: Any, name: str = "it") -> Ids:
        try:
            array = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)
        except (RuntimeError, TypeError, ValueError):
            array = np.asarray(None)
        has_flags = isinstance(given, list | tuple) and bool in map(type, given)
        if array.ndim != 1 or has_flags or (array.size and array.dtype.kind not in "iu"):
            raise InputError(f"{name} must be text or a flat list of token ids, not {given!r:.60}")
        if array.size and array.astype(np.uint64).max() >= self.vocab:  # negative ids wrap
            stray = array[(array < 0) | (array >= self.vocab)][0]
            raise InputError(
                f"{name} has token id {stray}, but this model's ids are 0 to {self.vocab - 1}; "
                "use the model's own tokenizer"
            )
        return array.astype(np.int32)

    def start(self) -> Ids:
        if self.start_id is None or not 0 <= self.start_id < self.vocab:
            raise InputError("this model has no BOS or EOS to start from; give a context")
        return np.array([self.start_id], np.int32)

    def sequences(self, items: list[Any]) -> list[Ids]:
        """Text is framed as a context."""
        return each_request(
            self.ids, self._encoded(each_request(self._checked, items), framed=True)
        )

    def contexts(self, items: list[Any]) -> list[Ids]:
        return each_request(self._or_start, self.sequences(items))

    def documents(self, items: list[Any]) -> list[Ids]:
        """The start token is the first context, so text that spells it out loses it."""
        encoded = self._encoded(each_request(self._checked, items), framed=False)
        for index, item in enumerate(items):
            if isinstance(item, str) and encoded[index][:1] == [self.start_id]:
                encoded[index] = encoded[index][1:]
        return each_request(self.ids, encoded)

    def pairs(self, items: list[Any]) -> list[tuple[Ids, Ids]]:
        pairs = each_request(self._checked_pair, items)
        texts = [i for i, (a, b) in enumerate(pairs) if isinstance(a, str) and isinstance(b, str)]
        if texts and self.codec:
            for index, (context, rest) in zip(
                texts, self.codec.pairs([pairs[i] for i in texts]), strict=True
            ):
                if not context and len(rest) > 1 and rest[0] == self.start_id:  # spelled out
                    context, rest = rest[:1], rest[1:]
                pairs[index] = self.codec.framed(context), rest
        contexts = self._encoded([context for context, _ in pairs], framed=True)
        continuations = self._encoded([continuation for _, continuation in pairs], framed=False)
        given = (continuation for _, continuation in pairs)
        return each_request(self._pair_ids, zip(contexts, continuations, given, strict=True))

    def _encoded(self, items: list[Any], framed: bool) -> list[Any]:
        if self.codec is None:
            return items
        encoded = self.codec.plain([item for item in items if isinstance(item, str)])
        ids = map(self.codec.framed, encoded) if framed else iter(encoded)
        return [next(ids) if isinstance(item, str) else item for item in items]

    def _checked(self, item: Any) -> Any:
        if isinstance(item, str):
            if self.codec is None:
                raise InputError(
                    "this model has no tokenizer; pass ids, or load it with tokenizer="
                )
            try:
                item.encode()
            except UnicodeEncodeError as error:
                raise InputError(
                    f"the text has half of a surrogate pair at character {error.start}; "
                    "decode its source as what it is, or remove that character"
                ) from None
        return item

    def _checked_pair(self, item: Any) -> tuple[Any, Any]:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(
                f"expected a list of (context, continuation) pairs, but got {item!r:.60}"
            )
        context, continuation = map(self._checked, item)
        if isinstance(continuation, str) and not continuation:  # before white space can move in
            raise _empty_continuation()
        return context, continuation

    def _pair_ids(self, pair: tuple[Any, Any, Any]) -> tuple[Ids, Ids]:
        """The last of the three is still text only where the context came as ids."""
        context, rest, text = self.ids(pair[0], "the context"), *pair[1:]
        if isinstance(text, str) and self.codec and context.tolist() not in ([], [self.start_id]):
            rest = self.codec.following(context.tolist(), text, rest)
        continuation = self.ids(rest, "the continuation")
        if not len(continuation):
            raise _empty_continuation()
        return self._or_start(context), continuation

    def _or_start(self, ids: Ids) -> Ids:
        return ids if len(ids) else self.start()


def _empty_continuation() -> InputError:
    return InputError("the continuation has no tokens, so there is nothing to score; give it some")
