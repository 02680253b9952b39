"""Reads what the cells of a row hold: text, token ids, a chat or a list of choices."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from logitpack.errors import InputError
from logitpack.text import chat
from logitpack.text.chat import Chat, Content

_STARTS_LIKE_A_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_EMPTY: tuple[Any, ...] = (None, "", [], {}, "[]", "{}")
# Other tools put these columns into the prompt. Each is given with the name that is read here.
_OTHER_NAMES = {"system_prompt": "system", "system_message": "system", "functions": "tools"}


def shorten(text: str, limit: int = 40) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def plain_name(name: str) -> str:
    """A column's name, without regard to case, padding or line breaks."""
    return " ".join(name.split()).casefold()


def length(content: Content) -> int:
    """About how many characters or ids it holds."""
    return len(repr(content)) if isinstance(content, Chat) else len(content)


def chat_or_content_in(value: Any, name: str) -> Content:
    """For the columns that often hold chats, which a CSV cell spells as JSON or Python does."""
    if isinstance(value, str) and _STARTS_LIKE_A_CHAT.match(value):
        value = _list_in_cell(value)
        if value is None:
            raise InputError(f"{name!r} starts like a list of messages, but is not valid JSON")
    return content_in(value, name)


def content_in(value: Any, name: str) -> Content:
    if isinstance(value, list) and all(type(each) is int for each in value):
        return value
    if chat.is_chat(value):
        try:
            return chat.parse_chat(value)
        except InputError as error:
            raise InputError(f"{name!r}: {error}") from None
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


@dataclass(frozen=True)
class ChatColumns:
    """The cells beside a chat that bear on how it is rendered, under their plain names."""

    cells: dict[str, Any]

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "ChatColumns":
        named = ((plain_name(name), value) for name, value in fields.items())
        wanted = (*chat.KEYS[1:], *_OTHER_NAMES)
        return cls({name: cell for name, cell in named if name in wanted and cell not in _EMPTY})

    def applied(self, first: Chat, default_kwargs: dict[str, Any]) -> Chat:
        """`first` is the part of the row's chat that comes first."""
        parts = {"messages": first.messages}
        for name, cell in self.cells.items():
            is_written = any(message["content"] == cell for message in first.messages)
            if name in _OTHER_NAMES and not is_written:
                raise InputError(
                    f"{name!r} would be ignored; rename that column to {_OTHER_NAMES[name]!r} to "
                    "put it in the chat, or remove it"
                )
            if name in ("tools", "chat_template_kwargs") and isinstance(cell, str):
                cell = _list_in_cell(cell) or cell
            if name not in _OTHER_NAMES:
                parts[name] = cell
        whole = chat.parse_chat(parts) + first[:0]
        return replace(whole, template_kwargs=default_kwargs | whole.template_kwargs)

    def refuse_beside(self, prompt: str) -> None:
        """A prompt of text has no template that would write these."""
        for name, cell in self.cells.items():
            is_system = _OTHER_NAMES.get(name, name) == "system"
            if is_system and str(cell).strip() not in prompt:
                raise InputError(
                    f"{name!r} would be ignored, since the prompt is text; give the row as "
                    "messages, write it into the prompt, or remove that column"
                )


def refuse_padding(content: Chat) -> None:
    """Arrow gives each object the keys of all the others, as nulls, which look like real ones."""
    calls = [call for message in content.messages for call in message.get("tool_calls", ())]
    functions = [call.get("function", call) for call in calls]
    parts = [(f"the arguments of {each['name']!r}", each["arguments"]) for each in functions]
    for name, value in [*parts, ("the tools", content.tools)]:
        if nulls := list(dict.fromkeys(_null_keys(value))):
            raise InputError(
                f"{name} have null for {shorten(', '.join(map(repr, nulls)), 100)}, which Parquet "
                "also puts in place of the keys of other rows; store them as JSON text, or use "
                "JSON Lines"
            )


def _null_keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from [key] if each is None else _null_keys(each)
    elif isinstance(value, list):
        for each in value:
            yield from _null_keys(each)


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
