"""The results of a job for a person to read: HTML pages, and the table of `score --table`."""

from __future__ import annotations

import html
import math
import re
from collections.abc import Iterator
from string import Template
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from logitpack.errors import InputError
from logitpack.jobs.rows import Example, Fields
from logitpack.jobs.tasks import Scored
from logitpack.jobs.totals import WorstToken
from logitpack.text.chat import Chat, Content

if TYPE_CHECKING:
    from logitpack.model import Model


# Self-contained HTML pages, in which users' text stays text.


MAX_TOKENS = 100_000  # browsers grow slow beyond this many elements
_DARKEST = 16  # bits
_LOOK_BACK = 4  # tokens, enough to hold a whole character
_LONGEST_RUN = 32  # tokens in one span, for text that really holds U+FFFD
_SHADED_STYLE = """\
.legend span { display: inline-block; min-width: 2.6em; text-align: center }
.text span[title] { box-shadow: inset 1px 0 #fff }
.text span[title]:hover { outline: 1px solid }
span { print-color-adjust: exact }
"""
_WORST_STYLE = """\
body { max-width: 64rem }
.worst { width: 100%; margin-top: .5rem }
.worst th, .worst td { padding: .3rem .8rem .3rem 0; border-top: 1px solid #ddd }
.worst td { color: inherit; white-space: nowrap }
.worst td.text { text-align: left; white-space: pre-wrap; overflow-wrap: anywhere }
.worst td.choice { white-space: pre }
mark { background: #ffc599; print-color-adjust: exact }"""
_HEADINGS = ("KL", "Text", "p base", "p other", "Base's top", "Other's top", "Row")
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
.text { margin: 0; white-space: pre-wrap; unicode-bidi: plaintext; line-height: 1.7 }
i::before { content: attr(data-mark); font: .8em monospace; color: #444 }
$style
</style>
<h1>$title</h1>
<table>
$figures
</table>
$body
""")


class Page:
    """The page of a perplexity, with each token shaded by its surprisal."""

    def __init__(self) -> None:
        self._tokenizer: Any = None
        self._rows: list[tuple[str, str]] = []  # each one's place and HTML
        self._room = MAX_TOKENS
        self._is_cut = False

    def add(self, batch: list[tuple[Scored, Any]], model: Any) -> None:
        self._tokenizer = model.tokenizer
        for scored, _ in batch:
            self._add_row(scored)

    def _add_row(self, scored: Scored) -> None:
        if self._is_cut or not scored.scores:
            return
        example, [score] = scored.example, scored.scores
        context = [] if example.is_document else score.context_ids.tolist()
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
        before = f'<span class="context">{_shown(self._decode(context))}</span>' if context else ""
        self._rows.append((example.place, f'<p class="text">{before}{"".join(spans)}</p>'))

    def render(self, title: str, figures: list[tuple[str, str, str]]) -> bytes:
        cut = f"<p>The page stops at {MAX_TOKENS:,} tokens. The totals cover all the text.</p>"
        rows = [f"<h2>{_escape(place)}</h2>\n{text}" for place, text in self._rows]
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
        return _page(title, figures, _SHADED_STYLE + shades, body)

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
        return _decoded(self._tokenizer, ids)


def _span(text: str, bits: list[float]) -> str:
    total = abs(sum(bits))
    title = f"{total:.2f} bits" + f" in {len(bits)} tokens" * (len(bits) > 1)
    return f'<span class="s{min(round(total), _DARKEST)}" title="{title}">{_shown(text)}</span>'


def worst_tokens_page(
    title: str, figures: list[tuple[str, str, str]], worst: list[WorstToken], tokenizer: Any
) -> bytes:
    """The page of a comparison: its totals, and the tokens where the two models differ most."""
    headings = "".join(f"<th>{each}</th>" for each in _HEADINGS)
    rows = "\n".join(_row(token, tokenizer) for token in sorted(worst, reverse=True))
    body = (
        f"<p>The {len(worst)} tokens with the highest KL. Each is marked in its context, with the "
        "probability that each model gave it, and each model's first choice in its place.</p>\n"
        f'<table class="worst">\n<tr>{headings}</tr>\n{rows}\n</table>'
    )
    return _page(title, figures, _WORST_STYLE, body)


def _row(token: WorstToken, tokenizer: Any) -> str:
    whole = _decoded(tokenizer, [*token.before, token.token, *token.after])
    # A token may hold only part of a character. The mark then covers that whole character.
    start = len(_decoded(tokenizer, token.before).rstrip("\ufffd"))
    stop = max(len(_decoded(tokenizer, [*token.before, token.token]).rstrip("\ufffd")), start + 1)
    text = (
        f'<span class="context">{_shown(whole[:start], breaks=False)}</span>'
        f"<mark>{_shown(whole[start:stop], breaks=False)}</mark>"
        f'<span class="context">{_shown(whole[stop:], breaks=False)}</span>'
    )
    probabilities = "".join(f"<td>{each:.3g}</td>" for each in token.probabilities)
    choices = "".join(
        f'<td class="choice">{_shown(_decoded(tokenizer, [each]), breaks=False)}</td>'
        for each in token.first_choices
    )
    return (
        f'<tr><td>{token.kl:.3g}</td><td class="text">{text}</td>'
        f"{probabilities}{choices}<td>{token.row}</td></tr>"
    )


def _page(title: str, figures: list[tuple[str, str, str]], style: str, body: str) -> bytes:
    rows = "\n".join(
        f"<tr><th>{label}</th><td>{value}</td><td>{definition}</td></tr>"
        for label, value, definition in figures
    )
    page = _PAGE.substitute(title=_escape(title), figures=rows, style=style, body=body)
    return page.encode(errors="replace")


def _decoded(tokenizer: Any, ids: list[int]) -> str:
    if tokenizer is None:
        return "".join(f"{id} " for id in ids)
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _shown(text: str, breaks: bool = True) -> str:
    """Line breaks and control characters get a mark, so that there is something to shade."""
    marked = _UNSEEN.sub(_mark, _escape(text))
    return marked if breaks else marked.replace("\n", "")


def _mark(match: re.Match[str]) -> str:
    if match[0] == "\n":
        return '<i data-mark="\u21b5"></i>\n'
    return f'<i data-mark="\\x{ord(match[0]):02x}"></i>'


def _escape(text: str) -> str:
    return html.escape(text, quote=False).replace("\r", "&#13;")  # a parser drops a bare \r


# The table of `logitpack score --table`.


_FIGURES = ("logprob", "tokens", "perplexity")
_EXCERPT = 40  # characters
_PIPED_WIDTH = 132


def print_scores(batch: list[tuple[Scored, Fields]], model: Model) -> None:
    if model.labels:
        raise InputError("--table shows log-probabilities, which a classifier lacks; omit it")
    console = Console() if Console().is_terminal else Console(width=_PIPED_WIDTH)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("context", overflow="fold")
    table.add_column("scored text", overflow="fold")
    for name in _FIGURES:
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column("notes", no_wrap=True)
    for scored, result in batch:
        for cells in _lines(scored.example, result):
            table.add_row(*map(Text, cells))  # as Text, so that [brackets] are not markup
    console.print(table)


def _lines(example: Example, result: Fields) -> Iterator[tuple[str, ...]]:
    if example.fault is not None:
        yield example.place, example.fault, "", "", "", "skipped"
        return
    context = _printable(example.context)
    context = context if len(context) <= _EXCERPT else "..." + context[3 - _EXCERPT :]
    scores, best = [result], None
    if example.kind == "preference":
        scores = [result["chosen"], result["rejected"]]
        best = scores[1] if result["margin"] < 0 else scores[0]
    elif example.kind == "choices":
        scores, best = list(filter(None, result["choices"])), result["choices"][result["best"]]
    for index, (score, target) in enumerate(zip(scores, example.targets, strict=True)):
        text, per_token = _printable(target), score["perplexity"]
        notes = {
            ("chosen", "rejected")[index > 0]: example.kind == "preference",
            "best": score is best,
            "greedy": score["is_greedy"] and score["num_tokens"],
            "truncated": score["truncated"],
        }
        yield (
            "" if index else context,
            text if len(text) <= _EXCERPT else text[: _EXCERPT - 3] + "...",
            f"{score['logprob']:.3f}",
            str(score["num_tokens"]),
            "" if per_token is None else format(per_token, ",.1f" if per_token < 1e6 else ".1e"),
            " ".join(note for note, holds in notes.items() if holds),
        )


def _printable(content: Content) -> str:
    """On one line, and with nothing that a terminal would obey."""
    if isinstance(content, Chat):
        content = " ".join(f"{each['role']}: {each.get('content')}" for each in content.messages)
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(content))
