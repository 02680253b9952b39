"""Where writing has a space: between a context and what follows it, and between regions."""

import re
import unicodedata
from collections.abc import Sequence

# Thai, Lao, Burmese, Khmer, Chinese and Japanese have no spaces between words.
_UNSPACED = re.compile(
    r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff"
    r"\U00020000-\U0003ffff]"
)
_BEFORE_SPACE = tuple(".,:;?!)\u2026\u201d\u00bb\u0964\u061f\u060c")
# A label is a new word after these too, as in "2 + 2 =" and "**Answer:**".
_LEAD_IN = re.compile(r"(?:\s[=>-]+|[.:?]\*+|\]|\S[.?!][\"'])\Z")
# A mark that has a letter or a digit after it, as in ".5", starts a word.
_CLOSING = re.compile(r"[,.;:!?%)\]}\u2026\u201d\u2019]++(?!\w)")
_OPENING = re.compile(r"[(\[{\u00a1\u00bf]")
_FULL_WIDTH_MARK = re.compile(r"[\u3001\u3002\u3008-\u3011\uff01-\uff0f\uff1a-\uff1f]")


def is_glued(context: str, continuation: str) -> bool:
    """Whether the join runs two words together, or cuts one. Only the writer knows which."""
    return _ends_word(context) and _is_spaced_letter(continuation[:1])


def joined(context: str, continuations: Sequence[str], join: str) -> tuple[str, list[str]]:
    """The texts with `join` between them, wherever it is not there already.

    A continuation gets only the white space that ends `join`, since that belongs to its first word.
    """
    if not context or context.endswith(join):
        return context, list(continuations)
    before = join.rstrip()
    space = join[len(before) :]
    texts = [text if text.startswith(space) else space + text for text in continuations]
    return context + before, texts


def label_space(prompt: str, labels: Sequence[str]) -> str:
    """What goes before every label. One answer holds for the set, so that they compare alike."""
    follows_word = _ends_word(prompt) or _LEAD_IN.search(prompt[-8:])
    are_attached = all(_CLOSING.match(label) or _UNSPACED.match(label) for label in labels)
    return " " if follows_word and not are_attached else ""


def has_space_between(left: str, right: str) -> bool:
    """Whether a writer would put a space between two regions. "left" and "," make "left,"."""
    if not left or not right or _CLOSING.match(right) or _OPENING.fullmatch(left):
        return False
    if _FULL_WIDTH_MARK.search(left[-1] + right[0]):
        return False
    return not (_UNSPACED.match(left[-1]) and _UNSPACED.match(right[0]))


def _ends_word(text: str) -> bool:
    return text.endswith(_BEFORE_SPACE) or _is_spaced_letter(text[-1:])


def _is_spaced_letter(char: str) -> bool:
    """Digits count, and so do the combining marks in which many Indic words end."""
    return bool(char) and unicodedata.category(char)[0] in "LMN" and not _UNSPACED.match(char)
