"""Finds the assistant's turns in a rendered chat: the text that the model would have generated.

The reference is TRL's training templates, whose `{% generation %}` tags enclose that text. Most
templates have no such tags, so the turns are found in three steps:

1. `_TurnFormat` renders a few tiny chats, once for each template. They show the header that opens a
   turn and the marker that ends it, such as "<|im_start|>assistant" and "<|im_end|>".
2. `template.locate` renders the chat once more, to find each message's content.
3. `find_turns` looks for the headers and the markers between those contents, so that a marker
   which a message quotes is not taken for a real one.
"""

import json
import re
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitpack.errors import InputError
from logitpack.text import template
from logitpack.text.chat import SYSTEM_ROLES, TOOL_ROLES, Chat, Message, is_scored
from logitpack.text.offsets import Spans, common_prefix, token_spans
from logitpack.text.template import TAG, Place, placeholder
from logitpack.text.tokenizer import Tokenizer

_THINK, _END_THINK = "<think>", "</think>"
_PIECE = re.compile(rf"{TAG}|.", re.DOTALL)
_TAG = re.compile(TAG)
_NEXT_TAG = re.compile(rf"\s*({TAG})(\s*)")
_SPACE = re.compile(r"\s*")
_FIRST, _SECOND = placeholder(0), placeholder(1)
_USER: Message = {"role": "user", "content": "a"}
_CALL_ID = "a" * 9  # Mistral's templates insist on this length.
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "f", "parameters": _SCHEMA}}


@dataclass(frozen=True)
class Turn:
    """Characters of a rendered chat that the assistant writes for one message."""

    index: int  # The message's index in the chat.
    start: int  # This is after the header that opens the turn.
    stop: int  # This is after the marker that ends the turn.
    origin: int  # Where the message's content starts.
    length: int  # The length of that content.


class _Part(NamedTuple):
    """A message, or half of one: Gemma 4 writes a tool's result between a call and its content."""

    message: int  # The message's index in the chat.
    role: str
    place: Place | None = None  # Where its content is, unless that is empty or was dropped.
    has_calls: bool = False


def find_turns(tokenizer: Tokenizer, chat: Chat, text: str) -> list[Turn]:
    """Every turn of the assistant in `text`, the rendered chat."""
    source = template.template_source(tokenizer, chat)
    options = json.dumps(chat.template_kwargs, default=str)
    turn_format = _turn_format(tokenizer, source, options, bool(chat.tools))
    parts = [part for part in _parts(tokenizer, chat, text) if turn_format.shows(part)]
    limits = [len(text)]  # For each part, this is where the next content starts.
    for part in reversed(parts[1:]):
        limits.append(part.place.start if part.place else limits[-1])
    limits.reverse()

    turns = []
    cursor = 0  # This is the end of what the messages so far have written.
    for number, (index, role, place, has_calls) in enumerate(parts):
        if role != "assistant":
            cursor = place.stop if place else cursor
            continue
        limit = limits[number]
        previous = parts[number - 1].role if number else None
        start = turn_format.find_start(text, cursor, place or Place(limit, limit, limit), previous)
        if start is None:
            raise template.not_located(index)
        cursor = max(start, place.stop) if place else start
        # If no part follows, the template has dropped the last messages.
        after = parts[number + 1] if number + 1 < len(parts) else _Part(index, "user")
        if index == len(chat) - 1:
            cursor = len(text.removesuffix(turn_format.final_header))
        elif stop := turn_format.find_stop(text, cursor, limit, has_calls, after):
            cursor = stop
        elif after.role != "assistant":
            raise template.not_located(index)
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


def _parts(tokenizer: Tokenizer, chat: Chat, text: str) -> list[_Part]:
    """The chat's parts in the order of the text. One with no place follows the part before it."""
    messages = chat.messages
    # Templates often rewrite a system message, and its place matters only before the assistant's.
    indices = [
        index
        for index, message in enumerate(messages)
        if index or message["role"] not in SYSTEM_ROLES or messages[1]["role"] == "assistant"
    ]
    places = template.locate(tokenizer, chat, text, indices)
    by_position: list[tuple[int, _Part]] = []
    position = 0
    for index in indices:
        role, place = messages[index]["role"], places.get(index)
        has_calls = "tool_calls" in messages[index]
        if has_calls or not place:
            by_position.append((position, _Part(index, role, has_calls=has_calls)))
        if place:
            by_position.append((place.start, _Part(index, role, place)))
            position = max(position, place.start)
    parts: list[_Part] = []
    for _, part in sorted(by_position, key=itemgetter(0)):
        if parts and parts[-1].message == part.message:  # Nothing lies between its two halves.
            parts[-1] = parts[-1]._replace(place=part.place)
        else:
            parts.append(part)
    return parts


class _TurnFormat:
    """The text that one template puts around a turn.

    In a prompt, a message is followed by a lead, which ends with the assistant's header. After that
    the template may prefill the turn, as with "<think>". The model writes neither of the two.
    """

    def __init__(self, tokenizer: Tokenizer, chat: Chat) -> None:
        """`chat` has the tools and the options with which the tiny chats are rendered."""
        self._tokenizer, self._chat = tokenizer, chat
        self._prompt_after = cache(self._find_prompt_after)
        self._end_marker = cache(self._find_end_marker)
        self._rendered: dict[str, str] = {}

    def shows(self, part: _Part) -> bool:
        """Whether the template writes anything for a part, whose content may be empty."""
        return bool(part.place or part.role == "assistant" or self._prompt_after(part.role))

    def find_start(self, text: str, cursor: int, own: Place, previous: str | None) -> int | None:
        """Where the model starts to write, after `cursor` and a message of the role `previous`."""
        user_lead, user_prefill = self._prompt_after("user") or ("", "")
        lead, prefill = "", user_prefill
        if previous is None:
            if not self._header or text.find(self._header, 0, own.start) < 0:
                return own.start
            lead = self._header
        elif previous != "assistant":
            lead, prefill = self._prompt_after(previous) or (user_lead, user_prefill)
        # What comes before the first tag may hold the id of a tool's call.
        if tag := _TAG.search(lead):
            lead = lead[tag.start() :]
        if (at := text.find(lead, cursor, own.start)) < 0:
            return None
        at += len(lead)
        # A header that comes right after the lead is not the model's text either.
        header = text.find(self._header, at, own.start) if self._header else -1
        if header >= 0 and not text[at:header].strip():
            at, prefill = header + len(self._header), user_prefill
        return self._after_prefill(text, at, own.stop, prefill)

    def find_stop(
        self, text: str, cursor: int, limit: int, has_calls: bool, after: _Part
    ) -> int | None:
        """The end of the marker that ends a turn, between `cursor` and `limit`."""
        marker = self._end_marker(has_calls, after.role)
        # A call's arguments may hold the marker's text, so there the last match counts.
        is_last = has_calls and after.place is not None and after.role != "assistant"
        at = text.rfind(marker, cursor, limit) if is_last else text.find(marker, cursor, limit)
        return None if at < 0 else at + len(marker)

    @cached_property
    def final_header(self) -> str:
        """A header that the template writes after every chat, even one that is not a prompt."""
        prompt = self._text_after([_message("user", _FIRST)], prompt=True) or ""
        return self._trailer if prompt.endswith(self._trailer) else ""

    def _after_prefill(self, text: str, at: int, limit: int, prefill: str) -> int:
        """A prompt may open the reasoning, or close it, and the model does not write that part."""
        if text.startswith(prefill, at):
            at += len(prefill)
            # The white space of empty reasoning is one token with the prompt's last character.
            end = _skip_space(text, at)
            return end if prefill[-1:].isspace() and text.startswith(_END_THINK, end) else at
        # The turn does not start with the prefill, so these cases follow TRL's templates.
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

    def _find_prompt_after(self, role: str) -> tuple[str, str] | None:
        """The lead and the prefill after a message, or None if the template drops that role."""
        message = _message(role, _FIRST)
        # A template may accept the role only after certain other messages.
        called, answered = [_USER, _reply("a", as_call=True)], [_USER, _reply("a")]
        for history in [called, answered, []] if role in TOOL_ROLES else [[], answered]:
            prompt = self._text_after([*history, message], prompt=True)
            turn = self._text_after([*history, message, _reply(_SECOND), _USER])
            if prompt is not None and turn is not None:
                lead = _common_start(prompt, turn).partition(_THINK)[0].partition(_END_THINK)[0]
                return lead, prompt[len(lead) :]
        return None

    def _find_end_marker(self, has_calls: bool, role: str) -> str:
        """The marker that ends a turn, when a message of `role` follows."""
        at_end = self._text_after_last_turn(has_calls)
        turn = _reply(_FIRST, as_call=has_calls)
        in_middle = self._text_after([_USER, turn, _message(role, _SECOND)])
        if at_end is None or in_middle is None:
            # The template drops or refuses that chat, so a plainer one stands in for it.
            if has_calls and (at_end is None or role == "user"):
                return self._end_marker(has_calls=False, role=role)
            return "" if role == "user" else self._end_marker(has_calls, "user")
        shared = _common_start(at_end, in_middle)
        if tag := _NEXT_TAG.match(in_middle, len(shared)):
            if self._ends_with_next_role and (shared != at_end or not self._text_after_reply[0]):
                return tag[1]
            # The last turn may have another marker than the rest, such as an EOS.
            if shared != at_end and not _TAG.search(_common_start(*self._text_after_reply)):
                return tag[1] + tag[2]
        last_tag = max((tag.start() for tag in _TAG.finditer(shared)), default=0)
        return shared[last_tag:]

    @cached_property
    def _text_after_reply(self) -> tuple[str, str]:
        """What follows a reply that is the last message, and one that the user answers."""
        in_middle = self._text_after([_USER, _reply(_FIRST), _message("user", _SECOND)])
        return self._text_after_last_turn(has_calls=False) or "", in_middle or ""

    @cached_property
    def _ends_with_next_role(self) -> bool:
        """GLM has no marker for a turn's end, and stops at the next role's special token."""
        at_end, in_middle = self._text_after_reply
        return at_end.strip() in ("", in_middle.strip()) and in_middle.lstrip().startswith("<|")

    @cached_property
    def _header(self) -> str:
        """What opens a turn of the assistant, without what closes the user's."""
        lead, _ = self._prompt_after("user") or ("", "")
        closing = self._text_after([_message("user", _FIRST)]) or ""
        return lead[len(_common_start(closing.removesuffix(self._trailer), lead)) :]

    @cached_property
    def _trailer(self) -> str:
        """What follows the last message's marker, whatever its role, such as an EOS."""
        after_user = self._text_after([_message("user", _FIRST)]) or ""
        after_reply = self._text_after([_USER, _reply(_FIRST)]) or ""
        tag = _NEXT_TAG.match(after_user)
        trailer = after_user[tag.end() :] if tag else ""
        return trailer if after_reply.endswith(trailer) else ""

    def _text_after_last_turn(self, has_calls: bool) -> str | None:
        """What ends a turn that is the last message."""
        after = self._text_after([_USER, _reply(_FIRST, as_call=has_calls)])
        return None if after is None else after.removesuffix(self._trailer)

    def _text_after(self, messages: list[Message], prompt: bool = False) -> str | None:
        """The rendered text from `_FIRST` to `_SECOND` or the end. None if `_FIRST` is dropped."""
        key = repr((messages, prompt))
        if key not in self._rendered:
            chat = replace(self._chat, messages=messages)
            try:
                self._rendered[key] = template.render(self._tokenizer, chat, prompt=prompt)
            except InputError:
                self._rendered[key] = ""
        _, found, after = self._rendered[key].partition(_FIRST)
        return after.partition(_SECOND)[0] if found else None


@lru_cache(maxsize=16)
def _turn_format(tokenizer: Tokenizer, source: str, options: str, has_tools: bool) -> _TurnFormat:
    """`source` is only a part of the key, since a user may change a tokenizer's template."""
    return _TurnFormat(tokenizer, Chat([], [_TOOL] if has_tools else [], json.loads(options)))


def _message(role: str, content: str) -> Message:
    result = {"name": "f", "tool_call_id": _CALL_ID} if role in TOOL_ROLES else {}
    return {"role": role, "content": content} | result


def _reply(text: str, as_call: bool = False) -> Message:
    if not as_call:
        return _message("assistant", text)
    function: dict[str, Any] = {"name": "f", "arguments": {"x": text}}
    call = {"type": "function", "id": _CALL_ID, "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _common_start(one: str, other: str) -> str:
    """The start that two texts have in common, which never ends inside a tag."""
    pieces = _PIECE.findall(one)
    return "".join(pieces[: common_prefix(pieces, _PIECE.findall(other))])


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at
