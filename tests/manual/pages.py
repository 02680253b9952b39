"""The pages of the manual, and their fenced blocks."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


@dataclass(frozen=True)
class Block:
    page: str
    line: int  # of the opening fence
    language: str
    code: str
    not_run: str | None  # the reason that a `<!-- not run: REASON -->` before it gives


def blocks(page):
    tokens = MarkdownIt().parse((ROOT / page).read_text())
    found = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "fence":
            mark = before and re.fullmatch(r"<!-- not run: (.+) -->", before.content.strip())
            reason = mark[1] if mark else None
            found.append(Block(page, token.map[0] + 1, token.info, token.content, reason))
    return found


def example(page, containing):
    """The code of the one block that has this text."""
    (code,) = (block.code for block in blocks(page) if containing in block.code)
    return code
