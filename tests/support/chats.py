"""Messages, and the chat templates that TRL ships."""

import importlib.util
from pathlib import Path

import pytest

_TRL = importlib.util.find_spec("trl")
FOLDER = Path(_TRL.origin).parent / "chat_templates" if _TRL else None
# Each of these has a training twin, whose {% generation %} marks enclose the assistant's text.
TWINS = sorted(p.name[:-15] for p in FOLDER.glob("*_training.jinja")) if FOLDER else []
_SCHEMA = {"type": "object", "properties": {"tz": {"type": "string", "description": "A zone."}}}
_SCHEMA |= {"required": ["tz"]}
TOOLS = [
    {"type": "function", "function": {"name": "now", "description": "Time.", "parameters": _SCHEMA}}
]


def template(name):
    if FOLDER is None:
        pytest.skip("TRL is not installed")
    return (FOLDER / f"{name}.jinja").read_text()


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *calls, **others):
    message = {"role": "assistant", "content": content} | others
    return message | {"tool_calls": list(calls)} if calls else message


def call(name, arguments):
    function = {"name": name, "arguments": arguments}
    return {"type": "function", "id": f"{name:0<9}", "function": function}


def result(name, content):
    return {"role": "tool", "name": name, "tool_call_id": f"{name:0<9}", "content": content}
