"""One self-contained HTML page, with each token shaded by its surprisal."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from logitpack.jobs.task import Scored
from logitpack.jobs.writing.html import decoded, save_page, shown

MAX_TOKENS = 100_000  # browsers grow slow beyond this many elements
_DARKEST = 16  # bits
_LOOK_BACK = 4  # tokens, enough to hold a whole character
_LONGEST_RUN = 32  # tokens in one span, for text that really holds U+FFFD
_STYLE = """\
.legend span { display: inline-block; min-width: 2.6em; text-align: center }
.text span[title] { box-shadow: inset 1px 0 #fff }
.text span[title]:hover { outline: 1px solid }
span { print-color-adjust: exact }
"""


class Page:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._rows: list[tuple[str, str]] = []  # each one's place and HTML
        self._room = MAX_TOKENS
        self._is_cut = False

    def add(self, scored: Scored) -> None:
        if self._is_cut or not scored.scores:
            return
        request, [score] = scored.request, scored.scores
        context = [] if request.is_document else score.context_ids.tolist()
        ids = score.token_ids[: max(self._room - len(context), 0)].tolist()
        self._is_cut = len(ids) < len(score.token_ids)
        if not ids:
            return
        self._room -= len(context) + len(ids)
        bits = (score.token_logprobs[: len(ids)] / -math.log(2)).tolist()
        spans = [
            _span(text, bits[start:end])
            for text, start, end in self._pieces(context[-_LOOK_BACK:], ids)
        ]
        before = f'<span class="context">{shown(self._decode(context))}</span>' if context else ""
        self._rows.append((request.place, f'<p class="text">{before}{"".join(spans)}</p>'))

    def save(self, path: Path, title: str, figures: list[tuple[str, str, str]]) -> None:
        cut = f"<p>The page stops at {MAX_TOKENS:,} tokens. The totals cover the whole file.</p>"
        rows = [f"<h2>{place}</h2>\n{text}" for place, text in self._rows]
        if len(rows) == 1:  # "line 1" would mislead above a whole document
            rows = [self._rows[0][1]]
        shades = "\n".join(
            f".s{bits} {{ background: rgba(255, 106, 0, {0.85 * bits / _DARKEST:.2f}) }}"
            for bits in range(_DARKEST + 1)
        )
        scale = "".join(
            f'<span class="s{bits}">{bits}{"+" * (bits == _DARKEST)}</span>'
            for bits in range(0, _DARKEST + 1, 2)
        )
        legend = (
            f'<p class="legend">Surprisal in bits: {scale}<br>\n'
            "The darker its shade, the less a token was expected. Point at one for its value.</p>"
        )
        body = "\n".join([legend, *rows, *[cut] * self._is_cut])
        save_page(path, title, figures, _STYLE + shades, body)

    def _pieces(self, before: list[int], ids: list[int]) -> Iterator[tuple[str, int, int]]:
        """The text of each token, with its range. Tokens that share a character come as one.

        A token is decoded after the piece before it, since some tokenizers drop a first space.
        """
        start = 0
        for end in range(1, len(ids) + 1):
            text = self._decode(before + ids[start:end])
            unfinished = text.endswith("\ufffd") and end - start < _LONGEST_RUN
            if not unfinished or end == len(ids):
                yield text[len(self._decode(before)) :], start, end
                before, start = ids[start:end], end

    def _decode(self, ids: list[int]) -> str:
        return decoded(self._tokenizer, ids)


def _span(text: str, bits: list[float]) -> str:
    total = abs(sum(bits))
    title = f"{total:.2f} bits" + f" in {len(bits)} tokens" * (len(bits) > 1)
    return f'<span class="s{min(round(total), _DARKEST)}" title="{title}">{shown(text)}</span>'
