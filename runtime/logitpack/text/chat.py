"""Renders chats with the tokenizer's template, and finds the assistant's turns in the text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitpack.errors import InputError
from logitpack.text.chunking import common_prefix
from logitpack.text.offsets import Spans, token_spans
from logitpack.text.tokenizer import Tokenizer

Chat = Sequence[Mapping[str, Any]]
_PLACEHOLDER = "\U000f0000\U000f0001"  # Private-use characters, which stand in for a content.


@dataclass(frozen=True)
class Turn:
    """The characters of a rendered chat that the assistant writes in one turn."""

    start: int  # This is after the header that opens the turn.
    stop: int  # This is after the marker that ends the turn.
    origin: int  # Where the message's content starts.
    length: int  # The length of that content.


def is_chat(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Mapping)


def check(chat: Chat) -> None:
    for index, message in enumerate(chat):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(
                f'message {index} must be like {{"role": "user", "content": "..."}}, '
                f"not {message!r:.60}"
            )
        content = message.get("content")
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise InputError(f'the "content" of message {index} must be text, not {content!r:.60}')


def render(tokenizer: Tokenizer, chat: Chat, *, prompt: bool) -> str:
    """The text of a chat. A `prompt` ends with the header of a new turn for the assistant."""
    if not getattr(tokenizer.hf, "chat_template", None):
        raise InputError(
            "this tokenizer has no chat template; pass text, use the model's instruction-tuned "
            "version, or set tokenizer.chat_template"
        )
    try:
        text: str = tokenizer.hf.apply_chat_template(
            [dict(message) for message in chat], tokenize=False, add_generation_prompt=prompt
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise InputError(
            f"the chat template refused these messages ({error!s:.200}); change them to suit it"
        ) from error
    return text


def find_turn(tokenizer: Tokenizer, chat: Chat, index: int, text: str, prompt: str | None) -> Turn:
    """Find message `index` in `text`, the rendered chat. `prompt` renders those before it."""
    start = len(prompt) if prompt is not None and text.startswith(prompt) else None
    so_far = text if index == len(chat) - 1 else render(tokenizer, chat[: index + 1], prompt=False)
    stop = len(so_far)
    if start is None or not text.startswith(so_far):
        # Some templates write a turn differently once others follow it, as in dropping its
        # reasoning. Replacing the content shows where it is.
        marked = [*chat[:index], {**chat[index], "content": _PLACEHOLDER}, *chat[index + 1 :]]
        before, found, after = render(tokenizer, marked, prompt=False).partition(_PLACEHOLDER)
        if not found or not text.endswith(after):
            raise InputError(
                f"the chat template does not show where message {index} is; "
                "render the chat yourself, and pass (context, continuation) as text"
            )
        marker = render(tokenizer, marked[: index + 1], prompt=False).partition(_PLACEHOLDER)[2]
        content_stop = len(text) - len(after)
        start = min(common_prefix(before, text), content_stop) if start is None else start
        stop = content_stop + common_prefix(marker, after)
    content = chat[index].get("content") or ""
    at = text.find(content.strip(), start, stop)  # Many templates strip the content.
    origin = start if at < 0 else at - (len(content) - len(content.lstrip()))
    return Turn(start, stop, origin, len(content))


def assistant_tokens(
    tokenizer: Tokenizer, chat: Chat, text: str, ids: list[int]
) -> tuple[NDArray[np.bool_], Spans]:
    """A mask of the assistant's tokens among `ids`, and their offsets in their own messages."""
    indices = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
    if not indices:
        raise InputError('the chat has no "assistant" message, so there is nothing to score')
    spans = token_spans(tokenizer, text)
    mask, offsets = np.zeros(len(ids), np.bool_), np.zeros_like(spans)
    ends = spans[:, 1].copy()
    for index in indices:
        prompt = render(tokenizer, chat[:index], prompt=True) if index else None
        turn = find_turn(tokenizer, chat, index, text, prompt)
        first, last = np.searchsorted(ends, [turn.start, turn.stop], side="right")
        # A token that runs past the turn's end counts, unless it is the next turn's header.
        if last < len(ids) and spans[last, 0] < turn.stop:
            last += ids[last] not in tokenizer.special_ids
        mask[first:last] = True
        offsets[first:last] = (spans[first:last] - turn.origin).clip(0, turn.length)
    return mask, offsets[mask]
