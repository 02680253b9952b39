"""Tables with a word on each row, as reading-time corpora are: which rows make one text."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from logitpack.errors import InputError
from logitpack.jobs.cells import content_in, shorten
from logitpack.jobs.rows import MAX_ROW_SIZE, Columns, Kind, Request, Row

WORD_REMEDY = "if each row is a word, pass --word-column, and --group-columns for several texts"

Group = tuple[str, ...]  # a row's cells in the group columns


@dataclass(frozen=True, slots=True)
class Word(Request):
    """A row that holds its whole text, so that its value does not depend on its batch."""

    group: Group | None = None  # None if the row is too damaged to tell
    text: tuple[str, ...] = ()  # The rows of a text share this tuple of its words.
    index: int = 0  # of this row's word in `text`


class SentenceColumns(Columns):
    """Columns of texts or regions. A table of words is recognised, in order to name its flag."""

    def match(self, header: Iterable[str]) -> dict[Kind, tuple[str, ...]]:
        names = tuple(header)
        words = {} if self.are_named else Columns(regions=("word",)).match(names)
        return super().match(names) or words

    def lacking(self, header: Iterable[str]) -> str:
        return f"{super().lacking(header)} or --region-columns; {WORD_REMEDY}"

    def request(self, row: Row) -> Request:
        if not self.are_named and "regions" in self.match(row.fields):
            raise InputError(f"{row.place}: {self.lacking(row.fields)}")
        return super().request(row)


class WordColumns(Columns):
    """`regions` names the column of words, and then the group columns."""

    def lacking(self, header: Iterable[str]) -> str:
        wanted, found = (", ".join(map(repr, names)) for names in (self.regions, header))
        return (
            f"expected the columns {wanted}, but found {shorten(found, 200) or 'none'}; "
            "name yours with --word-column and --group-columns"
        )

    def request(self, row: Row) -> Word:
        group: Group | None = None if self.regions[1:] else ()
        if row.fault is not None:
            return Word(row.place, row.fields, row.fault, group=group)
        try:
            name, *group_names = self.find(tuple(row.fields))["regions"]
            group = _group([row.fields[each] for each in group_names])
            word = _word(row.fields[name], name)
        except InputError as error:
            return Word(row.place, row.fields, error.reason, group=group)
        return Word(row.place, row.fields, kind="regions", targets=(word,), group=group)


def _group(cells: list[Any]) -> Group:
    """Tools differ in how they write a number, so 1, 1.0 and "1" are the same group."""
    cells = [int(each) if isinstance(each, float) and each.is_integer() else each for each in cells]
    group = tuple("" if each is None else str(each).strip() for each in cells)
    if group and not any(group):
        raise InputError("the cells of --group-columns are empty; fill them in on every row")
    return group


def _word(cell: Any, name: str) -> str:
    if type(cell) is int:
        return str(cell)
    if cell is None:
        raise InputError(
            f'{name!r} is null; write "" if there is no word, or restore the word if a tool took '
            'one such as "null" or "NA" for a missing value'
        )
    if not isinstance(cell, str):
        raise InputError(
            f"{name!r} holds {shorten(repr(cell))}, which does not say how the word was spelled; "
            "write it as text"
        )
    if "\n" in cell.strip():
        raise InputError(
            f"{name!r} holds several lines; give each word a row, or pass --no-quotes if quotes "
            "in this file are text"
        )
    content_in(cell, name)  # This refuses half a character.
    return cell


def with_texts(words: Iterable[Word], source_name: str) -> Iterator[Word]:
    """Each row in order, with its text or else a fault. Memory holds one text, and group names."""
    last_places: dict[Group, str] = {}
    group: Group | None = None
    gap: Word | None = None  # the bad row that the current text may lack
    follows_damage = False
    for key, rows in groupby(words, lambda word: word.group):
        if key is None:
            # These rows may belong to the text before them, or start the next one.
            for word in rows:
                gap = word
                yield word
            follows_damage = True
            continue
        if key != group and not follows_damage:
            gap = None
        text, size = list[Word](), 0
        for word in rows:
            if key != group and key in last_places:
                raise InputError(
                    f"{source_name}: {word.place}: the group {', '.join(map(repr, key))} already "
                    f"ended at {last_places[key]}; sort the rows by text and by word, or if this "
                    "is another text, add a column that tells them apart to --group-columns"
                )
            group, last_places[key] = key, word.place
            size += sum(map(len, word.targets)) + 1
            word = _checked(word, gap, size)
            if word.fault is None:
                text.append(word)
                continue
            yield from _as_text(text)
            yield word
            text, gap = [], gap or word
        yield from _as_text(text)
        follows_damage = False


def _checked(word: Word, gap: Word | None, size: int) -> Word:
    if word.fault is not None:
        return word
    if gap is not None:
        fault = f"{gap.place} was skipped, and this word's context may need it; mend that row"
    elif size > MAX_ROW_SIZE:
        fault = f"the text is over {MAX_ROW_SIZE:,} characters; split it with --group-columns"
    else:
        return word
    return replace(word, fault=fault, targets=())


def _as_text(words: list[Word]) -> Iterator[Word]:
    text = tuple(str(word.targets[0]) for word in words)
    return (replace(word, text=text, index=index) for index, word in enumerate(words))
