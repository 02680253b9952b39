"""A transformers tokenizer, with the rules for special tokens and what each token stands for."""

import copy
import pickle
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise, starmap
from typing import Any

import numpy as np

from logitpack.arrays import NO_IDS, Ids
from logitpack.errors import InputError
from logitpack.text.boundaries import ANCHOR, Boundaries
from logitpack.text.pair_template import PairTemplate

# The methods through which a subclass can change how a list of texts is encoded.
_ENCODERS = ("__call__", "_call_one", "batch_encode_plus", "_batch_encode_plus", "_encode_plus")
_DECODERS = ("decode", "_decode")
_BATCH_CHARS = 2**20  # The Rust library needs over 100 bytes for each character of a batch.
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# Byte-level BPE spells the bytes that are not printable with the characters from U+0100 on.
_UNPRINTABLE = dict(enumerate([*range(33), *range(127, 161), 173], start=256))
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # Invalid UTF-8 decodes as this.
_resetting = threading.Lock()


class Tokenizer:
    """Wraps `hf`, a transformers tokenizer. Several threads may use it at once."""

    def __init__(self, hf: Any, add_bos: bool | None, for_encoder: bool) -> None:
        self.hf, self.for_encoder, self._add_bos = hf, for_encoder, add_bos
        core = getattr(hf, "backend_tokenizer", None)
        # The Rust tokenizer, if calling it directly gives the same ids as calling `hf`.
        is_stock = _are_stock(hf, _ENCODERS) and hasattr(core, "encode_batch_fast")
        self.core: Any = core if is_stock else None
        self._core_decodes = is_stock and _are_stock(hf, _DECODERS)
        # These are the ids of ordinary text. A token decoded after them keeps its leading space.
        self.anchor = plain = self.encode(ANCHOR)
        full = hf(ANCHOR)["input_ids"]
        start = next((i for i in range(len(full)) if full[i : i + len(plain)] == plain), 0)
        self.opening: list[int] = full[:start]  # These go before a text, such as a BOS.
        self.own_closing: list[int] = full[start + len(plain) :]  # `hf` puts these after a text.
        if add_bos is False:
            self.opening = []
        elif add_bos and not self.opening:
            if hf.bos_token_id is None:
                raise InputError("add_bos is set, but this tokenizer has no BOS; leave it out")
            self.opening = [hf.bos_token_id]
        # This is set for a GGUF file's tokenizer, whose chats start as its texts do.
        opens_chats = getattr(hf, "init_kwargs", {}).get("add_bos_to_chats")
        self.chat_opening: str = hf.bos_token if opens_chats and self.opening else ""
        self._raw_bytes: dict[int, bytes | None] = {}
        self._boundaries: Boundaries | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """The pickle and the rebuilt tokenizer are both cached, since they are slow to make."""
        return _unpickle, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps((type(self), self.hf, self._add_bos, self.for_encoder))

    @property
    def boundaries(self) -> Boundaries | None:
        """Where a text can be cut. Only the Rust tokenizer has a definition that shows it."""
        if self.core and (self._boundaries is None or self._boundaries.are_outdated):
            self._boundaries = Boundaries(self.core)
        return self._boundaries

    @cached_property
    def pair_template(self) -> PairTemplate:
        template = PairTemplate.of(self.hf, ANCHOR, self.anchor)
        return template if self._add_bos is None else template.with_opening(self.opening)

    @cached_property
    def lowercased(self) -> "Tokenizer":
        """A copy for sentence-transformers' `do_lower_case`, which spares the special tokens."""
        from tokenizers import normalizers

        if not getattr(self.hf, "is_fast", False):
            raise InputError("do_lower_case needs a fast tokenizer; load the model with one")
        own = self.hf.backend_tokenizer.normalizer
        steps = list(own) if type(own).__name__ == "Sequence" else [own]
        if any(isinstance(step, normalizers.Lowercase) for step in steps):
            return self
        hf = copy.deepcopy(self.hf)
        steps = [normalizers.Lowercase(), *(step for step in steps if step is not None)]
        hf.backend_tokenizer.normalizer = normalizers.Sequence(steps)
        return Tokenizer(hf, self._add_bos, self.for_encoder)

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens added."""
        return self._encode_batch([text])[0]

    def encode_each(self, texts: Iterable[str]) -> Iterator[Ids]:
        """`encode` for many texts, in parallel batches of bounded size. Equal ones share ids."""
        batch: list[str] = []
        size = 0
        for text in texts:
            batch.append(text)
            size += len(text) + 16  # An encoding has a fixed cost too.
            if size >= _BATCH_CHARS:
                yield from self._encode_shared(batch)
                batch, size = [], 0
        if batch:
            yield from self._encode_shared(batch)

    def offset_mapping(self, text: str) -> list[tuple[int, int]]:
        """The characters of each token of `encode(text)`. Only a fast tokenizer knows them."""
        self._reset()
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        return list(self.hf(text, **options)["offset_mapping"])

    def word_ids(self, text: str) -> list[int]:
        """The word of each token of `encode(text)`. Only a fast tokenizer knows them."""
        self._reset()
        if self.core:
            return list(self.core.encode(text, add_special_tokens=False).word_ids)
        return list(self.hf(text, add_special_tokens=False, verbose=False).word_ids())

    def add_special_tokens(self, ids: list[int]) -> list[int]:
        opening, closing = self.missing_special_tokens(ids)
        return opening + ids + closing

    def missing_special_tokens(self, ids: list[int] | Ids) -> tuple[list[int], list[int]]:
        """Those that open a context and close an encoder's, unless `ids` has them already."""
        opening, closing = self.opening, self.own_closing if self.for_encoder else []
        if opening and list(ids[: len(opening)]) == opening:
            opening = []
        if closing and list(ids[-len(closing) :]) == closing:
            closing = []
        return opening, closing

    def decode(self, ids: Sequence[int]) -> str:
        if self._core_decodes:  # `hf` takes several times as long to call it.
            return str(self.core.decode(ids, skip_special_tokens=False))
        return str(self.hf.decode(list(ids), clean_up_tokenization_spaces=False))

    def decode_after(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add to `before`, which must hold whole characters."""
        start, whole = self.decode(before), self.decode([*before, *ids])
        return whole[len(start) :] if whole.startswith(start) else self.decode(ids)

    @cached_property
    def added_tokens(self) -> dict[int, Any]:
        return dict(getattr(self.hf, "added_tokens_decoder", {}))

    @cached_property
    def special_ids(self) -> frozenset[int]:
        marked = (token for token, added in self.added_tokens.items() if added.special)
        return frozenset([*self.hf.all_special_ids, *marked])

    def raw_bytes(self, token: int) -> bytes | None:
        """The bytes of a byte-fallback token, or of a token that holds part of a character.

        A token that is text gives None. An id that the tokenizer lacks gives no bytes: many models
        pad their vocabulary with such ids.
        """
        if token not in self._raw_bytes:
            self._raw_bytes[token] = self._find_raw_bytes(token)
        return self._raw_bytes[token]

    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 bytes that a token stands for in the middle of a text."""
        raw = self.raw_bytes(token)
        return self.decode_after(self.anchor, [token]).encode() if raw is None else raw

    @property
    def decodes_each_alone(self) -> bool:
        """Whether a token of whole characters has the same text wherever it stands."""
        return self._core_decodes and type(self.core.decoder).__name__ == "ByteLevel"

    def token_name(self, token: int) -> str:
        """A token's text, or "token_id:N" if it is not whole characters or another has that text.

        Distinct tokens have distinct names. The first call decodes the whole vocabulary.
        """
        return self._names.get(token) or f"token_id:{token}"

    @cached_property
    def _names(self) -> dict[int, str]:
        owners: dict[str, int] = {}
        # A byte-fallback token comes last, so it is named by its text only if no other token is.
        tokens = self.hf.get_vocab().values()
        for token in sorted(tokens, key=lambda each: (bool(self.raw_bytes(each)), each)):
            owners.setdefault(self.token_bytes(token).decode(errors="replace"), token)
        return {
            token: text
            for text, token in owners.items()
            if REPLACEMENT not in text and not text.startswith("token_id:")
        }

    def _find_raw_bytes(self, token: int) -> bytes | None:
        try:
            spelling = self.hf.convert_ids_to_tokens(token)
        except LookupError:
            spelling = None
        if spelling is None:
            return b""
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return None if self.decode([token]) == spelling else bytes.fromhex(byte[1])
        try:
            raw = spelling.translate(_UNPRINTABLE).encode("latin-1")
        except UnicodeEncodeError:
            return None
        lossy = raw.decode(errors="replace"), raw.decode(errors="ignore")
        return raw if lossy[0] != lossy[1] and self.decode([token]) in lossy else None

    def _encode_shared(self, texts: list[str]) -> list[Ids]:
        """A start that several texts have, such as their examples, is tokenised once.

        In sorted order, each text takes the ids of the one before it, up to a boundary.
        """
        ordered = sorted(set(texts))
        starts = [0] * len(ordered)
        if len(ordered) > 1 and (boundaries := self.boundaries):
            starts[1:] = starmap(boundaries.last_shared, pairwise(ordered))
        # The rest of a text is cut wherever a later text stops sharing it.
        spans: list[list[tuple[int, int]]] = []
        later: list[int] = []  # These are starts of later texts, ascending.
        for text, start in zip(reversed(ordered), reversed(starts), strict=True):
            cuts = [start, *(each for each in later if each > start), len(text)]
            later = [*(each for each in later if each < start), start]
            spans.append(list(pairwise(cuts)))
        spans.reverse()
        parts = [
            ANCHOR + text[start:stop] if start else text[:stop]
            for text, own in zip(ordered, spans, strict=True)
            for start, stop in own
        ]

        encoded, found, ids = iter(self._encode_batch(parts)), {}, NO_IDS
        counts = {0: 0}  # The present text has this many tokens before each of its cuts.
        for text, own in zip(ordered, spans, strict=True):
            kept, new = counts[own[0][0]], list[int]()
            for start, stop in own:
                new += next(encoded)[len(self.anchor) if start else 0 :]
                counts[stop] = kept + len(new)
            found[text] = ids = np.concatenate([ids[:kept], np.array(new, np.int32)])
        return [found[text] for text in texts]

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        self._reset()
        if self.core:  # This leaves out the offsets, which take a third of the time.
            encoded = self.core.encode_batch_fast(texts, add_special_tokens=False)
            return [each.ids for each in encoded]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self.hf(texts, **options)["input_ids"])

    def _reset(self) -> None:
        """Undo the truncation or padding that a user's own call leaves on a fast tokenizer."""
        core = getattr(self.hf, "backend_tokenizer", None)
        splits = getattr(self.hf, "split_special_tokens", False)
        if core and (core.truncation or core.padding or core.encode_special_tokens != splits):
            with _resetting:  # A second reset would fail while the first thread is encoding.
                self.hf("", verbose=False)


def _are_stock(hf: Any, methods: Iterable[str]) -> bool:
    owners = {getattr(getattr(hf, name, None), "__module__", None) for name in methods}
    return all(not each or each.startswith("transformers.tokenization_") for each in owners)


@lru_cache(maxsize=4)
def _unpickle(pickled: bytes) -> Any:
    kind, *arguments = pickle.loads(pickled)
    return kind(*arguments)
