"""How a prompt and the tokens after it share `max_length`.

A decoder reads both, so their lengths add up. With an encoder, each may have `max_length` tokens.
"""

from typing import Protocol


class _Model(Protocol):
    @property
    def max_length(self) -> int: ...

    @property
    def is_encoder_decoder(self) -> bool: ...


def room_beside(model: _Model, tokens: int, max_length: int | None = None) -> int:
    """The most tokens that one of the two may have, if the other has `tokens`. It may be negative.

    `max_length` replaces the model's, for a caller that has a lower limit of its own.
    """
    limit = model.max_length if max_length is None else max_length
    return limit if model.is_encoder_decoder else limit - tokens


def length_needed(model: _Model, prompt_tokens: int, new_tokens: int) -> int:
    """The least `max_length` that holds both."""
    if model.is_encoder_decoder:
        return max(prompt_tokens, new_tokens)
    return prompt_tokens + new_tokens
