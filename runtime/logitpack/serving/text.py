"""Prompts to ids, and tokens to the strings that replies hold."""

from collections.abc import Sequence

import numpy as np

from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.model import Model
from logitpack.text.detokenizer import Detokenizer, detokenize
from logitpack.text.inputs import Inputs
from logitpack.text.offsets import token_spans
from logitpack.text.tokenizer import Tokenizer

Prompt = str | list[int]


class Text:
    """It follows the model's own rules. Without a tokenizer, all text is empty."""

    def __init__(self, model: Model) -> None:
        hf, self._tokenizer = model.tokenizer, None
        starts = [model.config.get("bos_token_id"), *model.info["eos_token_ids"]]
        if hf is not None:
            self._tokenizer = Tokenizer(hf, model.info["add_bos"], model.is_encoder_decoder)
            starts = [*self._tokenizer.opening, hf.bos_token_id, hf.eos_token_id]
        start = next((each for each in starts if each is not None), None)
        self._inputs = Inputs(model.vocab_size, self._tokenizer, start, model.max_length)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError("this model has no tokenizer; send ids, or serve it with --tokenizer")
        return self._tokenizer

    def encode(self, prompts: Sequence[Prompt]) -> list[Ids]:
        return self._inputs.contexts(list(prompts), truncate=False)

    def check(self, ids: list[int]) -> None:
        self._inputs.ids(ids, "tokens")

    def decode(self, ids: list[int]) -> str:
        return detokenize(self._tokenizer, ids)[0] if self._tokenizer else ""

    def continuation(self, prompt: Ids, token: int, stop: list[str]) -> tuple[str, bool]:
        """What one token adds to a prompt, up to any stop string, and whether it met one."""
        if self._tokenizer is None and not stop:
            return "", False
        detokenizer = Detokenizer(self.tokenizer, prompt, stop)
        return detokenizer.add(token) + detokenizer.flush(), detokenizer.stopped

    def name(self, token: int) -> str:
        return self._tokenizer.token_name(token) if self._tokenizer else f"token_id:{token}"

    def prompt_offsets(self, prompt: Prompt, ids: list[int]) -> list[int]:
        """The character of the echoed prompt at which each of its `ids` starts."""
        if self._tokenizer is None or not prompt:
            return [0] * len(ids)
        if not isinstance(prompt, str):
            return detokenize(self._tokenizer, ids)[1]
        starts, ends = token_spans(self._tokenizer, prompt).T
        # Some tokenizers leave a token's leading space out of its offsets.
        starts = np.minimum(starts, np.append(0, ends)[:-1])
        return [0] * (len(ids) - len(starts)) + list(starts.tolist())

    def answer_offsets(self, prompt: Ids, ids: list[int], text: str) -> list[int]:
        """The character of `text`, which `ids` added to a prompt, at which each of them starts."""
        if self._tokenizer is None:
            return [0] * len(ids)
        return [min(at, len(text)) for at in detokenize(self._tokenizer, ids, prompt)[1]]
