"""Turns generated tokens into text, one token at a time, and finds where that text ends."""

import codecs
from collections.abc import Sequence
from typing import Any

import numpy as np

from logitpack.arrays import Ids
from logitpack.options import SamplingParams
from logitpack.text.tokenizer import REPLACEMENT, Tokenizer

_PROMPT_TOKENS = 8  # This is more than the tokens of one character.


class Detokenizer:
    """The text that follows a prompt, in constant time for each token.

    Tokens that are raw bytes go through a UTF-8 decoder, so an invalid byte spoils no character
    beside it. Any other token is decoded after the one before it, which settles its leading space.

    Stop strings are looked for both with and without the special tokens that are skipped. With
    `echo`, the text follows an echo that left out the prompt's incomplete last character, so it
    has a replacement character there if no token completes it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int] | Ids,
        stop: Sequence[str] = (),
        skip_special_tokens: bool = False,
        echo: bool = False,
    ) -> None:
        self.stopped = False  # A stop string is complete, and the text ends before it.
        # The character at which each token starts. A stop string counts as text here.
        self.offsets: list[int] = []
        self._tokenizer, self._skip = tokenizer, skip_special_tokens
        self._finders = (_StopFinder(stop), _StopFinder(stop)) if stop else ()
        self._previous: list[int] = []  # The next token is decoded after these.
        self._previous_shown: list[int] = []  # These are the same, but never a skipped token.
        self._partial = b""  # The bytes of an incomplete character.
        self._partial_is_prompt = False
        self._held = ""  # Decoded text that may be the start of a stop string.
        self._length = 0  # The characters decoded so far.
        if not tokenizer.for_encoder:  # An encoder's input precedes nothing.
            for token in prompt_ids[-_PROMPT_TOKENS:]:
                self._decode(int(token))
            self._partial_is_prompt = bool(self._partial) and not echo

    def add(self, token: int) -> str:
        """Take the next token, and return the text that is now final."""
        before, shown, spelled = self._decode(int(token))
        self.offsets.append(self._length + len(before))
        return self._release(before, shown, spelled)

    def flush(self) -> str:
        """Return the text that is held back, once no more tokens will come."""
        text = self._release(self._decode_bytes(b"", final=True), "", "")
        held, self._held = self._held, ""
        return text + held

    def _decode(self, token: int) -> tuple[str, str, str]:
        """The new text before `token`, and the token's own text, with and without skipping."""
        tokenizer = self._tokenizer
        raw = tokenizer.raw_bytes(token)
        if raw == b"":
            return "", "", ""
        if raw is None:
            return self._decode_bytes(b"", final=True), *self._decode_text(token)
        self._previous = self._previous_shown = tokenizer.anchor
        # The first byte may end an invalid sequence, whose text then comes before this token's.
        first = self._decode_bytes(raw[:1])
        split = len(first) if self._partial else len(first) - 1
        text = first[split:] + self._decode_bytes(raw[1:])
        return first[:split], text, text

    def _decode_text(self, token: int) -> tuple[str, str]:
        tokenizer, previous, previous_shown = self._tokenizer, self._previous, self._previous_shown
        spelled = tokenizer.decode_after(previous, [token])
        self._previous = [*tokenizer.anchor, token] if previous else [token]
        if self._skip and token in tokenizer.special_ids:
            return "", spelled
        self._previous_shown = [*tokenizer.anchor, token] if previous_shown else [token]
        if previous_shown == previous:
            return spelled, spelled
        return tokenizer.decode_after(previous_shown, [token]), spelled

    def _decode_bytes(self, raw: bytes, final: bool = False) -> str:
        data = self._partial + raw
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._partial = data[used:]
        if text and self._partial_is_prompt:  # A character that the prompt broke is not our text.
            self._partial_is_prompt = False
            if not data.startswith(REPLACEMENT.encode()):
                return text.removeprefix(REPLACEMENT)
        return text

    def _release(self, before: str, shown: str, spelled: str) -> str:
        """Take the texts from `_decode`, and return what cannot be part of a stop string."""
        text = self._held + before + shown
        origin = self._length - len(self._held)  # This is where `text` starts.
        start = self._length + len(before)
        self._length = start + len(shown)
        if self.stopped:
            return ""
        if not self._finders:
            return text
        for finder, own in zip(self._finders, (shown, spelled), strict=True):
            finder.extend(before, start - len(before), start)
            finder.extend(own, start, self._length)
        if found := [place for finder in self._finders for place in finder.matches()]:
            self.stopped, self._held = True, ""
            return text[: min(found) - origin]
        end = min(finder.advance(self._length) for finder in self._finders) - origin
        self._held = text[end:]
        return text[:end]


class _StopFinder:
    """Finds stop strings in a growing text, and gives their places in the text that is shown."""

    def __init__(self, stop: Sequence[str]) -> None:
        self._stop, self._text = stop, ""
        self._places: list[int] = []  # There is one for each character of `_text`.

    def extend(self, text: str, start: int, end: int) -> None:
        """Of `text`, the last `end - start` characters are shown, from `start` on."""
        self._text += text
        self._places += (max(place, start) for place in range(end - len(text), end))

    def matches(self) -> list[int]:
        return [self._places[at] for at in map(self._text.find, self._stop) if at >= 0]

    def advance(self, end: int) -> int:
        """Forget what cannot start a stop string. Return the place of what is left, or `end`."""
        at = 0
        while not any(stop.startswith(self._text[at:]) for stop in self._stop):
            at += 1
        self._text, self._places = self._text[at:], self._places[at:]
        return self._places[0] if self._places else end


def detokenize(
    tokenizer: Tokenizer,
    ids: Sequence[int],
    prompt_ids: Sequence[int] | Ids = (),
    final: bool = True,
) -> tuple[str, list[int]]:
    """The text that `ids` add to a prompt, and the character at which each of them starts.

    Unless `final` is set, an incomplete last character is left to the tokens that follow.
    """
    detokenizer = Detokenizer(tokenizer, prompt_ids)
    text = "".join(map(detokenizer.add, ids))
    if final:
        text += detokenizer.flush()
    return text, detokenizer.offsets


class Completion:
    """The text of one sample, and where it ends. Without a tokenizer there is no text.

    `after_echo` is the `echo` of `Detokenizer`.
    """

    def __init__(
        self, tokenizer: Tokenizer | None, context: Ids, params: SamplingParams, after_echo: bool
    ) -> None:
        self._params, self._length = params, 0
        self._detokenizer = None
        if tokenizer is not None:
            self._detokenizer = Detokenizer(
                tokenizer, context, params.stop or (), params.skip_special_tokens, after_echo
            )

    def add(self, tokens: list[int], is_last: bool) -> dict[str, Any]:
        """The `text`, `text_offsets` and `finish_reason` of a chunk of tokens.

        No token but the last may end the sample.
        """
        detokenizer = self._detokenizer
        reason = "length" if is_last else None
        if is_eos := self._params.is_eos(tokens[-1]):
            reason = "stop"
        if detokenizer is None:
            return {"text": None, "text_offsets": None, "finish_reason": reason}
        text = "".join(map(detokenizer.add, tokens[:-1] if is_eos else tokens))
        if reason:
            text += detokenizer.flush()
        if detokenizer.stopped:
            reason = "stop"
        self._length += len(text)
        offsets, detokenizer.offsets = detokenizer.offsets, []
        if is_eos:
            offsets.append(self._length)
        if reason:
            offsets[-1] = min(offsets[-1], self._length)
        return {"text": text, "text_offsets": np.array(offsets, np.int32), "finish_reason": reason}
