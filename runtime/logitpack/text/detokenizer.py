"""Turns generated tokens into text, one token at a time."""

import codecs
from collections.abc import Sequence

from logitpack.arrays import Ids
from logitpack.text.tokenizer import REPLACEMENT, Tokenizer

_PROMPT_TOKENS = 8  # This is more than the tokens of one character.


class Detokenizer:
    """The text that follows a prompt, in constant time for each token.

    Tokens that are raw bytes go through a UTF-8 decoder, so an invalid byte spoils no character
    beside it. Any other token is decoded after the one before it, which settles its leading space.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int] | Ids,
        stop: Sequence[str] = (),
        skip_special_tokens: bool = False,
    ) -> None:
        self.stopped = False  # A stop string is complete, and the text ends before it.
        # The character at which each token starts. A stop string counts as text here.
        self.offsets: list[int] = []
        self._tokenizer, self._stop, self._skip = tokenizer, tuple(stop), skip_special_tokens
        # The end of the prompt is read with the first token. An encoder's input precedes nothing.
        self._prompt = [] if tokenizer.for_encoder else list(map(int, prompt_ids[-_PROMPT_TOKENS:]))
        self._previous: list[int] = []  # The next token is decoded after these.
        self._partial = b""  # The bytes of an incomplete character.
        self._partial_is_prompt = False
        self._held = ""  # Decoded text that may be the start of a stop string.
        self._length = 0  # The characters decoded so far.

    def add(self, token: int) -> str:
        """Take the next token, and return the text that is now final."""
        if self._prompt:
            for each in self._prompt:
                self._decode(each)
            self._prompt, self._partial_is_prompt = [], bool(self._partial)
        before, text = self._decode(int(token))
        self.offsets.append(self._length + len(before))
        self._length += len(before) + len(text)
        return self._release(before + text)

    def flush(self) -> str:
        """Return the text that is held back, once no more tokens will come."""
        text = self._release(self._decode_bytes(b"", final=True))
        held, self._held = self._held, ""
        return text + held

    def _decode(self, token: int) -> tuple[str, str]:
        """The new text, split at the character in which `token` starts."""
        tokenizer = self._tokenizer
        raw = tokenizer.raw_bytes(token)
        if raw == b"" or (self._skip and token in tokenizer.special_ids):
            return "", ""
        if raw is None:
            text = tokenizer.decode_after(self._previous, [token])
            self._previous = [*tokenizer.anchor, token] if self._previous else [token]
            return self._decode_bytes(b"", final=True), text
        self._previous = tokenizer.anchor
        first = self._decode_bytes(raw[:1])
        split = len(first) if self._partial else len(first) - 1
        return first[:split], first[split:] + self._decode_bytes(raw[1:])

    def _decode_bytes(self, raw: bytes, final: bool = False) -> str:
        data = self._partial + raw
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._partial = data[used:]
        if text and self._partial_is_prompt:  # A character that the prompt broke is not our text.
            self._partial_is_prompt = False
            if not data.startswith(REPLACEMENT.encode()):
                return text.removeprefix(REPLACEMENT)
        return text

    def _release(self, new: str) -> str:
        if self.stopped:
            return ""
        if not self._stop:
            return new
        text = self._held + new
        if found := [at for at in map(text.find, self._stop) if at >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        end = 0
        while not any(stop.startswith(text[end:]) for stop in self._stop):
            end += 1
        self._held = text[end:]
        return text[:end]


def detokenize(
    tokenizer: Tokenizer, ids: Sequence[int], prompt_ids: Sequence[int] | Ids = ()
) -> tuple[str, list[int]]:
    """The text that `ids` add to a prompt, and the character at which each of them starts."""
    detokenizer = Detokenizer(tokenizer, prompt_ids)
    return "".join(map(detokenizer.add, ids)) + detokenizer.flush(), detokenizer.offsets
