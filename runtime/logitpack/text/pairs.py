"""Builds the pairs that are scored: a context with its continuation, a label or a reply.

It decides where writing has a space, and which part of a preference row is the prompt. Nothing is
tokenised here.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from logitpack.arguments import listed
from logitpack.errors import InputError
from logitpack.text.chat import Chat, Content, is_chat
from logitpack.text.offsets import common_prefix

# Thai, Lao, Burmese, Khmer, Chinese and Japanese have no spaces between words.
_UNSPACED = re.compile(
    r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff"
    r"\U00020000-\U0003ffff]"
)
_ENDING_MARKS = tuple(".,:;?!)\u2026\u201d\u00bb\u0964\u061f\u060c")
# A new word follows these too, as in "2 + 2 =", "**Answer:**" and "the dogs'".
_LEAD_IN = re.compile(r"(?:\s[=>-]+|[.:?]\*+|\]|[\w.?!][\"'\u2019])\Z")
# These start a word when a letter or a digit follows, as in "$5", "(A)" and "-1".
_LEADING_MARK = re.compile(r"[$\u00a3\u20ac(\[\u201c](?=\w)|[-+](?=\d)")
# A mark that has a letter or a digit after it, as in ".5", starts a word.
_CLOSING = re.compile(r"[,.;:!?%)\]}\u2026\u201d\u2019]++(?!\w)")
# These attach to the word before them, as in "it's" and "don't".
_CLITIC = re.compile(r"(?:['\u2019](?:s|d|m|ll|re|ve)|n['\u2019]t)\b", re.IGNORECASE)
_QUOTE = re.compile(r'"(?=(\w)?)')
_OPENING = re.compile(r"[(\[{\u00a1\u00bf]")
_FULL_WIDTH_MARK = re.compile(r"[\u3001\u3002\u3008-\u3011\uff01-\uff0f\uff1a-\uff1f]")
_DECODED_TOKENS = 8  # How much of a prompt of ids is read, to see whether it ends a word.


@dataclass(frozen=True, eq=False)
class WholePrompt:
    """A context that is refused rather than cut, since it would lose its instruction.

    A chat is rendered up to the content of its reply, which is where a label would stand.
    """

    given: Any


@dataclass(frozen=True, eq=False)
class Preference:
    """One reply of a pair, to be tokenised as TRL's trainers do it. All are texts, or all chats.

    Each reply is tokenised together with the prompt. Its scored ids start where either reply first
    departs from the prompt's ids, so they depend on the other reply too.
    """

    prompt: Any
    reply: Any
    other: Any


def is_glued(context: str, continuation: str) -> bool:
    """Whether the join runs two words together, or cuts one. Only the writer knows which."""
    if continuation.startswith(" "):
        return False
    first = continuation[1:2] if _LEADING_MARK.match(continuation) else continuation[:1]
    return _ends_word(context) and _is_spaced_letter(first)


def joined(context: Any, continuations: Sequence[str], join: str) -> tuple[Any, list[str]]:
    """The context and the texts with `join` between them, wherever it is not there already.

    A continuation gets only the white space that ends `join`, since that belongs to its first word.
    After a chat, the template has its own spacing.
    """
    visible = join.rstrip()
    space = join[len(visible) :]
    is_text = isinstance(context, str)
    if visible and not is_text:
        raise InputError(
            f"the join {join!r:.60} cannot be added to a chat or to ids; write it into the context"
        )
    if is_chat(context) or (is_text and (not context or context.endswith(join))):
        return context, list(continuations)
    texts = [text if text.startswith(space) else space + text for text in continuations]
    return (context + visible if is_text else context), texts


def spaced_regions(regions: Sequence[str]) -> list[str]:
    """Each region of a sentence, trimmed, and after a space if a writer would put one there."""
    is_quoting = False

    def bracket(quote: re.Match[str]) -> str:
        """A straight quote as a bracket. It opens before a word, and by itself it alternates."""
        nonlocal is_quoting
        is_quoting = bool(quote[1]) or not (is_quoting or quote.start())
        return "(" if is_quoting else ")"

    pieces, previous = [], ""
    for region in map(str.strip, regions):
        bracketed = _QUOTE.sub(bracket, region)
        pieces.append(f" {region}" if _has_space_between(previous, bracketed) else region)
        previous = bracketed or previous
    return pieces


def _has_space_between(left: str, right: str) -> bool:
    if not left or not right or _CLOSING.match(right) or _OPENING.fullmatch(left):
        return False
    if _CLITIC.match(right):
        return False
    if _FULL_WIDTH_MARK.search(left[-1] + right[0]):
        return False
    return not (_UNSPACED.match(left[-1]) and _UNSPACED.match(right[0]))


def _ends_word(text: str) -> bool:
    if text.endswith(_ENDING_MARKS) or _LEAD_IN.search(text[-8:]):
        return True
    return _is_spaced_letter(text[-1:])


def _is_spaced_letter(char: str) -> bool:
    """Digits count, and so do the combining marks in which many Indic words end."""
    return bool(char) and unicodedata.category(char)[0] in "LMN" and not _UNSPACED.match(char)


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
    """A pair for each label. Labels that all start with a space keep it.

    With no `join`, a space goes where a writer would put one. `tokenizer` is one of transformers.
    """
    has_own_space = all(label[0].isspace() for label in labels)
    if not has_own_space:
        labels = tuple(label.lstrip(" ") for label in labels)
    if join is None:
        # One join serves all the labels, so that they compare alike.
        is_apart = has_own_space or for_encoder or is_chat(prompt)
        are_attached = all(_CLOSING.match(label) or _UNSPACED.match(label) for label in labels)
        needs_space = not is_apart and not are_attached and _ends_word(_end_of(prompt, tokenizer))
        join = " " if needs_space else ""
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


def split_preference(
    prompt: Content | None, chosen: Content, rejected: Content
) -> tuple[Content, Content, Content]:
    """The prompt and the two replies. With no prompt given, it is what both replies start with."""
    if not chosen or not rejected:
        raise InputError(f"the {'rejected' if chosen else 'chosen'} reply is empty")
    if isinstance(chosen, Chat) and isinstance(rejected, Chat):
        return _split_chats(prompt, chosen, rejected)
    if isinstance(chosen, Chat) or isinstance(rejected, Chat):
        raise InputError("one reply is a chat and the other is not; give both in the same form")
    if prompt is not None:
        return prompt, chosen, rejected
    cut = common_prefix(chosen[:-1], rejected[:-1])  # This leaves something of each reply.
    if chosen[cut] != rejected[cut] and chosen[cut - 1 : cut] == " ":
        cut -= 1  # The space belongs to the word after it.
    return chosen[:cut], chosen[cut:], rejected[cut:]


def _split_chats(prompt: Content | None, chosen: Chat, rejected: Chat) -> tuple[Chat, Chat, Chat]:
    if isinstance(prompt, Chat):
        size = len(prompt)
        is_repeated = chosen.messages[:size] == rejected.messages[:size] == prompt.messages
        cut = size if is_repeated else 0
    elif cut := common_prefix(chosen.messages[:-1], rejected.messages[:-1]):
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
