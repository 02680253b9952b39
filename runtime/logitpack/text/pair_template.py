"""The special tokens and the token types that a tokenizer gives a pair of texts."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from logitpack.arrays import NO_IDS, Ids
from logitpack.errors import InputError


@dataclass(frozen=True)
class PairTemplate:
    """For BERT it is [CLS] first [SEP] second [SEP], with type 1 from the second text on."""

    opening: Ids
    middle: Ids
    closing: Ids
    # One for each special token and each text, in order. It is None if the tokenizer passes no
    # types to the model, or only zeros.
    types: Ids | None

    @classmethod
    def of(cls, hf: Any, text: str, ids: list[int]) -> Self:
        """It is read off what `hf` makes of `text`, which has these `ids`, paired with itself."""
        encoded = hf(text, text)
        full, size = list(encoded["input_ids"]), len(ids)
        starts = [start for start in range(len(full)) if full[start : start + size] == ids]
        if not ids or not starts or starts[0] + size > starts[-1]:
            raise InputError("this tokenizer cannot encode a pair of texts; join them into one")
        first, second = starts[0], starts[-1]
        types = list(encoded.get("token_type_ids", []))
        types = types[: first + 1] + types[first + size : second + 1] + types[second + size :]
        return cls(
            np.array(full[:first], np.int32),
            np.array(full[first + size : second], np.int32),
            np.array(full[second + size :], np.int32),
            np.array(types, np.int32) if any(types) else None,
        )

    @property
    def size(self) -> int:
        return len(self.opening) + len(self.middle) + len(self.closing)

    def join(self, first: Ids, second: Ids) -> tuple[Ids, Ids | None]:
        """The pair's ids and its token types."""
        ids = np.concatenate([self.opening, first, self.middle, second, self.closing])
        if self.types is None:
            return ids, None
        counts = [1] * len(self.types)
        counts[len(self.opening)], counts[-1 - len(self.closing)] = len(first), len(second)
        return ids, self.types.repeat(counts)

    def matches(self, ids: Ids) -> bool:
        """Whether `ids` have this template's special tokens around and between two texts."""
        start, stop = len(self.opening), len(ids) - len(self.closing)
        if not len(self.middle) or len(ids) < self.size:
            return False
        has_ends = (ids[:start] == self.opening).all() and (ids[stop:] == self.closing).all()
        return bool(has_ends and self.middle[0] in ids[start:stop])

    def with_opening(self, opening: list[int]) -> Self:
        types = self.types
        if types is not None:
            types = np.append(np.zeros(len(opening), np.int32), types[len(self.opening) :])
        return replace(self, opening=np.array(opening, np.int32), types=types)

    def without_special_tokens(self) -> Self:
        texts = [len(self.opening), -1 - len(self.closing)]
        return type(self)(NO_IDS, NO_IDS, NO_IDS, None if self.types is None else self.types[texts])
