"""Prompts to ids, and tokens to the strings that replies hold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.model import Model
from logitpack.serving.limits import Refusal, longer_model
from logitpack.text.chat import Chat
from logitpack.text.detokenizer import detokenize
from logitpack.text.offsets import token_spans
from logitpack.text.tokenizer import Tokenizer


def size_of(prompt: Any) -> int:
    """In characters or ids."""
    return len(repr(prompt)) if isinstance(prompt, Chat) else len(prompt)


class Text:
    """It follows the model's own rules. Without a tokenizer, all text is empty."""

    def __init__(self, model: Model) -> None:
        self._inputs, self._max_length = model._frontend.inputs, model.max_length
        self._tokenizer = self._inputs.tokenizer
        # Scoring keeps max_length + 1 tokens, so only one more shows that a prompt was cut.
        self._truncating = replace(self._inputs, max_length=model.max_length + 1)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError("this model has no tokenizer; send ids, or serve it with --tokenizer")
        return self._tokenizer

    def encode(self, prompts: Sequence[Any], truncate: bool = False) -> list[Ids]:
        """A prompt far over the limit is refused, or with `truncate` cut, without being read."""
        if truncate:
            return self._truncating.contexts(list(prompts))
        for index, prompt in enumerate(prompts):
            if not isinstance(prompt, str) and len(prompt) > self._max_length + 1:
                is_chat = isinstance(prompt, Chat)
                unit = "messages" if is_chat else "tokens"
                remedy = "raise --max-length" if is_chat else longer_model(len(prompt))
                raise Refusal(
                    400,
                    f"prompt {index} has {len(prompt)} {unit}, too many for the model's "
                    f"max_length of {self._max_length}; send fewer (in "
                    f"lm-eval, set max_length={self._max_length}), or {remedy}",
                    "prompt",
                )
        return self._inputs.contexts(list(prompts), truncate=False)

    def check(self, ids: list[int]) -> None:
        self._inputs.ids(ids, "tokens")

    def echo(self, prompt: str | list[int], final: bool = True) -> str:
        """The prompt as text. Unless it is `final`, an incomplete last character is left out."""
        if isinstance(prompt, str):
            return prompt
        return detokenize(self._tokenizer, prompt, final=final)[0] if self._tokenizer else ""

    def echo_with_offsets(
        self, prompt: str | list[int], ids: Ids, final: bool = True
    ) -> tuple[str, list[int]]:
        """The `echo`, and the character at which each of the prompt's `ids` starts."""
        if self._tokenizer is None or not prompt:
            return "", [0] * len(ids)
        if not isinstance(prompt, str):
            return detokenize(self._tokenizer, prompt, final=final)
        starts, ends = token_spans(self._tokenizer, prompt).T
        # Some tokenizers leave a token's leading space out of its offsets.
        starts = np.minimum(starts, np.append(0, ends)[:-1])
        return prompt, [0] * (len(ids) - len(starts)) + list(starts.tolist())

    def name(self, token: int) -> str:
        return self._tokenizer.token_name(token) if self._tokenizer else f"token_id:{token}"
