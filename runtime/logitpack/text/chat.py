"""What a chat is. Calls, files and the server all parse theirs here, and none needs a model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from logitpack.errors import InputError

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
TOOL_ROLES = ("tool", "function", "ipython", "observation", "environment")
_ROLES = ("user", "assistant", *SYSTEM_ROLES, *TOOL_ROLES)
KEYS = ("messages", "system", "tools", "chat_template_kwargs")
# Other trainers leave a turn out of the loss with these keys, each by a rule of its own.
_LOSS_KEYS = ("train", "training", "masked", "loss", "loss_mask", "loss_weight", "step_loss_mask")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    # How the text ends: with the header of a reply, after the last message, or inside it. By
    # default, a prompt gets the header and any other chat does not.
    ending: Literal["reply", "closed", "open"] | None = None

    def __add__(self, reply: "Chat") -> "Chat":
        """The tools and the template's options may come with either part."""
        kwargs = reply.template_kwargs | self.template_kwargs
        has_other_kwargs = kwargs != self.template_kwargs | reply.template_kwargs
        has_other_tools = self.tools and reply.tools and self.tools != reply.tools
        if has_other_tools or has_other_kwargs:
            raise InputError(
                "the prompt and the reply differ in their tools or chat_template_kwargs; "
                "give those with the prompt alone"
            )
        return Chat(self.messages + reply.messages, self.tools or reply.tools, kwargs)

    def __getitem__(self, part: slice) -> "Chat":
        return replace(self, messages=self.messages[part])

    def __len__(self) -> int:
        return len(self.messages)


Content = str | Chat | list[Any]  # The list holds token ids, or a sentence's regions.


def is_chat(item: Any) -> bool:
    """Whether `item` is meant as a chat. `parse_chat` says whether it is a sound one."""
    if isinstance(item, str):  # This usual case is far quicker to test for than a mapping.
        return False
    if isinstance(item, Mapping):
        return "messages" in item
    if isinstance(item, list | tuple):
        return bool(item) and isinstance(item[0], Mapping) and "messages" not in item[0]
    return isinstance(item, Chat)


def parse_chat(given: Any) -> Chat:
    """`given` is a list of messages, or a dict of `KEYS`."""
    if isinstance(given, Chat):
        return given
    parts = given if isinstance(given, Mapping) else {"messages": given}
    if unknown := [key for key in parts if key not in KEYS]:
        raise InputError(f"a chat has no key {unknown[0]!r:.60}; its keys are {', '.join(KEYS)}")
    listed = parts["messages"]
    if not isinstance(listed, list | tuple) or not listed:
        raise InputError(f'"messages" must be a list of one or more messages, not {listed!r:.60}')
    messages = [_message(each, index) for index, each in enumerate(listed)]
    return Chat(
        _with_system(messages, parts.get("system")),
        _tools(parts.get("tools")),
        parse_template_kwargs(parts.get("chat_template_kwargs")),
    )


def parse_template_kwargs(given: Any) -> dict[str, Any]:
    kwargs = _from_json(given, "chat_template_kwargs") if given else {}
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise InputError(
            'chat_template_kwargs must be an object such as {"enable_thinking": false}, '
            f"not {given!r:.60}"
        )
    return {name: value for name, value in kwargs.items() if value is not None}


def is_scored(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def check_reply(reply: Chat) -> None:
    if len(reply) != 1 or reply.messages[0]["role"] != "assistant":
        raise InputError(
            'a reply must be one message with the role "assistant"; '
            "to score several turns, score the whole chat as a document"
        )
    if not is_scored(reply.messages[0]):
        raise InputError('the reply has "weight": 0, so there is nothing to score; remove that key')


def _message(given: Any, index: int) -> Message:
    if isinstance(given, Mapping) and given.get("role") is None and "from" in given:
        given = _from_sharegpt(given, index)
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InputError(
            f'message {index} must be like {{"role": "user", "content": "..."}}, not {given!r:.60}'
        )
    if given["role"] not in _ROLES:
        raise InputError(
            f"message {index} has the unknown role {given['role']!r:.60}; "
            'write "system", "user", "assistant" or "tool"'
        )
    # A template would take a key that is null for one that is set.
    message = {key: value for key, value in given.items() if value is not None}
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = _tool_calls(calls, index)
    content = given.get("content")
    message["content"] = None if content is None and calls else _text(content, index)
    _check_weight(message, index)
    return message


def _from_sharegpt(given: Mapping[str, Any], index: int) -> Message:
    message = dict(given)
    speaker, value = str(message.pop("from")).lower(), message.pop("value", None)
    message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    if speaker != "function_call":
        return message | {"content": value}
    calls = [{"type": "function", "function": each} for each in _tool_calls(value, index)]
    return message | {"content": "", "tool_calls": calls}


def _text(content: Any, index: int) -> str:
    """OpenAI's parts are joined by line breaks, as vLLM joins them."""
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    if not isinstance(content, str):
        raise InputError(
            f'the "content" of message {index} must be text, or a list of parts like '
            f'{{"type": "text", "text": "..."}}, not {content!r:.60}'
        )
    return content


def _check_weight(message: Message, index: int) -> None:
    remedy = 'give a turn of the assistant "weight": 0 to leave it out, or remove that key'
    if other := next((key for key in _LOSS_KEYS if key in message), None):
        raise InputError(f"message {index} has {other!r}, which would be ignored; {remedy}")
    allowed = (0, 1) if message["role"] == "assistant" else (0,)
    if message.get("weight", 0) not in allowed:
        raise InputError(f"message {index} cannot have the weight {message['weight']!r}; {remedy}")


def _tool_calls(given: Any, index: int) -> list[Any]:
    """Templates expect the arguments as an object, and OpenAI's protocol has them as JSON."""

    def parsed(call: Any) -> dict[str, Any]:
        own = {k: v for k, v in call.items() if v is not None} if isinstance(call, Mapping) else {}
        if "function" in own:
            return own | {"function": parsed(own["function"])}
        if not isinstance(own.get("name"), str):
            raise InputError(
                f'each tool call of message {index} must be like {{"type": "function", '
                f'"function": {{"name": "f", "arguments": {{}}}}}}, not {call!r:.60}'
            )
        name = f"the arguments of {own['name']!r:.60} in message {index}"
        arguments = _from_json(own.get("arguments") or {}, name)
        if not isinstance(arguments, Mapping):
            raise InputError(f"{name} must be an object, not {arguments!r:.60}")
        return own | {"arguments": arguments}

    calls = _from_json(given, f"the tool calls of message {index}")
    return list(map(parsed, calls if isinstance(calls, list | tuple) else [calls]))


def _with_system(messages: list[Message], system: Any) -> list[Message]:
    if system is None or system == "":
        return messages
    if not isinstance(system, str):
        raise InputError(f'"system" must be text, not {system!r:.60}')
    if messages[0]["role"] not in SYSTEM_ROLES:
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"] != system:
        raise InputError('"system" differs from the chat\'s own system message; remove one of them')
    return messages


def _tools(given: Any) -> list[Any]:
    """As in transformers, a tool is a JSON schema, or a function with a docstring."""
    tools = _from_json(given or [], '"tools"') or []
    if isinstance(tools, list | tuple):
        tools = [_from_json(tool, '"tools"') for tool in tools]
        if all(isinstance(tool, dict) or callable(tool) for tool in tools):
            return tools
    raise InputError(f'"tools" must be a list of JSON schemas, not {given!r:.60}')


def _from_json(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} must be valid JSON ({error}), not {value!r:.60}") from None
