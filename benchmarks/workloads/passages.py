"""Passages to embed, each with a query to rerank it by, from the user's documents."""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from logitpack.errors import InputError

_SUFFIXES = (".jsonl", ".md", ".txt")
_HEADING = re.compile(r"(#+) (.+)|((?:= ?)+)([^=]+)(?: ?=)+")  # Markdown's, or a wiki's
_QUERY_WORDS = 8


class Passage(NamedTuple):
    query: str
    text: str


def read_passages(path: Path, limit: int | None = None) -> list[Passage]:
    """Each distinct line of the documents is a passage, and the headings above it are its query.

    A document is a text file, or the `text` or `page` of a row of JSON Lines. With `limit`, the
    passages are a random sample, which is the same in every run.
    """
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.suffix in _SUFFIXES)
    distinct = {
        passage.text: passage
        for file in files
        for document in _documents(file)
        for passage in _split(document)
    }
    passages = list(distinct.values())
    if not passages:
        raise InputError(f"{path} holds no passages; name a text file with one on each line")
    if limit is None or limit >= len(passages):
        return passages
    return random.Random(0).sample(passages, limit)


def _documents(file: Path) -> Iterator[str]:
    try:
        content = file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8; name a text file or JSON Lines") from None
    if file.suffix != ".jsonl":
        yield content
        return
    for number, line in enumerate(content.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        document = row.get("text", row.get("page")) if isinstance(row, dict) else None
        if not isinstance(document, str):
            raise InputError(f'{file}: line {number} must be an object with a "text" or a "page"')
        yield document


def _split(document: str) -> Iterator[Passage]:
    """A passage under no heading has its first words as its query."""
    headings: list[str] = []
    for line in map(str.strip, document.splitlines()):
        if heading := _HEADING.fullmatch(line):
            marks, title = heading[1] or heading[3], heading[2] or heading[4]
            level = len(marks.replace(" ", ""))
            headings[level - 1 :] = [title.strip()]
        elif line:
            yield Passage(" ".join(headings or line.split()[:_QUERY_WORDS]), line)
