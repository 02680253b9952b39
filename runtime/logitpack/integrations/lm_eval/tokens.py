"""Text to ids and back, exactly as `hf` does it. Its rules for scoring and generating differ."""

import functools
from typing import Any

from lm_eval import utils
from lm_eval.models.utils import has_bos_prefix, postprocess_generated_text

from logitpack.arguments import integer
from logitpack.errors import InputError
from logitpack.model import Model

Ids = list[int]


class HfTokens:
    def __init__(self, model: Model, add_bos: bool | None, prefix_id: int | None) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        self._causal, self._add_special = not model.is_encoder_decoder, add_bos is not False
        starts = (prefix_id, tokenizer.bos_token_id, tokenizer.eos_token_id)
        start = next((each for each in starts if each is not None), None)
        self.prefix_id = integer("prefix_token_id", start, 0, model.vocab_size - 1)
        # `hf` decodes a decoder's start token with its answer. Usually it is special, and dropped.
        self._answer_start = [] if self._causal else [model.config["decoder_start_token_id"]]
        self._prefix: str = tokenizer.decode(self.prefix_id)
        eos_id = tokenizer.eos_token_id
        self.eos: str | None = None if eos_id is None else tokenizer.decode(eos_id)
        # A question's choices come one after another, and share their context.
        self._encode = functools.lru_cache(maxsize=4)(self._tokenize)

    def encode(self, text: str, add_special_tokens: bool | None = None) -> Ids:
        if add_special_tokens is None:
            add_special_tokens = self._add_special and not has_bos_prefix(text, self._prefix)
        return list(self._encode(text, add_special_tokens))

    def windows(self, text: str, length: int) -> list[tuple[Ids, Ids]]:
        """Where the tokenizer adds a BOS, the first has it twice, and scores the second."""
        overlapping = utils.get_rolling_token_windows(self.encode(text), self.prefix_id, length, 1)
        return list(map(utils.make_disjoint_window, overlapping))

    def prompt(self, text: str, truncation: bool) -> Ids:
        has_bos = has_bos_prefix(text, self._tokenizer.bos_token)
        special = not self._causal or (self._add_special and not has_bos)
        return self._tokenize(text, special, truncation) or [self.prefix_id]

    def answer(self, ids: Ids, until: list[str], think_end: Any) -> str:
        """`think_end` is the text or the id after which the answer starts, or None."""
        ids = self._answer_start + ids
        if not isinstance(think_end, int):
            text = self._tokenizer.decode(ids, skip_special_tokens=True)
            return str(postprocess_generated_text(text, until, think_end))
        start = max((i + 1 for i, token in enumerate(ids) if token == think_end), default=0)
        text = self._tokenizer.decode(ids[start:], skip_special_tokens=True).lstrip()
        return str(postprocess_generated_text(text, until, None))

    def _tokenize(self, text: str, special: bool, truncation: bool = False) -> Ids:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(
                "the text has half of a surrogate pair; mend the task's data"
            ) from None
        options = {"add_special_tokens": special, "truncation": truncation, "verbose": False}
        return list(self._tokenizer.encode(text, **options))
