"""What a row of a file asks of the model: `Columns` parses each `Row` into an `Example`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Any, Literal, get_args

from logitpack.errors import InputError
from logitpack.text.cells import (
    EMPTY,
    alpaca_in,
    chat_or_content_in,
    choices_in,
    content_in,
    length,
    plain_name,
    refuse_padding,
    refuse_system,
    shorten,
    whole_chat,
)
from logitpack.text.chat import Chat, Content, parse_template_kwargs
from logitpack.text.pairs import is_glued, joined, split_preference

MAX_ROW_SIZE = 10_000_000  # It counts characters.
MAX_SKIPPED_SIZE = 20 * MAX_ROW_SIZE  # A larger row stops even a job that skips bad rows.
TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE:,} characters"
WORD_REMEDY = "if each row is a word, pass --word-column, and --group-columns for several texts"

# Choices beside one of these columns are more likely to lack a flag than to lack a context.
LIKELY_CONTEXTS = frozenset({"question", "prompt", "query", "input", "ctx", "instruction"})

Fields = dict[str, Any]
Kind = Literal["continuation", "choices", "text", "preference", "messages", "regions"]
Layouts = dict[str, tuple[str, ...]]  # These are the columns of each kind of row or data set.
Group = tuple[str, ...]  # These are a word's cells in the group columns.
# A row that fits any other layout is read as that, whatever else it holds.
FALLBACKS = ("preference", "messages", "conversations", "completion", "alpaca")

_LABELLED = ("context", "prompt", "messages", "text", "conversations")  # Labels may follow these.
_IDS = re.compile(r"\[\d+(, \d+)*\]")


@dataclass(frozen=True, slots=True)
class Row:
    """What a reader found at one place in a file."""

    place: str  # It is "line 7", or "row 7" where there are no lines.
    fields: Fields
    fault: str | None = None  # It says why the row could not be read.
    # Arrow's objects have null for the keys of other rows. A table has only text, so it spells a
    # chat as JSON. So does a table that is a job's output, and it spells token ids too.
    origin: Literal["json", "arrow", "table", "output"] = "json"
    values: Fields | None = None  # These are a workbook's own values; `fields` has their text.

    @property
    def is_table(self) -> bool:
        return self.origin in ("table", "output")


@dataclass(frozen=True, slots=True)
class Example:
    """A row and the texts that it wants scored. A row with a fault has none."""

    place: str
    fields: Fields
    fault: str | None = None
    kind: Kind = "text"
    context: Content = ""
    targets: tuple[Content, ...] = ()
    places: tuple[int, ...] = ()  # With a column per choice, these index the targets' columns.
    glued: str | None = None  # This is the text around a join that may run two words together.
    has_context_column: bool = False  # It is set for a continuation or choices, even if empty.
    is_pair: bool = False  # The context and each target are two texts, which are never joined.
    for_encoder: "Example | None" = None  # An encoder that classifies reads the row so instead.

    @property
    def complaint(self) -> str:
        return f"{self.place}: {self.fault}"

    @property
    def is_document(self) -> bool:
        """Whether its one target is scored by itself, with no context."""
        return self.kind in ("text", "messages", "regions")

    @property
    def ends_text(self) -> bool:
        """Whether a batch may end here. Only the words of a text depend on each other."""
        return True

    @property
    def size(self) -> int:
        """About how many characters it holds, with the context counted once per target."""
        return len(repr(self.fields)) + length(self.context) * max(len(self.targets) - 1, 0)


@dataclass(frozen=True)
class Columns:
    """The column names that the user gave. Each defaults to the name of its field here.

    A job's record stores these fields under their names, so the names must not change.
    """

    context: str | None = None
    continuation: str | None = None
    choices: tuple[str, ...] = ()  # There is one column of lists, or one column per choice.
    text: str | None = None
    messages: str | None = None
    preference: tuple[str, ...] = ()  # The chosen reply's column comes before the rejected one's.
    regions: tuple[str, ...] = ()  # There is one column for each part of a sentence.
    labels: tuple[str, ...] = ()  # These are not columns: they are the choices of every row.
    documents_only: bool = False  # The job has no use for a context.
    images: bool = False  # The text column holds the paths of images.
    join: str | None = None  # It goes between a context of text and each target of text.
    template_kwargs: str | None = None  # This JSON gives the keys that a chat's row does not set.

    def __post_init__(self) -> None:
        parse_template_kwargs(self.template_kwargs)
        alone = self.text is not None or self.messages or self.regions
        if len(self._named) > 1 or (alone and self.context is not None):
            raise InputError(
                "name the columns for one kind of row: a context and a continuation, a context "
                "and choices, a chosen and a rejected reply, messages, regions or a text"
            )
        if self.labels and self._named not in ([], ["text"], ["messages"]):
            raise InputError("--labels are the choices of every row; name only --context-column")

    @property
    def _named(self) -> list[Kind]:
        return [kind for kind in get_args(Kind) if getattr(self, kind) not in (None, ())]

    @property
    def are_named(self) -> bool:
        return self.context is not None or bool(self._named)

    @property
    def wanted(self) -> Layouts:
        """The columns of each kind of row that may occur, the context first."""
        context = self.context or "context"
        if self.labels:
            return {"choices": (self.text or self.messages or context,)}
        if self.regions:
            return {"regions": self.regions}
        kinds: Layouts = {
            "continuation": (context, self.continuation or "continuation"),
            "choices": (context, *(self.choices or ["choices"])),
            "text": (self.text or "text",),
            "preference": (self.context or "prompt", *(self.preference or ["chosen", "rejected"])),
            "messages": (self.messages or "messages",),
            "conversations": ("conversations",),
            "completion": (self.context or "prompt", "completion"),
            "alpaca": ("instruction", "output"),
        }
        if self.context is not None:
            del kinds["text"], kinds["messages"], kinds["conversations"], kinds["alpaca"]
        if self.documents_only:
            del kinds["continuation"], kinds["choices"], kinds["preference"], kinds["completion"]
        return {kind: kinds[kind] for kind in self._named if kind in kinds} or kinds

    def match(self, header: Iterable[str]) -> Layouts:
        """The kinds of row for which `header` has all the columns."""
        found = set(map(plain_name, header))
        wanted = self.wanted
        if self.labels and not self.are_named:
            wanted = {"choices": (next((n for n in _LABELLED if n in found), "context"),)}
        kinds = {
            kind: names for kind, names in wanted.items() if found >= set(map(plain_name, names))
        }
        if self.context is not None or self.labels:
            return kinds
        # Choices need no context, and replies may hold their own prompt.
        if "choices" in wanted and set(kinds) <= set(FALLBACKS):
            choices = wanted["choices"][1:]
            may_lack_context = self.choices or not found & LIKELY_CONTEXTS
            if found >= set(map(plain_name, choices)) and may_lack_context:
                kinds["choices"] = choices
        if "preference" in wanted and found >= set(map(plain_name, wanted["preference"][1:])):
            kinds.setdefault("preference", wanted["preference"][1:])
        return kinds

    def has_context(self, header: Iterable[str]) -> bool:
        return bool(self.labels) or plain_name(self.context or "context") in map(plain_name, header)

    def lacking(self, header: Iterable[str]) -> str:
        """Say that `header` does not fit, and what to do."""
        usual = [names for kind, names in self.wanted.items() if kind in get_args(Kind)]
        wanted = ", or ".join(" and ".join(map(repr, names)) for names in usual)
        found = shorten(", ".join(map(repr, header)), 200) or "none"
        flags = "--context-column, --continuation-column, --choices-column or --text-column"
        if self.labels or self.documents_only:
            flags = "--context-column" if self.labels else "--text-column"
        return f"expected the columns {wanted}, but found {found}; name yours with {flags}"

    def find(self, header: tuple[str, ...]) -> Layouts:
        """The kinds of row that `header` allows, with their columns as it spells them."""
        return _find(self, header)

    def parse(self, row: Row) -> Example:
        if row.fault is not None:
            return Example(row.place, row.fields, row.fault)
        try:
            layouts = self.find(tuple(row.fields))
            layout = "choices" if self.labels else _choose_layout(layouts, row)
            example = self._interpret(row, layout, layouts[layout])
            example = self._with_join(self._with_chat_columns(example, row, layout))
        except InputError as error:
            return Example(row.place, row.fields, error.reason)
        return within_limit(example)

    def _with_chat_columns(self, example: Example, row: Row, layout: str) -> Example:
        """The row's `system`, `tools` and `chat_template_kwargs` go with its chat."""
        context, targets = example.context, example.targets
        first = targets[0] if example.is_document else context
        if not isinstance(first, Chat):
            if self.labels or layout in ("preference", "completion"):
                refuse_system(row.fields, str(context))
            return example
        first = whole_chat(first, row.fields, parse_template_kwargs(self.template_kwargs))
        for each in (first, *targets):
            if row.origin == "arrow" and isinstance(each, Chat):
                refuse_padding(each)
        if example.is_document:
            return replace(example, targets=(first,))
        return replace(example, context=first)

    def _with_join(self, example: Example) -> Example:
        """Without a join, labels are spaced as a set, and preference rows are read as TRL does."""
        context, targets = example.context, example.targets
        texts = [target for target in targets if isinstance(target, str)]
        if example.is_document or not texts:
            return example
        if self.join is None:
            if self.labels or example.kind == "preference" or not isinstance(context, str):
                return example
            glued = next((text for text in texts if is_glued(context, text)), None)
            return replace(example, glued=context[-20:] + glued[:20]) if glued else example
        if len(texts) < len(targets):
            raise InputError("--join cannot go before ids; give all the choices as text")
        if example.kind == "preference" and not self._has_prompt(example):
            return example
        context, texts = joined(context, texts, self.join)
        # `choose` adds the join to labels itself.
        return example if self.labels else replace(example, context=context, targets=tuple(texts))

    def _has_prompt(self, example: Example) -> bool:
        """Whether a preference row's prompt has a cell of its own, and was not cut from a reply."""
        names = self.find(tuple(example.fields))["preference"]
        return len(names) == 3 and example.fields[names[0]] not in EMPTY

    def _interpret(self, row: Row, layout: str, names: tuple[str, ...]) -> Example:
        place, fields = row.place, row.fields
        first, last = names[0], names[-1]
        if self.labels:
            prompt = _cell(row, first, often_chat=True)
            return Example(place, fields, kind="choices", context=prompt, targets=self.labels)
        if layout == "choices":
            return self._interpret_choices(row, names)
        if layout == "preference":
            return _interpret_preference(row, names)
        if layout == "regions":
            regions = [content_in("" if fields[n] is None else fields[n], n) for n in names]
            return Example(place, fields, kind="regions", targets=(regions,))
        if layout == "alpaca":
            return Example(place, fields, kind="messages", targets=(alpaca_in(fields),))
        content = _cell(row, first, often_chat=layout in FALLBACKS)
        if layout in ("messages", "conversations"):
            if not isinstance(content, Chat):
                raise InputError(f"{first!r} must hold a list of messages, not {content!r:.40}")
            return Example(place, fields, kind="messages", targets=(content,))
        if layout == "text":
            if self.text is None and not self.documents_only and _context_is_filled(fields):
                raise InputError(
                    f"the row has a context and {first!r}; pass --continuation-column {first} to "
                    f"score that after the context, or --text-column {first} to score it alone"
                )
            return Example(place, fields, targets=(content,))
        is_chat = layout == "completion" and isinstance(content, Chat)
        if not (target := _cell(row, last, often_chat=is_chat)):
            raise InputError(f"{last!r} is empty")
        if is_chat and isinstance(content, Chat) and isinstance(target, Chat) and len(target) > 1:
            unscored = replace(content, messages=[m | {"weight": 0} for m in content.messages])
            return Example(place, fields, kind="messages", targets=(unscored + target,))
        return Example(
            place, fields, None, "continuation", content, (target,), has_context_column=True
        )

    def _interpret_choices(self, row: Row, names: tuple[str, ...]) -> Example:
        fields = row.fields
        context: Content = ""
        if has_context := len(names) > max(len(self.choices), 1):
            context, names = _cell(row, names[0]), names[1:]
        places: tuple[int, ...] = ()
        if len(names) == 1:
            targets = choices_in(fields[names[0]], names[0])
        else:
            places = tuple(i for i, name in enumerate(names) if fields[name] not in EMPTY)
            targets = tuple(_cell(row, names[i]) for i in places)
        if not targets or not all(targets):
            raise InputError("a choice is empty" if targets else "every choice is empty")
        return Example(
            row.place,
            fields,
            None,
            "choices",
            context,
            targets,
            places,
            has_context_column=has_context,
        )


def within_limit(example: Example) -> Example:
    return example if example.size <= MAX_ROW_SIZE else Example(example.place, {}, TOO_LARGE)


def _cell(row: Row, name: str, often_chat: bool = False) -> Content:
    """Text may spell a chat in a table, and in a column that often holds chats."""
    value = row.fields[name]
    parse = chat_or_content_in if often_chat or row.is_table else content_in
    content = parse(value, name)
    is_new_chat = isinstance(content, Chat) and not often_chat
    if row.origin == "output" and (is_new_chat or _IDS.fullmatch(value)):
        raise InputError(f"{name!r} may be text, or token ids or a chat; score the original file")
    return content


def _interpret_preference(row: Row, names: tuple[str, ...]) -> Example:
    fields = row.fields
    chosen, rejected = (_cell(row, name, often_chat=True) for name in names[-2:])
    prompt = None
    if len(names) == 3 and fields[names[0]] not in EMPTY:
        prompt = _cell(row, names[0], often_chat=True)
    elif isinstance(chosen, Chat) and len(chosen) == 1 and fields.get("conversations"):
        prompt = _cell(row, "conversations", often_chat=True)  # ShareGPT's pairs have this.
    context, *replies = split_preference(prompt, chosen, rejected)
    if not context and (len(names) == 2 or fields[names[0]] is None):
        raise InputError(
            "the replies start differently, so the row has no prompt; name its column with "
            '--context-column, or give an empty "prompt" to score each reply by itself'
        )
    if len(names) == 2 and not isinstance(context, Chat):
        for name, value in fields.items():
            is_likely = plain_name(name) in LIKELY_CONTEXTS | {"context"} and value not in EMPTY
            if is_likely and str(value).strip() not in str(chosen):
                raise InputError(f"{name!r} looks like the prompt; pass --context-column {name}")
    return Example(row.place, fields, None, "preference", context, tuple(replies))


@lru_cache(maxsize=64)
def _find(columns: Columns, header: tuple[str, ...]) -> Layouts:
    if not (kinds := columns.match(header)):
        raise InputError(columns.lacking(header))
    return {kind: tuple(spelling(name, header) for name in kinds[kind]) for kind in kinds}


def spelling(name: str, header: tuple[str, ...]) -> str:
    matches = [own for own in header if plain_name(own) == plain_name(name)]
    if len(matches) > 1 and name not in header:
        raise InputError(f"{matches[0]!r} and {matches[1]!r} could both be {name!r}; rename one")
    return name if name in header else matches[0]


def _context_is_filled(fields: Fields) -> bool:
    return any(value and plain_name(name) == "context" for name, value in fields.items())


def _choose_layout(kinds: Layouts, row: Row) -> str:
    """In a table of mixed rows, the columns that a row does not use are null or empty."""
    fields = row.fields
    filled = [kind for kind, names in kinds.items() if fields[names[-1]] not in (None, "")]
    fallbacks = [kind for kind in FALLBACKS if kind in filled]
    filled = [kind for kind in filled if kind not in fallbacks]
    if len(filled) > 1:
        one, other = filled[:2]
        raise InputError(
            f"the row has both {kinds[one][-1]!r} and {kinds[other][-1]!r}; "
            f"say which to score with --{one}-column or --{other}-column"
        )
    if filled:
        return filled[0]
    is_text = "text" in kinds and not _context_is_filled(fields)
    is_empty_document = is_text and fields[kinds["text"][0]] == "" and not row.is_table
    if fallbacks and not is_empty_document:
        return fallbacks[0]
    return "text" if is_text else next(iter(kinds))


@dataclass(frozen=True, slots=True)
class Word(Example):
    """A row that is one word. It holds its whole text, so that no batch changes its surprisal."""

    group: Group | None = None  # It is None if the row is too damaged to tell.
    text: tuple[str, ...] = ()  # The rows of a text share this tuple of its words.
    index: int = 0  # This row's word is `text[index]`.

    @property
    def ends_text(self) -> bool:
        return self.index + 1 >= len(self.text)


class SentenceColumns(Columns):
    """Columns of texts or regions. A table of words is recognised, in order to name its flag."""

    def match(self, header: Iterable[str]) -> Layouts:
        names = tuple(header)
        words = {} if self.are_named else Columns(regions=("word",)).match(names)
        return super().match(names) or words

    def lacking(self, header: Iterable[str]) -> str:
        return f"{super().lacking(header)} or --region-columns; {WORD_REMEDY}"

    def parse(self, row: Row) -> Example:
        if not self.are_named and "regions" in self.match(row.fields):
            raise InputError(f"{row.place}: {self.lacking(row.fields)}")
        return super().parse(row)


class WordColumns(Columns):
    """`regions` names the column of words, and then the group columns."""

    def lacking(self, header: Iterable[str]) -> str:
        wanted, found = (", ".join(map(repr, names)) for names in (self.regions, header))
        return (
            f"expected the columns {wanted}, but found {shorten(found, 200) or 'none'}; "
            "name yours with --word-column and --group-columns"
        )

    def parse(self, row: Row) -> Word:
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
    if not isinstance(cell, str | InputError):
        raise InputError(
            f"{name!r} holds {shorten(repr(cell))}, which does not say how the word was spelled; "
            "write it as text"
        )
    word = str(content_in(cell, name))
    if "\n" in word.strip():
        raise InputError(
            f"{name!r} holds several lines; give each word a row, or pass --no-quotes if quotes "
            "in this file are text"
        )
    return word


def with_texts(words: Iterable[Word], source_name: str) -> Iterator[Word]:
    """Each row in order, with its text or else a fault. Memory holds one text, and group names."""
    last_places: dict[Group, str] = {}
    group: Group | None = None
    gap: Word | None = None  # This is a bad row that the current text may lack.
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
            word = _with_context_fault(word, gap, size)
            if word.fault is None:
                text.append(word)
                continue
            yield from _as_text(text)
            yield word
            text, gap = [], gap or word
        yield from _as_text(text)
        follows_damage = False


def _with_context_fault(word: Word, gap: Word | None, size: int) -> Word:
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
