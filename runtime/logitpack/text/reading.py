"""Checks what callers pass, and reduces it to text or ids. Nothing is tokenised here."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.text import template
from logitpack.text.chat import Chat, check_reply, is_chat, parse_chat
from logitpack.text.labels import WholePrompt
from logitpack.text.preferences import Preference
from logitpack.text.tokenizer import Tokenizer
from logitpack.text.turns import find_turns


class Text(NamedTuple):
    text: str
    is_chat: bool = False  # The text is a rendered chat.


@dataclass(eq=False, slots=True)
class Context:
    """A context of one or more pairs. Equal contexts are the same object."""

    source: Text | Ids
    may_be_cut: bool = True


class Rest(NamedTuple):
    """The text after a context. The caller wrote `length` characters of it, from `origin` on."""

    text: str
    origin: int
    length: int
    # The text is tokenised with its context. If a token spans the join, "text" is tokenised apart,
    # and "joint" text takes that token. "generated" text always follows the context's own ids.
    kind: Literal["text", "joint", "generated"] = "text"


def checked_ids(given: Any, vocab: int, name: str) -> Ids:
    if isinstance(given, Mapping):
        raise InputError(f"{name} is a dict with no 'messages'; give text, a chat or token ids")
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
        self._by_text: dict[tuple[Text, bool], Context] = {}

    def parse(self, item: Any, name: str = "it") -> str | Chat | Ids:
        """Every input is one of these three."""
        if isinstance(item, str):
            return self._checked(item)
        return parse_chat(item) if is_chat(item) else self._check_ids(item, name)

    def read(self, item: Any, name: str = "it", prompt: bool = True) -> Text | Ids:
        parsed = self.parse(item, name)
        if isinstance(parsed, Chat):
            return Text(self.render(parsed, prompt), is_chat=True)
        return Text(parsed) if isinstance(parsed, str) else parsed

    def render(self, chat: Chat, prompt: bool, as_document: bool = False) -> str:
        """A chat of which the template drops a part is refused.

        A document has the tokens that TRL would train on, even if those lack the use of tools.
        """
        tokenizer = required(self._tokenizer)
        text = template.render(tokenizer, chat, prompt=prompt)
        template.check_instructions(tokenizer, chat)
        if dropped := template.dropped_tool_use(tokenizer, chat, text, prompt):
            if not as_document:
                raise InputError(dropped)
            warnings.warn(dropped, stacklevel=1)
        return self._checked(text)

    def read_preference(self, item: Preference) -> list[str]:
        """The prompt by itself, with the reply, and with the other reply."""
        wholes = item.prompt + item.reply, item.prompt + item.other
        if isinstance(item.prompt, str):
            return [item.prompt, *wholes]
        is_steady = not template.reads_clock(required(self._tokenizer), item.prompt)
        for _ in range(3):  # If the clock ticks in between, the three would part at the date.
            texts = [self.render(item.prompt, True), *(self.render(each, False) for each in wholes)]
            if is_steady or self.render(item.prompt, True) == texts[0]:
                return texts
        raise template.unclear(None)

    def read_pair(self, item: Any) -> tuple[Context, Rest | Ids]:
        if not isinstance(item, tuple | list) or len(item) != 2 or all(map(_is_message, item)):
            raise InputError(
                f"expected a list of (context, continuation) pairs, but got {item!r:.60}"
            )
        given, continuation = item
        if is_chat(continuation):
            return self._turn(given, parse_chat(continuation))
        context, space = self._context(given, strip=isinstance(continuation, str))
        rest = self.read(continuation, "the continuation")
        if not len(rest.text if isinstance(rest, Text) else rest):
            raise empty_continuation()
        if not isinstance(rest, Text):
            return context, rest
        own = Rest(space + rest.text, len(space), len(rest.text))
        if is_chat(given):
            return context, own._replace(kind="generated")
        # A prompt may end in one token such as ":\n", which is then the same before every label.
        is_joint = isinstance(given, WholePrompt) and bool(space)
        return context, own._replace(kind="joint") if is_joint else own

    def _context(self, given: Any, strip: bool) -> tuple[Context, str]:
        """White space belongs to the word after it, so `strip` takes it off the end of text."""
        strip = strip and isinstance(given, str | WholePrompt)
        key = given if isinstance(given, str) else id(given), strip
        if key not in self._by_item:
            may_be_cut = not (is_chat(given) or isinstance(given, WholePrompt))
            if not isinstance(given, WholePrompt):
                source = self.read(given, "the context")
            elif is_chat(given.given):
                source = Text(self._before_reply(parse_chat(given.given)), is_chat=True)
            else:
                source = self.read(given.given, "the prompt")
            if isinstance(source, Text):
                text = source.text.rstrip() if strip else source.text
                context = self._shared(Text(text, source.is_chat), may_be_cut)
                self._by_item[key] = context, source.text[len(text) :]
            else:
                self._by_item[key] = Context(source, may_be_cut), ""
        return self._by_item[key]

    def _before_reply(self, chat: Chat) -> str:
        """The text up to the content of the assistant's next turn, so past any empty reasoning."""
        content = template.placeholder(0)
        text = self.render(chat + Chat([{"role": "assistant", "content": content}]), prompt=False)
        if content not in text:
            raise template.unclear(len(chat))
        return text.rpartition(content)[0]

    def _turn(self, given: Any, reply: Chat) -> tuple[Context, Rest]:
        if not is_chat(given):
            raise InputError("a reply of messages needs a chat as its context; give it as text")
        check_reply(reply)
        whole = parse_chat(given) + reply
        text = self.render(whole, prompt=False)
        turn = find_turns(required(self._tokenizer), whole, text)[-1]
        context = self._shared(Text(text[: turn.start], is_chat=True), may_be_cut=False)
        rest = text[turn.start : turn.stop]
        return context, Rest(rest, turn.origin - turn.start, turn.length, "joint")

    def _shared(self, source: Text, may_be_cut: bool) -> Context:
        return self._by_text.setdefault((source, may_be_cut), Context(source, may_be_cut))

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


def _is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and not is_chat(item)
