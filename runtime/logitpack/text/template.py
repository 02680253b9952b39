"""Renders chats with the tokenizer's template, and finds where it has put each message."""

import inspect
import json
import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from logitpack.errors import InputError
from logitpack.text.chat import SYSTEM_ROLES, TOOL_ROLES, Chat, Message
from logitpack.text.tokenizer import Tokenizer

TAG = r"<[^<>\s]{1,64}>|\[/?[A-Z_]{1,32}\]"  # It matches <|im_end|>, </think> or [/INST].
# Digits pass unchanged through a template that escapes text, or changes its case.
_PLACEHOLDER_START = "90417253816"
_PLACEHOLDER = re.compile(rf"{_PLACEHOLDER_START}(\d{{10}})")
# Templates test for these at the ends of a content, as in "<tool_response>" and "/no_think".
_EDGE = rf"(?:{TAG}|(?<!\S)/\w+|\s)*"
_LEADING, _TRAILING = re.compile(_EDGE), re.compile(rf"{_EDGE}\Z")
_EDGE_CHARS = 64


class Place(NamedTuple):
    """The characters that a message's content takes in a rendered chat."""

    start: int
    stop: int
    origin: int  # Where the content would start, if the template had dropped none of it.


def placeholder(number: int) -> str:
    """Text that can be put into a message, and found again in the rendered chat."""
    return f"{_PLACEHOLDER_START}{number:010}"


def render(tokenizer: Tokenizer, chat: Chat, *, prompt: bool) -> str:
    """The text of a chat. A `prompt` ends with the header of a new turn for the assistant."""
    source = template_source(tokenizer, chat)
    if taken := _own_keywords(tokenizer).intersection(chat.template_kwargs):
        raise InputError(f"chat_template_kwargs cannot set {min(taken)!r}; remove that key")
    messages = chat.messages
    if "developer" not in source:  # This is OpenAI's newer name for the system.
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    if not _reads_text(tokenizer, source):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    options = {"tools": chat.tools or None, **chat.template_kwargs}
    if chat.ending:
        prompt, options["continue_final_message"] = chat.ending == "reply", chat.ending == "open"
    errors = []
    for form in _variants(messages):
        try:
            return _apply(tokenizer, form, prompt, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            errors.append(error)
    raise InputError(
        f"the chat template refused these messages ({errors[0]!s:.200}); change them to suit it"
    ) from errors[0]


def template_source(tokenizer: Tokenizer, chat: Chat) -> str:
    """A tokenizer may have one template for chats with tools, and another for the rest."""
    if not getattr(tokenizer.hf, "chat_template", None):
        raise InputError(
            "this tokenizer has no chat template; pass text, use the model's instruction-tuned "
            "version, or set tokenizer.chat_template"
        )
    try:
        return str(tokenizer.hf.get_chat_template(None, chat.tools or None))
    except ValueError:
        raise InputError(
            "this tokenizer has several chat templates and no default; "
            "set tokenizer.chat_template to one of them"
        ) from None


def reads_clock(tokenizer: Tokenizer, chat: Chat) -> bool:
    """Whether the template prints the date or the time, so that two renderings may differ."""
    return "strftime_now" in template_source(tokenizer, chat)


def locate(
    tokenizer: Tokenizer, chat: Chat, text: str, indices: Collection[int]
) -> dict[int, Place]:
    """Where these messages are in `text`, the rendered chat. Empty and dropped ones are left out.

    The chat is rendered once more, with a placeholder near each end of each content. The edges
    outside those two cuts stay as they are, since a template may test for them or trim them.
    """
    marked, cuts = _with_placeholders(chat, indices)
    pieces = _PLACEHOLDER.split(render(tokenizer, marked, prompt=False))
    again = "".join(pieces[::2])
    if again != text and not (len(again) == len(text) and reads_clock(tokenizer, chat)):
        raise not_located(None)
    # For each message, where each of its two cuts lies in the text.
    found: dict[int, dict[int, int]] = {}
    length = 0
    for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
        length += len(piece)
        index, end = divmod(int(number), 2)
        found.setdefault(index, {}).setdefault(cuts[index][end], length)

    def place(content: str, positions: dict[int, int]) -> Place:
        (first_cut, first), (last_cut, last) = min(positions.items()), max(positions.items())
        # An edge belongs to the place only if the template has kept it.
        head, tail = content[:first_cut].lstrip(), content[last_cut:].rstrip()
        start = first - len(head) if text.endswith(head, 0, first) else first
        stop = last + len(tail) if text.startswith(tail, last) else last
        return Place(start, stop, last - last_cut)

    return {index: place(chat.messages[index]["content"], each) for index, each in found.items()}


def check_nothing_dropped(
    tokenizer: Tokenizer, chat: Chat, text: str, prompt: bool, as_document: bool
) -> None:
    """Refuse a chat if the template has left a part of it out of `text`.

    A document has the tokens that TRL would train on, so its use of tools only gets a warning.
    """
    if (index := _first_dropped(tokenizer, chat, SYSTEM_ROLES)) is not None:
        raise InputError(
            f"this model's chat template leaves out message {index}, which has the role "
            f"{chat.messages[index]['role']!r}; put its text in a message of the user"
        )
    if dropped := _dropped_part(tokenizer, chat, text, prompt):
        message = (
            f"this model's chat template leaves out {dropped}; "
            "use a model that was trained with them, or write them into the messages' text"
        )
        if not as_document:
            raise InputError(message)
        warnings.warn(message, stacklevel=1)


def not_located(index: int | None) -> InputError:
    message = "each message" if index is None else f"message {index}"
    return InputError(
        f"the chat template does not show where {message} is; "
        "render the chat yourself, and pass (context, continuation) as text"
    )


def _dropped_part(tokenizer: Tokenizer, chat: Chat, text: str, prompt: bool) -> str | None:
    """Which of the tools, their calls, their results and the documents `text` lacks."""
    if (index := _first_dropped(tokenizer, chat, TOOL_ROLES)) is not None:
        return f"messages with the role {chat.messages[index]['role']!r}"
    # A part was ignored if the chat renders the same without it.
    others = {"tools": replace(chat, tools=[])} if chat.tools else {}
    if chat.template_kwargs.get("documents"):
        others["documents"] = replace(
            chat, template_kwargs=chat.template_kwargs | {"documents": []}
        )
    if any("tool_calls" in message for message in chat.messages):
        plain = [
            {key: value for key, value in message.items() if key != "tool_calls"}
            | {"content": message["content"] or ""}
            for message in chat.messages
        ]
        others["tool_calls"] = replace(chat, messages=plain)
    for name, other in others.items():
        try:
            if render(tokenizer, other, prompt=prompt) == text:
                return repr(name)
        except InputError:  # A template that needs them has not ignored them.
            continue
    return None


def _first_dropped(tokenizer: Tokenizer, chat: Chat, roles: Collection[str]) -> int | None:
    indices = [index for index, message in enumerate(chat.messages) if message["role"] in roles]
    marked, cuts = _with_placeholders(chat, indices)
    if not cuts:
        return None
    numbers = _PLACEHOLDER.findall(render(tokenizer, marked, prompt=False))
    return min(cuts.keys() - {int(number) // 2 for number in numbers}, default=None)


def _with_placeholders(
    chat: Chat, indices: Collection[int]
) -> tuple[Chat, dict[int, tuple[int, int]]]:
    """The chat with placeholders, and for each content the two cuts at which they went in."""
    messages, cuts = list(chat.messages), {}
    for index in indices:
        content = (messages[index]["content"] or "").rstrip()
        if not content:
            continue
        leading = _LEADING.match(content)
        trailing = _TRAILING.search(content, max(len(content) - _EDGE_CHARS, 0))
        assert leading
        assert trailing
        first = min(leading.end() + 1, len(content))
        last = max(trailing.start(), first)
        whole = messages[index]["content"]
        opening, closing = placeholder(2 * index), placeholder(2 * index + 1)
        marked = whole[:first] + opening + whole[first:last] + closing + whole[last:]
        messages[index], cuts[index] = messages[index] | {"content": marked}, (first, last)
    return replace(chat, messages=messages), cuts


def _variants(messages: list[Message]) -> Iterator[list[Message]]:
    """Some templates need a content beside a call, and DeepSeek's need the arguments as JSON."""
    yield messages
    if any("tool_calls" in message for message in messages):
        filled = [message | {"content": message["content"] or ""} for message in messages]
        yield filled
        yield [_with_json_arguments(message) for message in messages]
        yield [_with_json_arguments(message) for message in filled]


def _with_json_arguments(value: dict[str, Any]) -> dict[str, Any]:
    """`value` is a message, one of its calls, or a call's function."""
    if "tool_calls" in value:
        return value | {"tool_calls": list(map(_with_json_arguments, value["tool_calls"]))}
    if "function" in value:
        return value | {"function": _with_json_arguments(value["function"])}
    if "arguments" in value:
        arguments = json.dumps(value["arguments"], ensure_ascii=False, default=str)
        return value | {"arguments": arguments}
    return value


def _apply(tokenizer: Tokenizer, messages: list[Message], prompt: bool, /, **options: Any) -> str:
    apply = tokenizer.hf.apply_chat_template
    text = str(apply(messages, tokenize=False, add_generation_prompt=prompt, **options))
    return tokenizer.chat_opening + text.removeprefix(tokenizer.chat_opening)


@lru_cache(maxsize=16)
def _reads_text(tokenizer: Tokenizer, source: str) -> bool:
    """The templates of some multimodal models read only lists of parts, and drop a plain text."""

    def shows(content: Any) -> bool:
        messages = [{"role": "user", "content": content}]
        try:
            return placeholder(0) in _apply(tokenizer, messages, False, chat_template=source)
        except Exception:  # A template is a program, and may raise anything.
            return False

    return shows(placeholder(0)) or not shows([{"type": "text", "text": placeholder(0)}])


@lru_cache(maxsize=16)
def _own_keywords(tokenizer: Tokenizer) -> frozenset[str]:
    """The keywords that transformers takes for itself, and does not pass to the template."""
    names = inspect.signature(tokenizer.hf.apply_chat_template).parameters
    return frozenset([*names, "self", "messages", "conversations"]) - {"documents"}
