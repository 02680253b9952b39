"""Turns a prompt and a set of labels into pairs that can be compared."""

from dataclasses import dataclass
from typing import Any

from logitpack.arguments import listed
from logitpack.errors import InputError
from logitpack.text.chat import is_chat
from logitpack.text.spacing import joined, label_space

_DECODED_TOKENS = 8  # How much of a prompt of ids is read, to see whether it ends a word.


@dataclass(frozen=True, eq=False)
class WholePrompt:
    """A context that is refused rather than cut, since it would lose its instruction.

    A chat is rendered up to the content of its reply, which is where a label would stand.
    """

    given: Any


def checked_labels(given: Any) -> tuple[str, ...]:
    labels = tuple(listed("labels", given))
    if not labels or not all(isinstance(label, str) and label.strip() for label in labels):
        raise InputError(f"labels must be texts that are not blank, not {given!r:.60}")
    if len({label.lstrip(" ") for label in labels}) < len(labels):
        raise InputError(f"a label occurs twice in {given!r:.60}; remove one")
    return labels


def label_pairs(
    prompt: Any, labels: tuple[str, ...], join: str | None, tokenizer: Any, for_encoder: bool
) -> list[tuple[WholePrompt, str]]:
    """`tokenizer` is a transformers tokenizer. Labels that all start with a space keep it."""
    has_own_space = all(label[0].isspace() for label in labels)
    if not has_own_space:
        labels = tuple(label.lstrip(" ") for label in labels)
    if join is None:
        is_apart = has_own_space or for_encoder or is_chat(prompt)
        join = "" if is_apart else label_space(_end_of(prompt, tokenizer), labels)
    prompt, texts = joined(prompt, labels, join)
    whole = WholePrompt(prompt)
    return [(whole, text) for text in texts]


def _end_of(prompt: Any, tokenizer: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    try:
        return str(tokenizer.decode([int(token) for token in prompt[-_DECODED_TOKENS:]]))
    except Exception:  # Whatever is wrong with these ids is named when they are scored.
        return ""
