"""Finds the assistant's turns in a rendered chat, which is rendered only once more for that.

The reference is TRL's training templates, whose marks enclose what the model would have generated.
Most templates have no such marks. So the text that opens and ends a turn is looked for between the
contents of the messages.
"""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from logitpack.errors import InputError
from logitpack.text import template
from logitpack.text.chat import SYSTEM_ROLES, Chat, is_scored
from logitpack.text.markers import Part, markers_of
from logitpack.text.offsets import Spans, token_spans
from logitpack.text.template import Place
from logitpack.text.tokenizer import Tokenizer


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
