"""Preference data in the forms that TRL reads: which part is the prompt, and which ids it has."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from logitpack.errors import InputError
from logitpack.text.chat import Chat, Content


@dataclass(frozen=True, eq=False)
class Preference:
    """One reply of a pair, to be tokenised as TRL's trainers do it. All are texts, or all chats.

    Each reply is tokenised together with the prompt. Its scored ids start where either reply first
    departs from the prompt's ids, so they depend on the other reply too.
    """

    prompt: Any
    reply: Any
    other: Any


def split_preference(
    prompt: Content | None, chosen: Content, rejected: Content
) -> tuple[Content, Content, Content]:
    """Without a prompt, the replies hold it: it is what they both start with."""
    if not chosen or not rejected:
        raise InputError(f"the {'rejected' if chosen else 'chosen'} reply is empty")
    if isinstance(chosen, Chat) and isinstance(rejected, Chat):
        return _split_chats(prompt, chosen, rejected)
    if isinstance(chosen, Chat) or isinstance(rejected, Chat):
        raise InputError("one reply is a chat and the other is not; give both in the same form")
    if prompt is not None:
        return prompt, chosen, rejected
    cut = _count_shared(chosen, rejected)
    if chosen[cut] != rejected[cut] and chosen[cut - 1 : cut] == " ":
        cut -= 1  # The space belongs to the word after it.
    return chosen[:cut], chosen[cut:], rejected[cut:]


def _split_chats(prompt: Content | None, chosen: Chat, rejected: Chat) -> tuple[Chat, Chat, Chat]:
    if isinstance(prompt, Chat):
        starts = chosen.messages[: len(prompt)], rejected.messages[: len(prompt)]
        cut = len(prompt) if starts[0] == starts[1] == prompt.messages else 0
    elif cut := _count_shared(chosen.messages, rejected.messages):
        prompt = chosen[:cut]  # Many data sets repeat its last message as a prompt of text.
    elif prompt and isinstance(prompt, str):
        prompt = Chat([{"role": "user", "content": prompt}])
    else:
        raise InputError("the two chats start differently, so they have no prompt; add a 'prompt'")
    return prompt, chosen[cut:], rejected[cut:]


def preferences(prompt: Content, chosen: Content, rejected: Content) -> list[Any]:
    """The two items to score. What TRL does not read, such as ids, stays a plain pair."""
    if not isinstance(prompt, str | Chat) or {type(chosen), type(rejected)} != {type(prompt)}:
        return [(prompt, chosen), (prompt, rejected)]
    return [Preference(prompt, chosen, rejected), Preference(prompt, rejected, chosen)]


def _count_shared(chosen: Any, rejected: Any) -> int:
    """The length of the common start. It always leaves something of each reply."""
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
