"""Reads what one cell of a row holds: text, token ids, a chat or a list of choices."""

import ast
import json
import re
from typing import Any

from logitpack.errors import InputError

Content = str | list[Any]  # text, token ids, a chat's messages or a sentence's regions
_STARTS_LIKE_A_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def shorten(text: str, limit: int = 40) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def length(content: Content) -> int:
    """About how many characters or ids it holds."""
    return len(repr(content)) if is_chat(content) else len(content)


def chat_or_content_in(value: Any, name: str) -> Content:
    """For the columns that often hold chats, which a CSV cell spells as JSON or Python does."""
    if isinstance(value, str) and _STARTS_LIKE_A_CHAT.match(value):
        value = _list_in_cell(value)
        if value is None:
            raise InputError(f"{name!r} starts like a list of messages, but is not valid JSON")
    return content_in(value, name)


def _messages(value: list[Any], name: str) -> Content:
    for index, message in enumerate(value):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InputError(
                f'{name}[{index}] must be like {{"role": "user", "content": "..."}}, '
                f"not {shorten(repr(message))}"
            )
    # Parquet gives each message the keys of all the others, as nulls, which a template would see.
    return [{k: v for k, v in each.items() if v is not None or k == "content"} for each in value]


def content_in(value: Any, name: str) -> Content:
    if isinstance(value, list) and all(type(each) is int for each in value):
        return value
    if is_chat(value):
        return _messages(value, name)
    if not isinstance(value, str):
        found = "null" if value is None else shorten(repr(value))
        raise InputError(f"{name!r} must hold text or a list of token ids, not {found}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name!r} holds half a character, {value[error.start]!a}") from None
    return value


def choices_in(value: Any, name: str) -> tuple[Content, ...]:
    choices = _list_in_cell(value) if isinstance(value, str) else value
    if not isinstance(choices, list) or not choices:
        raise InputError(
            f'{name!r} must hold a list such as [" yes", " no"], not {shorten(repr(value))}'
        )
    return tuple(content_in(choice, f"{name}[{index}]") for index, choice in enumerate(choices))


def _list_in_cell(cell: str) -> Any:
    """A list as JSON spells it, or as Python does (pandas writes those)."""
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        value = ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    # Python would read NumPy's ['a' 'b'] as the single choice 'ab'.
    return value if repr(value).replace(" ", "") == cell.replace(" ", "") else None
