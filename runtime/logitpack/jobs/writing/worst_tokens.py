"""The page of a comparison: its totals, and the tokens where the two models differ most."""

from pathlib import Path
from typing import Any

from logitpack.jobs.differences import WorstToken
from logitpack.jobs.writing.html import decoded, save_page, shown

_STYLE = """\
body { max-width: 64rem }
.worst { width: 100%; margin-top: .5rem }
.worst th, .worst td { padding: .3rem .8rem .3rem 0; border-top: 1px solid #ddd }
.worst td { color: inherit; white-space: nowrap }
.worst td.text { text-align: left; white-space: pre-wrap; overflow-wrap: anywhere }
.worst td.choice { white-space: pre }
mark { background: #ffc599; print-color-adjust: exact }"""
_HEADINGS = ("KL", "Text", "p base", "p other", "Base's top", "Other's top", "Row")


def save_worst_tokens(
    path: Path,
    title: str,
    figures: list[tuple[str, str, str]],
    worst: list[WorstToken],
    tokenizer: Any,
) -> None:
    headings = "".join(f"<th>{each}</th>" for each in _HEADINGS)
    rows = "\n".join(_row(token, tokenizer) for token in sorted(worst, reverse=True))
    body = (
        f"<p>The {len(worst)} tokens with the highest KL. Each is marked in its context, with the "
        "probability that each model gave it, and each model's first choice in its place.</p>\n"
        f'<table class="worst">\n<tr>{headings}</tr>\n{rows}\n</table>'
    )
    save_page(path, title, figures, _STYLE, body)


def _row(token: WorstToken, tokenizer: Any) -> str:
    whole = decoded(tokenizer, [*token.before, token.token, *token.after])
    # A token may hold only part of a character. The mark then covers that whole character.
    start = len(decoded(tokenizer, token.before).rstrip("\ufffd"))
    stop = max(len(decoded(tokenizer, [*token.before, token.token]).rstrip("\ufffd")), start + 1)
    text = (
        f'<span class="context">{shown(whole[:start], breaks=False)}</span>'
        f"<mark>{shown(whole[start:stop], breaks=False)}</mark>"
        f'<span class="context">{shown(whole[stop:], breaks=False)}</span>'
    )
    probabilities = "".join(f"<td>{each:.3g}</td>" for each in token.probabilities)
    choices = "".join(
        f'<td class="choice">{shown(decoded(tokenizer, [each]), breaks=False)}</td>'
        for each in token.first_choices
    )
    return (
        f'<tr><td>{token.kl:.3g}</td><td class="text">{text}</td>'
        f"{probabilities}{choices}<td>{token.row}</td></tr>"
    )
