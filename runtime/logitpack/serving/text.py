"""Prompts to ids, and tokens to the strings that replies hold."""

import functools
from collections.abc import Iterator, Sequence

from logitpack.errors import InputError
from logitpack.model import Model
from logitpack.scheduling.plan import Ids
from logitpack.text.codec import Codec, StopStrings
from logitpack.text.inputs import Inputs

Prompt = str | list[int]
_PARTIAL = "\N{REPLACEMENT CHARACTER}"  # how part of a character decodes
_LONGEST_RUN = 16  # tokens to wait for a character's end


class Text:
    """It follows the model's own rules. Without a tokenizer, all text is empty."""

    def __init__(self, model: Model) -> None:
        tokenizer = model.tokenizer
        self._codec, self._anchor, self._special = None, [], set()
        starts = [model.config.get("bos_token_id"), *model.info["eos_token_ids"]]
        if tokenizer is not None:
            self._codec = Codec(tokenizer, model.info["add_bos"], model.is_encoder_decoder)
            (self._anchor,) = self._codec.plain(["a"])
            self._special = set(tokenizer.all_special_ids)
            starts = [*self._codec.opening, tokenizer.bos_token_id, tokenizer.eos_token_id]
        start = next((each for each in starts if each is not None), None)
        self._inputs = Inputs(model.vocab_size, self._codec, start)
        self._piece = functools.lru_cache(maxsize=2 * model.vocab_size)(self._decode_midway)

    @property
    def codec(self) -> Codec:
        if self._codec is None:
            raise InputError("this model has no tokenizer; send ids, or serve it with --tokenizer")
        return self._codec

    def encode(self, prompts: Sequence[Prompt]) -> list[Ids]:
        return self._inputs.contexts(list(prompts))

    def check(self, ids: list[int]) -> None:
        self._inputs.ids(ids, "tokens")

    def decode(self, ids: list[int]) -> str:
        return self._codec.decode(ids) if self._codec else ""

    def continuation(self, prompt: Ids, token: int, stop: list[str]) -> tuple[str, bool]:
        """What one token adds to a prompt, up to any stop string, and whether it met one."""
        text = self._codec.decode_after(prompt.tolist(), [token]) if self._codec else ""
        kept = StopStrings(self.codec, stop).cut(text) if stop else text
        return kept, kept != text

    def name(self, token: int) -> str:
        """Tokens that are no text by themselves would all look alike, so they go by their ids."""
        piece = self._piece(token)
        return piece if piece and _PARTIAL not in piece else f"token_id:{token}"

    def offsets(self, ids: list[int], text: str) -> Iterator[int]:
        """The character of `text` at which each token starts."""
        start, within = 0, 0
        run: list[int] = []  # tokens since the last whole character, which ended at `start`
        for token in ids:
            yield min(start + within, len(text))
            run.append(token)
            piece = self._piece(*run)
            if piece.endswith(_PARTIAL) and len(run) < _LONGEST_RUN:
                within = len(piece) - 1
                continue
            if not text.startswith(piece, start):  # the tokenizer added a BOS, or a first space
                piece = "" if token in self._special else piece.removeprefix(" ")
            start, within, run = start + len(piece), 0, []

    def _decode_midway(self, *ids: int) -> str:
        return self._codec.decode_after(self._anchor, ids) if self._codec else ""
