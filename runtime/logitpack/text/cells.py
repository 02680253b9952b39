"""Reads what the cells of a row hold: text, token ids, a chat or a list of choices."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from logitpack.errors import InputError
from logitpack.text import chat
from logitpack.text.chat import Chat, Content

_Fields = dict[str, Any]

EMPTY: tuple[Any, ...] = (None, "", [], {})
_STARTS_LIKE_A_CHAT = re.compile(
    r"""\s*(\[\s*\{\s*["'](role|content|from)|\{\s*["']messages)["']\s*:"""
)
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
    """Text that spells a chat, as JSON or Python does, is read as that chat."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        parsed = _parsed(value)
        if parsed is None and _STARTS_LIKE_A_CHAT.match(value):
            raise InputError(f"{name!r} starts like a list of messages, but is not valid JSON")
        if chat.is_chat(parsed) and (isinstance(parsed, dict) or {"role", "from"} & {*parsed[0]}):
            value = parsed
    return content_in(value, name)


def alpaca_in(fields: _Fields) -> Chat:
    """As in LLaMA-Factory, the input goes on a new line, and the history holds earlier turns."""
    cells = {plain_name(name): cell for name, cell in fields.items()}
    asked = [content_in(cells[n], n) for n in ("instruction", "input") if cells.get(n) not in EMPTY]
    reply, history = content_in(cells["output"], "output"), cells.get("history") or []
    if not asked or not all(isinstance(part, str) for part in (*asked, reply)):
        raise InputError("'instruction' and 'output' must hold text")
    turns = _parsed(history) if isinstance(history, str) else history
    if not isinstance(turns, list) or not all(isinstance(t, list) and len(t) == 2 for t in turns):
        raise InputError(f"'history' must be a list of [instruction, output], not {history!r:.60}")
    return chat.parse_chat(
        [
            {"role": role, "content": content}
            for turn in (*turns, ["\n".join(map(str, asked)), reply])
            for role, content in zip(("user", "assistant"), turn, strict=True)
        ]
    )


def content_in(value: Any, name: str) -> Content:
    if isinstance(value, InputError):  # A workbook's cell has this in place of text that it lacks.
        raise InputError(f"{name!r} {value}")
    if isinstance(value, list) and all(type(each) is int for each in value):
        return value
    if isinstance(value, dict) and {"role", "from"} & value.keys():
        value = [value]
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


def choices_in(value: Any, name: str, example: str = '[" yes", " no"]') -> tuple[Content, ...]:
    choices = _parsed(value) if isinstance(value, str) else value
    if not isinstance(choices, list) or not choices:
        raise InputError(f"{name!r} must hold a list such as {example}, not {shorten(repr(value))}")
    return tuple(content_in(choice, f"{name}[{index}]") for index, choice in enumerate(choices))


def _chat_columns(fields: _Fields) -> _Fields:
    """The cells beside a chat that bear on how it is rendered, under their plain names."""
    named = ((plain_name(name), value) for name, value in fields.items())
    wanted = {*chat.KEYS, *_OTHER_NAMES} - {"messages"}
    empty = (*EMPTY, "[]", "{}")
    return {name: cell for name, cell in named if name in wanted and cell not in empty}


def whole_chat(first: Chat, fields: _Fields, default_kwargs: _Fields) -> Chat:
    """The first part of a row's chat, with the system, tools and options of the other cells."""
    parts = {"messages": first.messages}
    for name, cell in _chat_columns(fields).items():
        if name not in _OTHER_NAMES:
            is_spelled = name != "system" and isinstance(cell, str)
            parts[name] = (_parsed(cell) or cell) if is_spelled else cell
        elif not any(message["content"] == cell for message in first.messages):
            raise InputError(
                f"{name!r} would be ignored; rename that column to {_OTHER_NAMES[name]!r} to "
                "put it in the chat, or remove it"
            )
    whole = chat.parse_chat(parts) + first[:0]  # The empty slice adds its tools and options.
    return replace(whole, template_kwargs=default_kwargs | whole.template_kwargs)


def refuse_system(fields: _Fields, prompt: str) -> None:
    """A prompt of text has no template that would write a system message."""
    for name, cell in _chat_columns(fields).items():
        if _OTHER_NAMES.get(name, name) == "system" and str(cell).strip() not in prompt:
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


def _parsed(cell: str) -> Any:
    """A value as JSON spells it, or as Python does (pandas writes those)."""
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    cell = cell.replace("}\n {", "}, {")  # NumPy puts no commas between the objects of an array.
    try:
        value = ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    # Python would read NumPy's ['a' 'b'] as the single choice 'ab'.
    return value if repr(value).replace(" ", "") == cell.replace(" ", "") else None
