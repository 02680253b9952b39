"""The text of one sample, and where it ends."""

from typing import Any

import numpy as np

from logitpack.arrays import Ids
from logitpack.options import SamplingParams
from logitpack.text.detokenizer import Detokenizer
from logitpack.text.tokenizer import Tokenizer


class Completion:
    """`after_echo` is the `echo` of `Detokenizer`. Without a tokenizer there is no text."""

    def __init__(
        self, tokenizer: Tokenizer | None, context: Ids, params: SamplingParams, after_echo: bool
    ) -> None:
        self._params, self._length = params, 0
        self._detokenizer = None
        if tokenizer is not None:
            self._detokenizer = Detokenizer(
                tokenizer, context, params.stop or (), params.skip_special_tokens, after_echo
            )

    def add(self, token: int, is_last: bool) -> dict[str, Any]:
        """The `text`, `text_offsets` and `finish_reason` of the token's chunk."""
        is_eos, detokenizer = self._params.is_eos(token), self._detokenizer
        reason = "stop" if is_eos else "length" if is_last else None
        if detokenizer is None:
            return {"text": None, "text_offsets": None, "finish_reason": reason}
        text = "" if is_eos else detokenizer.add(token)
        if reason:
            text += detokenizer.flush()
        if detokenizer.stopped:
            reason = "stop"
        self._length += len(text)
        offset = self._length if is_eos else detokenizer.offsets.pop()
        if reason:
            offset = min(offset, self._length)
        return {"text": text, "text_offsets": np.array([offset], np.int32), "finish_reason": reason}
