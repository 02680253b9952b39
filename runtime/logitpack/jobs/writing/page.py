"""One self-contained HTML page, with each token shaded by its surprisal."""

import html
import math
import re
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import Any

from logitpack.jobs.task import Scored
from logitpack.jobs.writing.files import replacing

MAX_TOKENS = 100_000  # browsers grow slow beyond this many elements
_DARKEST = 16  # bits
_LOOK_BACK = 4  # tokens, enough to hold a whole character
_LONGEST_RUN = 32  # tokens in one span, for text that really holds U+FFFD
_UNSEEN = re.compile(r"[\x00-\x08\x0a-\x0c\x0e-\x1f\x7f-\x9f]")

_PAGE = Template("""\
<!DOCTYPE html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>$title</title>
<style>
body { max-width: 54rem; margin: 2rem auto; padding: 0 1rem; font: 16px/1.5 system-ui, sans-serif;
  color: #1b1b1b; background: #fff; overflow-wrap: break-word }
h1 { font-size: 1.3rem }
h2 { margin: 1.5rem 0 .2rem; font-size: .8rem; font-weight: normal; color: #595959 }
table { border-collapse: collapse; font-size: .9rem }
th, td { padding: .1rem 1.2rem .1rem 0; text-align: left; vertical-align: top }
td:nth-child(2) { text-align: right; font-variant-numeric: tabular-nums }
td:nth-child(3), .context { color: #595959 }
.legend span { display: inline-block; min-width: 2.6em; text-align: center }
.text { margin: 0; white-space: pre-wrap; unicode-bidi: plaintext; line-height: 1.7 }
.text span[title] { box-shadow: inset 1px 0 #fff }
.text span[title]:hover { outline: 1px solid }
i::before { content: attr(data-mark); font: .8em monospace; color: #444 }
span { print-color-adjust: exact }
$shades
</style>
<h1>$title</h1>
<table>
$figures
</table>
<p class="legend">Surprisal in bits: $legend<br>
The darker its shade, the less a token was expected. Point at one for its value.</p>
$rows
""")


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
        before = f'<span class="context">{_show(self._decode(context))}</span>' if context else ""
        self._rows.append((request.place, f'<p class="text">{before}{"".join(spans)}</p>'))

    def save(self, path: Path, title: str, figures: list[tuple[str, str, str]]) -> None:
        cut = f"<p>The page stops at {MAX_TOKENS:,} tokens. The totals cover the whole file.</p>"
        rows = [f"<h2>{place}</h2>\n{text}" for place, text in self._rows]
        if len(rows) == 1:  # "line 1" would mislead above a whole document
            rows = [self._rows[0][1]]
        page = _PAGE.substitute(
            title=_escape(title),
            shades="\n".join(
                f".s{bits} {{ background: rgba(255, 106, 0, {0.85 * bits / _DARKEST:.2f}) }}"
                for bits in range(_DARKEST + 1)
            ),
            figures="\n".join(
                f"<tr><th>{label}</th><td>{value}</td><td>{definition}</td></tr>"
                for label, value, definition in figures
            ),
            legend="".join(
                f'<span class="s{bits}">{bits}{"+" * (bits == _DARKEST)}</span>'
                for bits in range(0, _DARKEST + 1, 2)
            ),
            rows="\n".join([*rows, cut] if self._is_cut else rows),
        )
        with replacing(path) as file:
            file.write(page.encode(errors="replace"))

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
        if self._tokenizer is None:
            return "".join(f"{id} " for id in ids)
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _span(text: str, bits: list[float]) -> str:
    total = abs(sum(bits))
    title = f"{total:.2f} bits" + f" in {len(bits)} tokens" * (len(bits) > 1)
    return f'<span class="s{min(round(total), _DARKEST)}" title="{title}">{_show(text)}</span>'


def _show(text: str) -> str:
    """Line breaks and control characters get a mark, so that there is something to shade."""
    return _UNSEEN.sub(_mark, _escape(text))


def _mark(match: re.Match[str]) -> str:
    if match[0] == "\n":
        return '<i data-mark="\u21b5"></i>\n'
    return f'<i data-mark="\\x{ord(match[0]):02x}"></i>'


def _escape(text: str) -> str:
    return html.escape(text, quote=False).replace("\r", "&#13;")  # a parser drops a bare \r
