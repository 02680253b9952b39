"""The interface that `calls/` expects of the text layer."""

from collections.abc import Sequence
from typing import Any

from logitpack.text import inputs
from logitpack.text.detokenizer import Detokenizer, detokenize
from logitpack.text.tokenizer import Tokenizer


class Codec:
    def __init__(self, own: Tokenizer) -> None:
        self.own, self.tokenizer = own, own.hf

    def decode_after(self, before: Sequence[int], ids: Sequence[int]) -> str:
        return detokenize(self.own, ids, before)[0]


class Inputs(inputs.Inputs):
    @property
    def codec(self) -> Codec | None:
        return Codec(self.tokenizer) if self.tokenizer else None

    def pairs(self, items: list[Any]) -> list[Any]:
        return [(pair.context, pair.continuation) for pair in super().pairs(items)]

    def documents(self, items: list[Any]) -> list[Any]:
        return [document.ids for document in super().documents(items)]


class StopStrings:
    def __init__(self, codec: Codec, strings: Sequence[str]) -> None:
        self._tokenizer, self._strings = codec.own, strings
        self._reach = max(len(string.encode()) for string in strings) + 1

    def __call__(self, ids: Sequence[int], generated: int) -> bool:
        recent = min(generated, self._reach)
        detokenizer = Detokenizer(self._tokenizer, ids[-recent - 8 : -recent], self._strings)
        for token in ids[-recent:]:
            detokenizer.add(token)
        return detokenizer.stopped

    def cut(self, text: str) -> str:
        return text[: min((text.find(s) for s in self._strings if s in text), default=len(text))]
