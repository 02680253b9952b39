"""Turns what callers pass (text, chats or ids) into checked ids."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from logitpack.arguments import each_request
from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.text import template
from logitpack.text.chat import Chat, check_reply, is_chat, parse_chat
from logitpack.text.offsets import (
    CHUNK_CHARS,
    Chunker,
    Continuation,
    LazyOffsets,
    Offsets,
    Tail,
    after_ids,
    common_prefix,
    decoded_tail,
    enough_chars,
    split,
)
from logitpack.text.pairs import Preference, WholePrompt
from logitpack.text.tokenizer import Tokenizer
from logitpack.text.turns import assistant_tokens, find_turns

# Checks what callers pass, and reduces it to text or ids. Nothing is tokenised here.


class Text(NamedTuple):
    text: str
    is_chat: bool = False  # The text is a rendered chat.


@dataclass(eq=False, slots=True)
class Context:
    """A context of one or more pairs. Equal contexts are the same object."""

    source: Text | Ids
    may_be_cut: bool = True


class ContinuationText(NamedTuple):
    """The text after a context. The caller wrote `length` characters of it, from `origin` on."""

    text: str
    origin: int
    length: int
    # The text is tokenised with its context. If a token spans the join, "text" is tokenised apart,
    # and "joint" text takes that token. "generated" text always follows the context's own ids.
    kind: Literal["text", "joint", "generated"] = "text"


def checked_ids(given: Any, vocab: int, name: str) -> Ids:
    if isinstance(given, Mapping):
        raise InputError(f"{name} is a dict with no 'messages'; give text, a chat or token ids")
    try:
        array = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)
    except (RuntimeError, TypeError, ValueError):
        array = np.asarray(None)
    has_flags = isinstance(given, list | tuple) and bool in map(type, given)
    if array.ndim != 1 or has_flags or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{name} must be text or a flat list of token ids, not {given!r:.60}")
    if array.size and array.astype(np.uint64).max() >= vocab:  # Negative ids wrap around.
        stray = array[(array < 0) | (array >= vocab)][0]
        raise InputError(
            f"{name} has token id {stray}, but this model's ids are 0 to {vocab - 1}; "
            "use the model's own tokenizer"
        )
    return array.astype(np.int32)


def required(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InputError("this model has no tokenizer; pass ids, or load it with tokenizer=")
    return tokenizer


def empty_continuation() -> InputError:
    return InputError("the continuation has no tokens, so there is nothing to score; give it some")


class Reader:
    """Reads the items of one call, which the caller keeps alive, and each context only once."""

    def __init__(self, check_ids: Callable[[Any, str], Ids], tokenizer: Tokenizer | None) -> None:
        self._check_ids, self._tokenizer = check_ids, tokenizer
        self._by_item: dict[tuple[str | int, bool], tuple[Context, str]] = {}
        self._by_text: dict[tuple[Text, bool], Context] = {}

    def parse(self, item: Any, name: str = "it") -> str | Chat | Ids:
        """Every input is one of these three."""
        if isinstance(item, str):
            return self._checked(item)
        return parse_chat(item) if is_chat(item) else self._check_ids(item, name)

    def read(self, item: Any, name: str = "it", prompt: bool = True) -> Text | Ids:
        parsed = self.parse(item, name)
        if isinstance(parsed, Chat):
            return Text(self.render(parsed, prompt), is_chat=True)
        return Text(parsed) if isinstance(parsed, str) else parsed

    def render(self, chat: Chat, prompt: bool, as_document: bool = False) -> str:
        """A chat of which the template drops a part is refused.

        A document has the tokens that TRL would train on, even if those lack the use of tools.
        """
        tokenizer = required(self._tokenizer)
        text = template.render(tokenizer, chat, prompt=prompt)
        template.check_instructions(tokenizer, chat)
        if dropped := template.dropped_tool_use(tokenizer, chat, text, prompt):
            if not as_document:
                raise InputError(dropped)
            warnings.warn(dropped, stacklevel=1)
        return self._checked(text)

    def read_preference(self, item: Preference) -> list[str]:
        """The prompt by itself, with the reply, and with the other reply."""
        wholes = item.prompt + item.reply, item.prompt + item.other
        if isinstance(item.prompt, str):
            return [item.prompt, *wholes]
        is_steady = not template.reads_clock(required(self._tokenizer), item.prompt)
        for _ in range(3):  # If the clock ticks in between, the three would part at the date.
            texts = [self.render(item.prompt, True), *(self.render(each, False) for each in wholes)]
            if is_steady or self.render(item.prompt, True) == texts[0]:
                return texts
        raise template.unclear(None)

    def read_pair(self, item: Any) -> tuple[Context, ContinuationText | Ids]:
        if not isinstance(item, tuple | list) or len(item) != 2 or all(map(_is_message, item)):
            raise InputError(
                f"expected a list of (context, continuation) pairs, but got {item!r:.60}"
            )
        given, continuation = item
        if is_chat(continuation):
            return self._turn(given, parse_chat(continuation))
        context, space = self._context(given, strip=isinstance(continuation, str))
        rest = self.read(continuation, "the continuation")
        if not len(rest.text if isinstance(rest, Text) else rest):
            raise empty_continuation()
        if not isinstance(rest, Text):
            return context, rest
        own = ContinuationText(space + rest.text, len(space), len(rest.text))
        if is_chat(given):
            return context, own._replace(kind="generated")
        # A prompt may end in one token such as ":\n", which is then the same before every label.
        is_joint = isinstance(given, WholePrompt) and bool(space)
        return context, own._replace(kind="joint") if is_joint else own

    def _context(self, given: Any, strip: bool) -> tuple[Context, str]:
        """White space belongs to the word after it, so `strip` takes it off the end of text."""
        strip = strip and isinstance(given, str | WholePrompt)
        key = given if isinstance(given, str) else id(given), strip
        if key not in self._by_item:
            may_be_cut = not (is_chat(given) or isinstance(given, WholePrompt))
            if not isinstance(given, WholePrompt):
                source = self.read(given, "the context")
            elif is_chat(given.given):
                source = Text(self._before_reply(parse_chat(given.given)), is_chat=True)
            else:
                source = self.read(given.given, "the prompt")
            if isinstance(source, Text):
                text = source.text.rstrip() if strip else source.text
                context = self._shared(Text(text, source.is_chat), may_be_cut)
                self._by_item[key] = context, source.text[len(text) :]
            else:
                self._by_item[key] = Context(source, may_be_cut), ""
        return self._by_item[key]

    def _before_reply(self, chat: Chat) -> str:
        """The text up to the content of the assistant's next turn, so past any empty reasoning."""
        content = template.placeholder(0)
        text = self.render(chat + Chat([{"role": "assistant", "content": content}]), prompt=False)
        if content not in text:
            raise template.unclear(len(chat))
        return text.rpartition(content)[0]

    def _turn(self, given: Any, reply: Chat) -> tuple[Context, ContinuationText]:
        if not is_chat(given):
            raise InputError("a reply of messages needs a chat as its context; give it as text")
        check_reply(reply)
        whole = parse_chat(given) + reply
        text = self.render(whole, prompt=False)
        turn = find_turns(required(self._tokenizer), whole, text)[-1]
        context = self._shared(Text(text[: turn.start], is_chat=True), may_be_cut=False)
        rest = text[turn.start : turn.stop]
        return context, ContinuationText(rest, turn.origin - turn.start, turn.length, "joint")

    def _shared(self, source: Text, may_be_cut: bool) -> Context:
        return self._by_text.setdefault((source, may_be_cut), Context(source, may_be_cut))

    def _checked(self, text: str) -> str:
        required(self._tokenizer)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text has half of a surrogate pair at character {error.start}; "
                "decode its source as what it is, or remove that character"
            ) from None
        return text


def _is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and not is_chat(item)


# Turns what callers pass (text, chats or ids) into checked ids.


_Messages = Sequence[Mapping[str, Any]]
Input = (
    str
    | _Messages
    | Mapping[str, Any]
    | Chat
    | Sequence[int]
    | NDArray[np.integer[Any]]
    | torch.Tensor
)
_NO_TAIL = Tail("", [], 0, is_whole=True)


@dataclass(frozen=True, slots=True)
class Pair:
    context: Ids  # Pairs with an equal context share this array.
    continuation: Ids
    offsets: Offsets | None  # None if the continuation was given as ids.
    may_be_cut: bool  # A chat, or the prompt of labels, would lose its instruction.


@dataclass(frozen=True, slots=True)
class Document:
    context: Ids  # The one token before `ids`: the start token, or a chat's own first token.
    ids: Ids
    offsets: Offsets | None  # Of the scored tokens. None if the document was given as ids.
    scored: NDArray[np.bool_] | None = None  # For a chat, which of `ids` are the assistant's.


@dataclass(frozen=True)
class Inputs:
    """Text far over `max_length` is refused or cut here, so that it is never tokenised whole.

    The caller applies its exact limit to the ids. A context of text keeps its last
    `max_length + 1` tokens: one more than any caller keeps, so the caller sees that it truncates.
    """

    vocab: int
    tokenizer: Tokenizer | None
    start_id: int | None  # This stands for an empty context: a BOS, or else an EOS.
    max_length: int
    media_ids: frozenset[int] = frozenset()  # The tokens that stand for an image or a sound.

    def ids(self, given: Any, name: str = "it") -> Ids:
        ids = checked_ids(given, self.vocab, name)
        if self.media_ids and (found := self.media_ids.intersection(ids.tolist())):
            raise InputError(
                f"{name} has token id {min(found)}, which stands for an image, a video or a sound, "
                "and only this model's text half is loaded; remove that token"
            )
        return ids

    def start(self) -> Ids:
        if self.start_id is None or not 0 <= self.start_id < self.vocab:
            raise InputError("this model has no BOS or EOS to start from; give a context")
        return np.array([self.start_id], np.int32)

    def prompts(
        self, items: list[Any], truncate: bool = True, allow_empty: bool = False
    ) -> list[Ids]:
        """Text gets its special tokens, and a chat opens the assistant's turn."""
        sequences = self._sequences(items, truncate)
        return sequences if allow_empty else each_request(self._or_start, sequences)

    def finished_texts(self, items: list[Any], add_eos: bool, truncate: bool = False) -> list[Ids]:
        """Finished texts and chats, which are never empty. No reply is opened after a chat.

        With `add_eos`, text also gets the tokens that the tokenizer puts after it, such as an EOS.
        """
        items = self._with_preference_ids(items, join=True)
        sequences = self._sequences(items, truncate, prompt=False)
        if add_eos and self.tokenizer and self.tokenizer.own_closing:
            closing = self._array(self.tokenizer.own_closing)
            pairs = zip(items, sequences, strict=True)
            sequences = [np.append(ids, closing) if isinstance(i, str) else ids for i, ids in pairs]
        return each_request(self._or_start, sequences)

    def documents(self, items: list[Any]) -> list[Document]:
        reader = Reader(self.ids, self.tokenizer)

        def read(item: Any) -> tuple[str | Chat | Ids, str | None]:
            source = reader.parse(item)
            if isinstance(source, Chat):
                return source, reader.render(source, prompt=False, as_document=True)
            return source, source if isinstance(source, str) else None

        sources = each_request(read, items)
        encoded = self._encode([text for _, text in sources if text is not None], False)

        def document(source: str | Chat | Ids) -> Document:
            if not isinstance(source, str | Chat):
                return Document(self.start(), source, None)
            text, ids = next(encoded)
            array, tokenizer = self._array(ids), required(self.tokenizer)
            if isinstance(source, Chat):
                scored, spans = assistant_tokens(tokenizer, source, text, ids)
                if not ids or scored[0]:
                    return Document(self.start(), array, partial(np.array, spans), scored)
                return Document(array[:1], array[1:], partial(np.array, spans), scored[1:])
            if ids[:1] == [self.start_id]:  # The start token comes first anyway.
                array = array[1:]
            offsets = LazyOffsets(tokenizer, "", text, len(array), 0, len(text))
            return Document(self.start(), array, offsets)

        return each_request(document, (source for source, _ in sources))

    def pairs(self, items: list[Any]) -> list[Pair]:
        reader = Reader(self.ids, self.tokenizer)

        def read(item: Any) -> tuple[Context, ContinuationText | Ids]:
            context, rest = reader.read_pair(item)
            if isinstance(rest, ContinuationText):
                self._refuse_long(
                    rest.text, "the continuation", "raise that, or use score_documents"
                )
            return context, rest

        items = self._with_preference_ids(items, join=False)
        pairs = each_request(read, items)
        texts = {c: c.source.text for c, _ in pairs if isinstance(c.source, Text)}
        encoded = dict(zip(texts, self._encode(list(texts.values()), True), strict=True))
        before_text = dict.fromkeys(
            context for context, rest in pairs if isinstance(rest, ContinuationText)
        )
        tails = {context: self._tail(context, encoded.get(context)) for context in before_text}
        joined = (
            tails[c].text + rest.text for c, rest in pairs if isinstance(rest, ContinuationText)
        )
        wholes = self.tokenizer.encode_each(joined) if self.tokenizer else iter(())
        arrays: dict[tuple[Context, int, tuple[int, ...]], Ids] = {}

        def context_ids(context: Context, dropped: int, regained: tuple[int, ...] = ()) -> Ids:
            if (key := (context, dropped, regained)) not in arrays:
                if isinstance(source := context.source, Text):
                    ids = encoded[context][1]
                    ids = [*ids[: len(ids) - dropped], *regained]
                    source = self._framed(source, ids, True, "the context")
                arrays[key] = self._or_start(source)
            return arrays[key]

        def pair(each: tuple[Context, ContinuationText | Ids]) -> Pair:
            context, rest = each
            if not isinstance(rest, ContinuationText):
                return Pair(context_ids(context, 0), rest, None, context.may_be_cut)
            own = encoded.get(context)
            ids, before, dropped, regained = self._continue(own, tails[context], rest, next(wholes))
            if own and len(own[1]) == dropped and len(ids) > 1 and ids[0] == self.start_id:
                ids = ids[1:]  # The text spells out the token that stands for its empty context.
            if not ids:
                raise empty_continuation()
            offsets = LazyOffsets(
                required(self.tokenizer), before, rest.text, len(ids), rest.origin, rest.length
            )
            array = self._array(ids, "the continuation")
            return Pair(context_ids(context, dropped, regained), array, offsets, context.may_be_cut)

        return each_request(pair, pairs)

    @cached_property
    def _chunker(self) -> Chunker:
        return Chunker(required(self.tokenizer))

    def _with_preference_ids(self, items: list[Any], join: bool) -> list[Any]:
        """Each `Preference` gives way to a pair of ids, or with `join` to one sequence."""
        if not any(isinstance(item, Preference) for item in items):
            return items
        reader, tokenizer = Reader(self.ids, self.tokenizer), required(self.tokenizer)

        def texts(item: Any) -> list[str]:
            if not isinstance(item, Preference):
                return []
            if isinstance(item.reply, Chat) and not join:
                check_reply(item.reply)
            return reader.read_preference(item)

        rendered = each_request(texts, items)
        distinct = list(dict.fromkeys(text for own in rendered for text in own))
        encoded = dict(self._encode(distinct, False))

        def as_ids(item: Any, own: list[str]) -> Any:
            if not own:
                return item
            is_text = isinstance(item.prompt, str)
            opening, closing = (tokenizer.opening, tokenizer.own_closing) if is_text else ([], [])
            prompt, whole, other = (opening + encoded[text] + closing for text in own)
            cut = min(common_prefix(prompt, whole), common_prefix(prompt, other))
            if join:
                return whole
            return whole[:cut] if is_text else WholePrompt(whole[:cut]), whole[cut:]

        return list(map(as_ids, items, rendered))

    def _sequences(self, items: list[Any], truncate: bool, prompt: bool = True) -> list[Ids]:
        reader = Reader(self.ids, self.tokenizer)

        def read(item: Any) -> Text | Ids:
            source = reader.read(item, prompt=prompt)
            if isinstance(source, Text) and not truncate:
                remedy = "shorten it, or load the model with a larger max_length"
                self._refuse_long(source.text, "it", remedy)
            return source

        sources = each_request(read, items)
        texts = list(dict.fromkeys(each.text for each in sources if isinstance(each, Text)))
        encoded = dict(zip(texts, self._encode(texts, truncate), strict=True))

        def sequence(source: Text | Ids) -> Ids:
            if isinstance(source, Text):
                return self._framed(source, encoded[source.text][1], truncate, "it")
            return source

        return each_request(sequence, sources)

    def _encode(self, texts: list[str], truncate: bool) -> Iterator[tuple[str, list[int]]]:
        """Each text with its ids. With `truncate`, a long text gives way to enough of its end."""
        if not texts:
            return
        keep = self.max_length + 1
        limit = min(enough_chars(keep), CHUNK_CHARS) if truncate else CHUNK_CHARS
        short = required(self.tokenizer).encode_each(text for text in texts if len(text) <= limit)
        for text in texts:
            if len(text) <= limit:
                yield text, next(short)
            else:
                yield (
                    self._chunker.last(text, keep)
                    if truncate
                    else (text, self._chunker.encode(text))
                )

    def _tail(self, context: Context, encoded: tuple[str, list[int]] | None) -> Tail:
        """The part of a context that bears on how the text after it is tokenised."""
        tokenizer, source = required(self.tokenizer), context.source
        if tokenizer.for_encoder:
            return _NO_TAIL
        if encoded:
            return self._chunker.tail(*encoded)
        assert not isinstance(source, Text)
        is_empty = source[:2].tolist() in ([], [self.start_id])
        return _NO_TAIL if is_empty else decoded_tail(tokenizer, source)

    def _continue(
        self,
        encoded: tuple[str, list[int]] | None,
        tail: Tail,
        rest: ContinuationText,
        whole: list[int],
    ) -> Continuation:
        """`whole` holds the ids of the context's tail and the rest, tokenised as one text."""
        tokenizer = required(self.tokenizer)
        if tail is _NO_TAIL:
            return Continuation(whole, "")
        if not encoded or rest.kind == "generated":
            return after_ids(tokenizer, tail, rest.text, whole)
        if not tail.leads_into(whole):
            tail = Tail(*encoded, 0, is_whole=True)
            whole = tokenizer.encode(tail.text + rest.text)
        return split(tokenizer, tail, rest.text, whole, apart=rest.kind == "text")

    def _framed(self, source: Text, ids: list[int], truncate: bool, name: str) -> Ids:
        """A chat gets no BOS here, since its rendered text has one if the model needs it."""
        tokenizer = required(self.tokenizer)
        if tokenizer.for_encoder or not source.is_chat:
            ids = tokenizer.add_special_tokens(ids)
        return self._array(ids[-self.max_length - 1 :] if truncate else ids, name)

    def _refuse_long(self, text: str, name: str, remedy: str) -> None:
        if self._chunker.far_exceeds(text, self.max_length + 1):
            raise InputError(
                f"{name} has {len(text):,} characters and more than {self.max_length} tokens, "
                f"but max_length is {self.max_length}; {remedy}"
            )

    def _array(self, ids: list[int], name: str = "it") -> Ids:
        """A tokenizer's ids are known to be integers, so this check is quicker than `ids`."""
        is_text = not self.media_ids or self.media_ids.isdisjoint(ids)
        is_valid = is_text and max(ids, default=0) < self.vocab
        return np.array(ids, np.int32) if is_valid else self.ids(ids, name)

    def _or_start(self, ids: Ids) -> Ids:
        return ids if len(ids) else self.start()
