"""Finds the assistant's turns in a rendered chat, which is rendered only once more for that.

The reference is TRL's training templates, whose marks enclose what the model would have generated.
Most templates have no such marks. So the text that opens and ends a turn is looked for between the
contents of the messages.
"""

import json
import re
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitpack.errors import InputError
from logitpack.text import template
from logitpack.text.chat import SYSTEM_ROLES, TOOL_ROLES, Chat, Message, is_scored
from logitpack.text.offsets import Spans, common_prefix, token_spans
from logitpack.text.template import TAG, Place, placeholder
from logitpack.text.tokenizer import Tokenizer

# The text that a chat template puts around a turn, as a few tiny chats show it.


_THINK, _END_THINK = "<think>", "</think>"
_PIECE = re.compile(rf"{TAG}|.", re.DOTALL)
_TAG = re.compile(TAG)
_NEXT_TAG = re.compile(rf"\s*({TAG})(\s*)")
_SPACE = re.compile(r"\s*")
_FIRST, _SECOND = placeholder(0), placeholder(1)
_USER: Message = {"role": "user", "content": "a"}
_ID = "a" * 9  # Mistral's templates insist on this length.
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "f", "parameters": _SCHEMA}}


class Part(NamedTuple):
    """A message, or half of one: Gemma 4 writes a tool's result between a call and its content."""

    message: int  # its index in the chat
    role: str
    place: Place | None
    has_calls: bool


class Markers:
    def __init__(self, tokenizer: Tokenizer, chat: Chat) -> None:
        self._tokenizer, self._chat = tokenizer, chat
        self._opening, self._ending = cache(self._find_opening), cache(self._find_ending)
        self._rendered: dict[str, str] = {}

    def shows(self, part: Part) -> bool:
        """Whether the template writes anything for a part, whose content may be empty."""
        return bool(part.place or part.role == "assistant" or self._opening(part.role))

    def start(self, text: str, cursor: int, own: Place, previous: str | None) -> int | None:
        """Where the model starts to write. `cursor` is the end of what the last message wrote."""
        user_lead, user_prefill = self._opening("user") or ("", "")
        lead, prefill = "", user_prefill
        if previous is None:
            if not self._header or text.find(self._header, 0, own.start) < 0:
                return own.start
            lead = self._header
        elif previous != "assistant":
            lead, prefill = self._opening(previous) or (user_lead, user_prefill)
        # What comes before the first tag may hold the id of a tool's call.
        lead = lead[tag.start() :] if (tag := _TAG.search(lead)) else lead
        if (at := text.find(lead, cursor, own.start)) < 0:
            return None
        at += len(lead)
        header = text.find(self._header, at, own.start) if self._header else -1
        if header >= 0 and not text[at:header].strip():
            at, prefill = header + len(self._header), user_prefill
        return self._after_prefill(text, at, own.stop, prefill)

    def stop(self, text: str, cursor: int, limit: int, has_calls: bool, after: Part) -> int | None:
        """The end of the marker that ends a turn, which `after` follows."""
        marker = self._ending(has_calls, after.role)
        # A call's arguments may hold the marker's text.
        is_last = has_calls and after.place is not None and after.role != "assistant"
        at = text.rfind(marker, cursor, limit) if is_last else text.find(marker, cursor, limit)
        return None if at < 0 else at + len(marker)

    @cached_property
    def next_header(self) -> str:
        """A header that the template writes after every chat, even one that is not a prompt."""
        prompt = self._after([_USER | {"content": _FIRST}], prompt=True) or ""
        return self._trailer if prompt.endswith(self._trailer) else ""

    def _after_prefill(self, text: str, at: int, limit: int, prefill: str) -> int:
        """A prompt may open the reasoning, or close it, and the model does not write that part."""
        if text.startswith(prefill, at):
            at += len(prefill)
            # The white space of empty reasoning is one token with the prompt's last character.
            end = _skip_space(text, at)
            return end if prefill[-1:].isspace() and text.startswith(_END_THINK, end) else at
        # The rest could not follow the prompt, so only TRL's marks say whose text it is.
        has_marker = not self._ends_with_next_role
        if _END_THINK in prefill and text.startswith(_THINK, _skip_space(text, at)):
            # Reasoning that the prompt has ruled out is not scored, except in Nemotron's form.
            closing = prefill[prefill.index(_END_THINK) :]
            end = text.find(closing, at, limit)
            is_nemotron = has_marker and prefill == _THINK + _END_THINK
            return at if end < 0 or is_nemotron else end + len(closing)
        # DeepSeek's header ends with this tag if the turn has no reasoning.
        is_deepseek = has_marker and not text[at - 1].isspace()
        return at + len(_END_THINK) if is_deepseek and text.startswith(_END_THINK, at) else at

    def _find_opening(self, role: str) -> tuple[str, str] | None:
        """What a prompt has after a message: up to the header's end, and what it adds to that."""
        message = _message(role, _FIRST)
        histories = [[_USER, _turn(calls, "a")] for calls in (True, False)]
        for history in [*histories, []] if role in TOOL_ROLES else [[], histories[1]]:
            prompt = self._after([*history, message], prompt=True)
            turn = self._after([*history, message, _turn(False, _SECOND), _USER])
            if prompt is not None and turn is not None:
                lead = _shared(prompt, turn).partition(_THINK)[0].partition(_END_THINK)[0]
                return lead, prompt[len(lead) :]
        return None

    def _find_ending(self, has_calls: bool, role: str) -> str:
        """The marker that ends a turn, when a message of `role` follows."""
        closed = self._closed(has_calls)
        between = self._after([_USER, _turn(has_calls, _FIRST), _message(role, _SECOND)])
        if closed is None or between is None:
            if has_calls and (closed is None or role == "user"):
                return self._ending(False, role)
            return "" if role == "user" else self._ending(has_calls, "user")
        shared = _shared(closed, between)
        if tag := _NEXT_TAG.match(between, len(shared)):
            if self._ends_with_next_role and (shared != closed or not self._after_reply[0]):
                return tag[1]
            # The last turn may have another marker than the rest, such as an EOS.
            if shared != closed and not _TAG.search(_shared(*self._after_reply)):
                return tag[1] + tag[2]
        return shared[max((tag.start() for tag in _TAG.finditer(shared)), default=0) :]

    @cached_property
    def _after_reply(self) -> tuple[str, str]:
        """What follows a reply that is the last message, and one that the user answers."""
        between = self._after([_USER, _turn(False, _FIRST), _message("user", _SECOND)])
        return self._closed(False) or "", between or ""

    @cached_property
    def _ends_with_next_role(self) -> bool:
        """GLM has no marker for a turn's end, and stops at the next role's special token."""
        closed, between = self._after_reply
        return closed.strip() in ("", between.strip()) and between.lstrip().startswith("<|")

    @cached_property
    def _header(self) -> str:
        """What opens a turn of the assistant, without what closes the user's."""
        lead, _ = self._opening("user") or ("", "")
        closing = self._after([_USER | {"content": _FIRST}]) or ""
        return lead[len(_shared(closing.removesuffix(self._trailer), lead)) :]

    @cached_property
    def _trailer(self) -> str:
        """What follows the last message's marker, whatever its role, such as an EOS."""
        tag = _NEXT_TAG.match(after_user := self._after([_USER | {"content": _FIRST}]) or "")
        trailer = after_user[tag.end() :] if tag else ""
        return (
            trailer if (self._after([_USER, _turn(False, _FIRST)]) or "").endswith(trailer) else ""
        )

    def _closed(self, has_calls: bool) -> str | None:
        """What ends a turn that is the last message."""
        after = self._after([_USER, _turn(has_calls, _FIRST)])
        return None if after is None else after.removesuffix(self._trailer)

    def _after(self, messages: list[Message], prompt: bool = False) -> str | None:
        """The text from the first placeholder to the second or the end, if the template has it."""
        key = repr((messages, prompt))
        if key not in self._rendered:
            chat = replace(self._chat, messages=messages)
            try:
                self._rendered[key] = template.render(self._tokenizer, chat, prompt=prompt)
            except InputError:
                self._rendered[key] = ""
        _, found, after = self._rendered[key].partition(_FIRST)
        return after.partition(_SECOND)[0] if found else None


def markers_of(tokenizer: Tokenizer, chat: Chat) -> Markers:
    options = json.dumps(chat.template_kwargs, default=str)
    return _cached(tokenizer, template.template_source(tokenizer, chat), options, bool(chat.tools))


@lru_cache(maxsize=16)
def _cached(tokenizer: Tokenizer, source: str, options: str, has_tools: bool) -> Markers:
    """`source` is only a part of the key, since a user may change a tokenizer's template."""
    return Markers(tokenizer, Chat([], [_TOOL] if has_tools else [], json.loads(options)))


def _message(role: str, content: str) -> Message:
    result = {"name": "f", "tool_call_id": _ID} if role in TOOL_ROLES else {}
    return {"role": role, "content": content} | result


def _turn(has_calls: bool, text: str) -> Message:
    if not has_calls:
        return _message("assistant", text)
    function: dict[str, Any] = {"name": "f", "arguments": {"x": text}}
    call = {"type": "function", "id": _ID, "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _shared(one: str, other: str) -> str:
    """The start that two texts have in common, which never ends inside a tag."""
    pieces = _PIECE.findall(one)
    return "".join(pieces[: common_prefix(pieces, _PIECE.findall(other))])


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


# Finds the assistant's turns in a rendered chat, which is rendered only once more for that.
#
# The reference is TRL's training templates, whose marks enclose what the model would have
# generated.
# Most templates have no such marks. So the text that opens and ends a turn is looked for between
# the
# contents of the messages.


@dataclass(frozen=True)
class Turn:
    """Characters of a rendered chat that the assistant writes for one message."""

    index: int  # The message's index in the chat.
    start: int  # This is after the header that opens the turn.
    stop: int  # This is after the marker that ends the turn.
    origin: int  # Where the message's content starts.
    length: int  # The length of that content.


def find_turns(tokenizer: Tokenizer, chat: Chat, text: str) -> list[Turn]:
    """Every turn of the assistant in `text`, the rendered chat."""
    markers = markers_of(tokenizer, chat)
    parts = [part for part in _parts(tokenizer, chat, text) if markers.shows(part)]
    limits = [len(text)]  # for each part, where the next content starts
    for part in reversed(parts[1:]):
        limits.append(part.place.start if part.place else limits[-1])
    limits.reverse()

    turns, cursor = [], 0
    for number, (index, role, place, has_calls) in enumerate(parts):
        if role != "assistant":
            cursor = place.stop if place else cursor
            continue
        limit, previous = limits[number], parts[number - 1].role if number else None
        start = markers.start(text, cursor, place or Place(limit, limit, limit), previous)
        if start is None:
            raise template.unclear(index)
        cursor = max(start, place.stop) if place else start
        # If no part follows, the template has dropped the last messages.
        after = parts[number + 1] if number + 1 < len(parts) else Part(index, "user", None, False)
        if index == len(chat) - 1:
            cursor = len(text.removesuffix(markers.next_header))
        elif stop := markers.stop(text, cursor, limit, has_calls, after):
            cursor = stop
        elif after.role != "assistant":
            raise template.unclear(index)
        # A space after the marker goes with the next word.
        end = cursor - 1 if text.endswith("> ", start, cursor) else cursor
        length = len(chat.messages[index]["content"] or "") if place else 0
        turns.append(Turn(index, start, end, place.origin if place else start, length))
    return turns


def assistant_tokens(
    tokenizer: Tokenizer, chat: Chat, text: str, ids: list[int]
) -> tuple[NDArray[np.bool_], Spans]:
    """A mask of the scored tokens among `ids`, and their offsets in their own messages."""
    if not any(map(is_scored, chat.messages)):
        raise InputError(
            'the chat has no "assistant" message of weight 1, so there is nothing to score'
        )
    spans = token_spans(tokenizer, text)
    mask, offsets = np.zeros(len(ids), np.bool_), np.zeros_like(spans)
    starts, ends = spans.T.astype(np.int64)
    for turn in find_turns(tokenizer, chat, text):
        if not is_scored(chat.messages[turn.index]):
            continue
        first, last = ends.searchsorted([turn.start, turn.stop], side="right")
        # A token that lies partly in the turn counts, unless it is a header that took in a space.
        if first < last and starts[first] < turn.start and ids[first] in tokenizer.special_ids:
            first += 1
        if last < len(ids) and starts[last] < turn.stop and ids[last] not in tokenizer.special_ids:
            last += 1
        mask[first:last] = True
        offsets[first:last] = (spans[first:last] - turn.origin).clip(0, turn.length)
    return mask, offsets[mask]


def _parts(tokenizer: Tokenizer, chat: Chat, text: str) -> list[Part]:
    """In the order of the text. One that has no place follows the message before it."""
    messages = chat.messages
    # Templates often rewrite a system message, and its place matters only before the assistant's.
    indices = [
        index
        for index, message in enumerate(messages)
        if index or message["role"] not in SYSTEM_ROLES or messages[1]["role"] == "assistant"
    ]
    places = template.locate(tokenizer, chat, text, indices)
    ordered, position = list[tuple[int, Part]](), 0
    for index in indices:
        role, place = messages[index]["role"], places.get(index)
        has_calls = "tool_calls" in messages[index]
        if has_calls or not place:
            ordered.append((position, Part(index, role, None, has_calls)))
        if place:
            ordered.append((place.start, Part(index, role, place, False)))
            position = max(position, place.start)
    ordered.sort(key=lambda each: each[0])
    parts = []
    for _, group in groupby((part for _, part in ordered), lambda part: part.message):
        own = list(group)
        parts.append(own[0]._replace(place=own[-1].place))
    return parts
