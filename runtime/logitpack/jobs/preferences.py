"""Finds the prompt and the two replies in a row of preference data, in the forms that TRL reads."""

import re
from itertools import takewhile
from typing import Any

from logitpack.errors import InputError
from logitpack.jobs.cells import Content, is_chat

_LONGEST_WORD = 64  # characters
_LETTER = r"[^\W\u0e00-\u0eff\u2e80-\U0003ffff]"  # of the scripts that put spaces between words
_WORD_END = re.compile(rf"{_LETTER}+\Z")


def split_preference(
    prompt: Content | None, chosen: Content, rejected: Content
) -> tuple[Content, Content, Content]:
    """Without a prompt, the replies hold it: it is what they both start with."""
    if not chosen or not rejected:
        raise InputError(f"the {'rejected' if chosen else 'chosen'} reply is empty")
    if is_chat(chosen) != is_chat(rejected):
        raise InputError("one reply is a chat and the other is not; give both in the same form")
    if is_chat(chosen):
        return _split_chats(prompt, chosen, rejected)
    if prompt is not None:
        return prompt, chosen, rejected
    cut = _count_shared(chosen, rejected)
    if isinstance(chosen, str) and isinstance(rejected, str):
        cut = _start_of_word(chosen, rejected, cut)
    return chosen[:cut], chosen[cut:], rejected[cut:]


def _split_chats(prompt: Any, chosen: Any, rejected: Any) -> tuple[Content, Content, Content]:
    if is_chat(prompt):
        cut = len(prompt) if chosen[: len(prompt)] == rejected[: len(prompt)] == prompt else 0
    elif cut := _count_shared(chosen, rejected):
        prompt = chosen[:cut]  # Many data sets repeat its last message as a prompt of text.
    elif prompt and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    else:
        raise InputError("the two chats start differently, so they have no prompt; add a 'prompt'")
    return prompt, chosen[cut:], rejected[cut:]


def _count_shared(chosen: Any, rejected: Any) -> int:
    """The length of the common start. It always leaves something of each reply."""
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _start_of_word(chosen: str, rejected: str, cut: int) -> int:
    """A cut inside a word would score tokens that the tokenizer never gives for that word."""
    if re.search(_LETTER, chosen[cut] + rejected[cut]):
        word = _WORD_END.search(chosen, max(cut - _LONGEST_WORD, 0), cut)
        cut = word.start() if word else cut
    return cut - (chosen[cut - 1 : cut] == " ")
