"""Notices continuations that seem to lack their leading space, as in ("The horse", "raced")."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

_LETTER = r"[^\W\d_\u0e00-\u109f\u1780-\u17ff\u2e80-\U0003ffff]"  # of scripts that space words
# Prose ends in two plain words or a label such as "Answer:". Code seldom does.
_END_OF_PROSE = re.compile(rf"(?:(?:^|\s){_LETTER}+,? {_LETTER}+[.,:;?!]?|(?:^|\n)[A-Z][a-z]*:)\Z")
_CODE = re.compile(r"[=_{};]|\w\(|^\s*(?:def|class|import|from|return) ", re.MULTILINE)
_START_OF_WORD = re.compile(rf"{_LETTER}+(?:[.,:;?!'-]*(?:\s|\Z)|['-]{_LETTER})")
_LOOKED_AT = 80  # characters on each side of the join
_SAMPLE = 256  # pairs


class SpacingCheck:
    """Warns once, when most of a call's pairs of text would run two words together."""

    def __init__(self) -> None:
        self._has_warned = False

    def __call__(self, pairs: Sequence[Any]) -> None:
        if self._has_warned:
            return
        sample = pairs[:: len(pairs) // _SAMPLE | 1]
        texts = [pair for pair in sample if all(isinstance(each, str) for each in pair)]
        joined = [pair for pair in texts if _runs_together(*pair)]
        if len(joined) > max(len(texts) / 2, 1):
            self._has_warned = True
            context, continuation = joined[0]
            warnings.warn(
                "many continuations seem to lack their leading space, as in "
                f"{context[-20:] + continuation[:20]!r}; no space is added, so start each with "
                "one unless it is meant to finish a word",
                stacklevel=4,
            )


def _runs_together(context: str, continuation: str) -> bool:
    end, start = context[-_LOOKED_AT:], continuation[:_LOOKED_AT]
    if not _START_OF_WORD.match(start) or not _END_OF_PROSE.search(end):
        return False
    return not _CODE.search(end + start)
