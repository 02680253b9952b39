"""What the HTML pages share: one self-contained file, in which users' text stays text."""

import html
import re
from pathlib import Path
from string import Template
from typing import Any

from logitpack.jobs.writing.files import replacing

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


def save_page(
    path: Path, title: str, figures: list[tuple[str, str, str]], style: str, body: str
) -> None:
    rows = "\n".join(
        f"<tr><th>{label}</th><td>{value}</td><td>{definition}</td></tr>"
        for label, value, definition in figures
    )
    page = _PAGE.substitute(title=_escape(title), figures=rows, style=style, body=body)
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))


def decoded(tokenizer: Any, ids: list[int]) -> str:
    if tokenizer is None:
        return "".join(f"{id} " for id in ids)
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def shown(text: str, breaks: bool = True) -> str:
    """Line breaks and control characters get a mark, so that there is something to shade."""
    marked = _UNSEEN.sub(_mark, _escape(text))
    return marked if breaks else marked.replace("\n", "")


def _mark(match: re.Match[str]) -> str:
    if match[0] == "\n":
        return '<i data-mark="\u21b5"></i>\n'
    return f'<i data-mark="\\x{ord(match[0]):02x}"></i>'


def _escape(text: str) -> str:
    return html.escape(text, quote=False).replace("\r", "&#13;")  # a parser drops a bare \r
