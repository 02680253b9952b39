"""Checks what callers pass, and reduces it to text or ids. Nothing is tokenised here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.text import chat
from logitpack.text.tokenizer import Tokenizer


class Text(NamedTuple):
    text: str
    is_chat: bool = False  # The text is a rendered chat.


@dataclass(eq=False, slots=True)
class Context:
    """A context of one or more pairs. Equal contexts are the same object."""

    source: Text | Ids


class Rest(NamedTuple):
    """The text after a context. The caller wrote `length` characters of it, from `origin` on."""

    text: str
    origin: int
    length: int
    is_turn: bool = False  # The text is a whole turn of a chat.


def checked_ids(given: Any, vocab: int, name: str) -> Ids:
    if isinstance(given, Mapping):
        raise InputError(f"{name} is a dict, not text, a list of messages or a list of token ids")
    try:
        array = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)
    except (RuntimeError, TypeError, ValueError):
        array = np.asarray(None)
    has_flags = isinstance(given, list | tuple) and bool in map(type, given)
    if array.ndim != 1 or has_flags or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{name} must be text or a flat list of token ids, not {given!r:.60}")
    if array.size and array.astype(np.uint64).max() >= vocab:  # Negative ids wrap around.
        stray = array[(array < 0) | (array >= vocab)][0]
        raise InputError(
            f"{name} has token id {stray}, but this model's ids are 0 to {vocab - 1}; "
            "use the model's own tokenizer"
        )
    return array.astype(np.int32)


def required(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InputError("this model has no tokenizer; pass ids, or load it with tokenizer=")
    return tokenizer


def empty_continuation() -> InputError:
    return InputError("the continuation has no tokens, so there is nothing to score; give it some")


class Reader:
    """Reads the items of one call, which the caller keeps alive, and each context only once."""

    def __init__(self, check_ids: Callable[[Any, str], Ids], tokenizer: Tokenizer | None) -> None:
        self._check_ids, self._tokenizer = check_ids, tokenizer
        self._by_item: dict[tuple[str | int, bool], tuple[Context, str]] = {}
        self._by_text: dict[Text, Context] = {}

    def read(self, item: Any, name: str = "it", prompt: bool = True) -> Text | Ids:
        if isinstance(item, str):
            return Text(self._checked(item))
        if chat.is_chat(item):
            chat.check(item)
            text = chat.render(required(self._tokenizer), item, prompt=prompt)
            return Text(self._checked(text), is_chat=True)
        return self._check_ids(item, name)

    def read_pair(self, item: Any) -> tuple[Context, Rest | Ids]:
        if not isinstance(item, tuple | list) or len(item) != 2 or isinstance(item[1], Mapping):
            raise InputError(
                f"expected a list of (context, continuation) pairs, but got {item!r:.60}"
            )
        given, continuation = item
        context, space = self._context(given, strip=isinstance(continuation, str))
        if chat.is_chat(continuation):
            return self._turn(given, context, continuation)
        rest = self.read(continuation, "the continuation")
        if not len(rest.text if isinstance(rest, Text) else rest):
            raise empty_continuation()
        if isinstance(rest, Text):
            return context, Rest(space + rest.text, len(space), len(rest.text))
        return context, rest

    def _context(self, given: Any, strip: bool) -> tuple[Context, str]:
        """White space belongs to the word after it, so `strip` takes it off the end of text."""
        strip = strip and isinstance(given, str)
        key = given if isinstance(given, str) else id(given), strip
        if key not in self._by_item:
            source = self.read(given, "the context")
            if isinstance(source, Text):
                text = source.text.rstrip() if strip else source.text
                self._by_item[key] = self._shared(text, source.is_chat), source.text[len(text) :]
            else:
                self._by_item[key] = Context(source), ""
        return self._by_item[key]

    def _turn(self, messages: Any, prompt: Context, reply: chat.Chat) -> tuple[Context, Rest]:
        if not (isinstance(prompt.source, Text) and prompt.source.is_chat):
            raise InputError("a reply of messages needs a chat as its context; give it as text")
        chat.check(reply)
        if len(reply) != 1 or reply[0]["role"] != "assistant":
            raise InputError(
                'a reply must be one message with the role "assistant"; '
                "to score several turns, use score_documents"
            )
        tokenizer, whole = required(self._tokenizer), [*messages, *reply]
        text = chat.render(tokenizer, whole, prompt=False)
        turn = chat.find_turn(tokenizer, whole, len(messages), text, prompt.source.text)
        rest = self._checked(text[turn.start : turn.stop])
        context = self._shared(text[: turn.start], is_chat=True)
        return context, Rest(rest, turn.origin - turn.start, turn.length, is_turn=True)

    def _shared(self, text: str, is_chat: bool) -> Context:
        source = Text(text, is_chat)
        return self._by_text.setdefault(source, Context(source))

    def _checked(self, text: str) -> str:
        required(self._tokenizer)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text has half of a surrogate pair at character {error.start}; "
                "decode its source as what it is, or remove that character"
            ) from None
        return text
