"""The self-contained HTML pages of `perplexity` and `compare`, in which users' text stays text."""

import math
import re
from collections.abc import Iterator
from typing import Any

import jinja2

from logitpack.jobs.tasks import Scored
from logitpack.jobs.totals import WorstToken

Figures = list[tuple[str, str, str]]  # Each is a label, a value and its definition.

_MAX_TOKENS = 100_000  # Browsers grow slow beyond this many elements.
_LOOK_BACK = 4  # This many tokens are enough to hold a whole character.
_LONGEST_RUN = 32  # Text that really holds U+FFFD gets at most this many tokens in one span.
# This splits text at line breaks and control characters, which have no shape to shade.
_UNSEEN = re.compile(r"([\x00-\x08\x0a-\x1f\x7f-\x9f])")

_LAYOUT = """\
<!DOCTYPE html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{{ title }}</title>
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
{% block style %}{% endblock %}
</style>
<h1>{{ title }}</h1>
<table>
{% for label, value, definition in figures %}
<tr><th>{{ label }}</th><td>{{ value }}</td><td>{{ definition }}</td></tr>
{% endfor %}
</table>
{% block body %}{% endblock %}
"""
# A browser would drop a bare carriage return, so it is written as a reference.
_TEXT = r"""{% macro shown(text, breaks=false) %}
  {%- for piece in split_unseen(text) %}
    {%- if loop.index is odd %}{{ piece }}
    {%- elif piece == "\r" %}&#13;
    {%- elif piece == "\n" %}<i data-mark="↵"></i>{{ piece if breaks }}
    {%- else %}<i data-mark="\x{{ '%02x' % ord(piece) }}"></i>
    {%- endif %}
  {%- endfor %}
{%- endmacro %}
"""
_SHADED_TOKENS = """\
{% extends "layout" %}
{% from "text" import shown %}
{% set darkest = 16 %}
{% block style %}
.legend span { display: inline-block; min-width: 2.6em; text-align: center }
.text span[title] { box-shadow: inset 1px 0 #fff }
.text span[title]:hover { outline: 1px solid }
span { print-color-adjust: exact }
{% for bits in range(darkest + 1) %}
.s{{ bits }} { background: rgba(255, 106, 0, {{ "%.2f" % (0.85 * bits / darkest) }}) }
{% endfor %}
{% endblock %}
{% block body %}
<p class="legend">Surprisal in bits: {% for bits in range(0, darkest + 1, 2) -%}
<span class="s{{ bits }}">{{ bits }}{{ "+" if bits == darkest }}</span>
{%- endfor %}<br>
The darker its shade, the less a token was expected. Point at one for its value.</p>
{% for place, context, spans in rows %}
{# "line 1" would mislead above a whole document. #}
{% if rows | length > 1 %}
<h2>{{ place }}</h2>
{% endif %}
<p class="text">
  {%- if context %}<span class="context">{{ shown(context, breaks=true) }}</span>{% endif %}
  {%- for text, bits, count in spans -%}
    <span class="s{{ "%.0f" % bits if bits < darkest else darkest }}" title="
      {{- "%.2f" % bits }} bits{{ " in %d tokens" % count if count > 1 }}">
      {{- text if text.isprintable() else shown(text, breaks=true) }}</span>
  {%- endfor -%}
</p>
{% endfor %}
{% if is_cut %}
<p>The page stops at {{ "{:,}".format(limit) }} tokens. The totals cover all the text.</p>
{% endif %}
{% endblock %}
"""
_WORST_TOKENS = """\
{% extends "layout" %}
{% from "text" import shown %}
{% block style %}
body { max-width: 64rem }
.worst { width: 100%; margin-top: .5rem }
.worst th, .worst td { padding: .3rem .8rem .3rem 0; border-top: 1px solid #ddd }
.worst td { color: inherit; white-space: nowrap }
.worst td.text { text-align: left; white-space: pre-wrap; overflow-wrap: anywhere }
.worst td.choice { white-space: pre }
mark { background: #ffc599; print-color-adjust: exact }
{% endblock %}
{% block body %}
<p>The {{ rows | length }} tokens with the highest KL. Each is marked in its context, with the
probability that each model gave it, and each model's first choice in its place.</p>
<table class="worst">
<tr><th>KL</th><th>Text</th><th>p base</th><th>p other</th><th>Base's top</th><th>Other's top</th>
<th>Row</th></tr>
{% for token, (before, marked, after), choices in rows %}
<tr><td>{{ "%.3g" % token.kl }}</td>
<td class="text"><span class="context">{{ shown(before) }}</span><mark>{{ shown(marked) -}}
</mark><span class="context">{{ shown(after) }}</span></td>
{% for probability in token.probabilities %}<td>{{ "%.3g" % probability }}</td>{% endfor %}
{% for choice in choices %}<td class="choice">{{ shown(choice) }}</td>{% endfor %}
<td>{{ token.row }}</td></tr>
{% endfor %}
</table>
{% endblock %}
"""


class PerplexityPage:
    """The first tokens of a corpus, each shaded by its surprisal."""

    def __init__(self) -> None:
        # A row has its place, its context, and the text, bits and number of tokens of each span.
        self._rows: list[tuple[str, str, list[tuple[str, float, int]]]] = []
        self._room = _MAX_TOKENS
        self._is_cut = False

    def add(self, batch: list[tuple[Scored, Any]], model: Any) -> None:
        for scored, _ in batch:
            if scored.scores and not self._is_cut:
                self._add_row(scored, model.tokenizer)

    def render(self, title: str, figures: Figures) -> bytes:
        values = {"rows": self._rows, "is_cut": self._is_cut, "limit": _MAX_TOKENS}
        return _render(_SHADED_TOKENS, title=title, figures=figures, **values)

    def _add_row(self, scored: Scored, tokenizer: Any) -> None:
        [score] = scored.scores
        context = [] if scored.example.is_document else score.context_ids.tolist()
        ids = score.token_ids[: max(self._room - len(context), 0)].tolist()
        self._is_cut = len(ids) < len(score.token_ids)
        if not ids:
            return
        self._room -= len(context) + len(ids)
        bits = (score.token_logprobs[: len(ids)] / -math.log(2)).tolist()
        spans = [
            (text, abs(sum(bits[start:end])), end - start)
            for text, start, end in _spans(tokenizer, context[-_LOOK_BACK:], ids)
        ]
        self._rows.append((scored.example.place, _decoded(tokenizer, context), spans))


def _spans(tokenizer: Any, before: list[int], ids: list[int]) -> Iterator[tuple[str, int, int]]:
    """The text of each token, with its range. Tokens that share a character come as one.

    A token is decoded after the span before it, since some tokenizers drop a first space.
    """
    start = 0
    for end in range(1, len(ids) + 1):
        text = _decoded(tokenizer, before + ids[start:end])
        unfinished = text.endswith("\ufffd") and end - start < _LONGEST_RUN
        if not unfinished or end == len(ids):
            yield text[len(_decoded(tokenizer, before)) :], start, end
            before, start = ids[start:end], end


def comparison_page(title: str, figures: Figures, worst: list[WorstToken], tokenizer: Any) -> bytes:
    """The totals of a comparison, and the tokens where the two models differ most."""
    rows = []
    for token in sorted(worst, reverse=True):
        whole = _decoded(tokenizer, [*token.before, token.token, *token.after])
        # A token may hold only part of a character. The mark then covers that whole character.
        start = len(_decoded(tokenizer, token.before).rstrip("\ufffd"))
        stop = len(_decoded(tokenizer, [*token.before, token.token]).rstrip("\ufffd"))
        stop = max(stop, start + 1)
        choices = [_decoded(tokenizer, [each]) for each in token.first_choices]
        rows.append((token, (whole[:start], whole[start:stop], whole[stop:]), choices))
    return _render(_WORST_TOKENS, title=title, figures=figures, rows=rows)


def _render(template: str, **values: Any) -> bytes:
    loader = jinja2.DictLoader({"layout": _LAYOUT, "text": _TEXT})
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.globals.update(split_unseen=_UNSEEN.split, ord=ord)
    return environment.from_string(template).render(values).encode(errors="replace")


def _decoded(tokenizer: Any, ids: list[int]) -> str:
    if tokenizer is None:
        return "".join(f"{id} " for id in ids)
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
