"""Text to ids and back, with the rules for special tokens and for the join inside a pair."""

import operator
import pickle
import threading
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

from logitpack.errors import InputError

_LOOK_BACK = 8  # tokens that show a decoder that a text does not start here
# The methods through which a subclass can change how a list of texts is encoded.
_ENCODERS = ("__call__", "_call_one", "batch_encode_plus", "_batch_encode_plus", "_encode_plus")
_lock = threading.Lock()  # a call may reset a fast tokenizer's truncation, which is not thread-safe


class Codec:
    _pickled = b""

    def __init__(self, tokenizer: Any, add_bos: bool | None, for_encoder: bool) -> None:
        self.tokenizer, self._for_encoder = tokenizer, for_encoder
        (plain,), full = self.plain(["a"]), tokenizer("a")["input_ids"]
        start = next((i for i in range(len(full)) if full[i : i + len(plain)] == plain), 0)
        self.opening: list[int] = full[:start]
        self._closing: list[int] = full[start + len(plain) :] if for_encoder else []
        if add_bos is False:
            self.opening = []
        elif add_bos and not self.opening:
            if tokenizer.bos_token_id is None:
                raise InputError("add_bos is set, but this tokenizer has no BOS; leave it out")
            self.opening = [tokenizer.bos_token_id]

    def __reduce__(self) -> tuple[Any, ...]:
        """Replicas are sent it with each call, and a tokenizer is slow to rebuild."""
        self._pickled = self._pickled or pickle.dumps(vars(self))
        return _rebuilt, (self._pickled,)

    def plain(self, texts: Sequence[str]) -> list[list[int]]:
        """With nothing added. Equal texts are encoded once."""
        distinct = list(dict.fromkeys(texts))
        if not distinct:
            return []
        with _lock:
            ids = dict(zip(distinct, _encode(self.tokenizer, distinct), strict=True))
        return [ids[text] for text in texts]

    def framed(self, ids: list[int]) -> list[int]:
        """With the special tokens that open and close a context, unless it has them already."""
        opening = [] if ids[: len(self.opening)] == self.opening else self.opening
        closing = [] if ids[len(ids) - len(self._closing) :] == self._closing else self._closing
        return opening + ids + closing

    def pairs(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[list[int], list[int]]]:
        """Unframed. White space belongs to the word after it, so it moves to the continuation."""
        contexts = [context.rstrip() for context, _ in pairs]
        wholes = [context + continuation for context, continuation in pairs]
        rests = [whole[len(context) :] for context, whole in zip(contexts, wholes, strict=True)]
        if self._for_encoder:
            return list(zip(self.plain(contexts), self.plain(rests), strict=True))
        encoded = self.plain(contexts + wholes)
        return list(map(self._split, encoded, encoded[len(pairs) :], rests))

    def following(self, context: Sequence[int], text: str, alone: list[int]) -> list[int]:
        """`alone` is `text` by itself, which some tokenizers start with a space of their own."""
        if self._for_encoder or self.decode_after(context, alone) == text:
            return alone
        ids = self._after_break(text)
        return ids if self.decode_after(context, ids) == text else alone

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)
        return text

    def decode_after(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """What `ids` add to a text. Alone, they might lose a leading space."""
        before = [] if self._for_encoder else list(before[-_LOOK_BACK:])
        start, whole = self.decode(before), self.decode([*before, *ids])
        return whole[len(start) :] if whole.startswith(start) else self.decode(ids)

    def _split(
        self, context: list[int], whole: list[int], rest: str
    ) -> tuple[list[int], list[int]]:
        if whole[: len(context)] == context:
            return context, whole[len(context) :]
        # A token spans the join. Encode the rest apart: alone, or after a line break for the
        # tokenizers that start every text with a space.
        text = self.decode(whole)
        for ids in (*self.plain([rest]), self._after_break(rest)):
            if self.decode(context + ids) == text:
                return context, ids
        # Else score the spanning token whole.
        cut = sum(takewhile(bool, map(operator.eq, context, whole)))
        return whole[:cut], whole[cut:]

    def _after_break(self, text: str) -> list[int]:
        line_break, both = self.plain(["\n", f"\n{text}"])
        return both[len(line_break) :]


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """transformers has the Rust library find each token's offsets too, a third of the time."""
    core = getattr(tokenizer, "backend_tokenizer", None)
    owners = {getattr(getattr(tokenizer, name, None), "__module__", None) for name in _ENCODERS}
    is_stock = all(each is None or each.startswith("transformers.tokenization_") for each in owners)
    own = 1 if is_stock and hasattr(core, "encode_batch_fast") else len(texts)
    # This call also sets the core's truncation, padding and handling of special tokens.
    encoded = tokenizer(
        texts[:own], add_special_tokens=False, return_attention_mask=False, verbose=False
    )
    ids: list[list[int]] = encoded["input_ids"]
    if core and texts[own:]:
        ids += (each.ids for each in core.encode_batch_fast(texts[own:], add_special_tokens=False))
    return ids


@lru_cache(maxsize=4)
def _rebuilt(pickled: bytes) -> Codec:
    codec = Codec.__new__(Codec)
    vars(codec).update(pickle.loads(pickled))
    return codec


class StopStrings:
    """Tells whether the newest token completes one of some strings."""

    def __init__(self, codec: Codec, strings: Sequence[str]) -> None:
        self._codec, self._strings = codec, strings
        self._reach = max(len(string.encode()) for string in strings) + 1  # a token is 1+ bytes

    def __call__(self, ids: Sequence[int], generated: int) -> bool:
        recent = min(generated, self._reach)
        text = self._codec.decode_after(ids[-recent - _LOOK_BACK : -recent], ids[-recent:])
        return any(string in text for string in self._strings)

    def cut(self, text: str) -> str:
        return text[: min((text.find(s) for s in self._strings if s in text), default=len(text))]
