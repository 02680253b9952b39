"""Turns what callers pass (text, chats or token ids) into checked token ids.

Each method of `Inputs` takes the items of one call. It parses each item to text or ids, tokenises
all the texts in batches, and then builds a result for each item. An error names the item at fault.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from logitpack.arguments import each_request
from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.text import template
from logitpack.text.boundaries import ANCHOR
from logitpack.text.chat import Chat, check_reply, is_chat, parse_chat
from logitpack.text.offsets import (
    Chunker,
    Continuation,
    Encoded,
    LazyOffsets,
    Offsets,
    Suffix,
    common_prefix,
    continuation_after_ids,
    continuation_after_text,
    decoded_suffix,
)
from logitpack.text.pairs import Preference, WholePrompt
from logitpack.text.tokenizer import Tokenizer
from logitpack.text.turns import assistant_tokens, find_turns

Input = (
    str
    | Sequence[Mapping[str, Any]]
    | Mapping[str, Any]
    | Chat
    | Sequence[int]
    | NDArray[np.integer[Any]]
    | torch.Tensor
)
# A continuation is tokenised together with its context, so a token may span the two. Then "split"
# tokenises the continuation apart, and "merge" gives it that token. With "append", it follows the
# context's own ids in every case, as generated text does.
_Boundary = Literal["split", "merge", "append"]
Side = Literal["left", "right"]  # A text that is too long loses tokens on this side.
_NO_SUFFIX = Suffix("", [], is_whole=True)  # The continuation is then tokenised by itself.
_NO_TOKENS = "the continuation has no tokens, so there is nothing to score; give it some"


@dataclass(slots=True, eq=False)
class Pair:
    context: Ids  # Pairs with an equal context share this array.
    continuation: Ids
    offsets: Offsets | None  # This is None if the continuation was given as ids.
    may_be_cut: bool  # A chat, or the prompt of labels, would lose its instruction if it were cut.


@dataclass(frozen=True, slots=True)
class Document:
    context: Ids  # The one token before `ids`: the start token, or a chat's own first token.
    ids: Ids
    offsets: Offsets | None  # Those of the scored tokens, unless the document was given as ids.
    scored: NDArray[np.bool_] | None = None  # For a chat, which of `ids` are the assistant's.


class _Text(NamedTuple):
    text: str
    is_chat: bool = False  # The text is a rendered chat.


@dataclass(eq=False, slots=True)
class _Context:
    """The context of one or more pairs. Equal contexts are one object, which is tokenised once."""

    source: _Text | Ids
    may_be_cut: bool
    encoded: Encoded | None = None  # `Inputs.pairs` sets this if the source is text.
    suffix: Suffix = _NO_SUFFIX  # It sets this if text follows with no boundary between.
    # A continuation may change the context's last tokens. Each distinct change has one array.
    arrays: dict[tuple[int, tuple[int, ...]], Ids] = field(default_factory=dict)


@dataclass(slots=True)
class _ContinuationText:
    """The text after a context. The caller wrote `length` characters of it, from `origin` on."""

    text: str
    origin: int
    length: int
    boundary: _Boundary
    stands_alone: bool = False  # It starts at one of `Boundaries`, so it needs no suffix.


_ParsedPair = tuple[_Context, _ContinuationText | Ids]


@dataclass(frozen=True)
class Inputs:
    """Encodes the inputs of one model.

    Text far over `max_length` is refused or cut here, so that it is never tokenised whole. The
    caller applies its exact limit to the ids. Truncated text keeps its last `max_length + 1`
    tokens: one more than any caller keeps, so the caller sees that it is too long.
    """

    vocab: int
    tokenizer: Tokenizer | None
    start_id: int | None  # This stands for an empty context: a BOS, or else an EOS.
    max_length: int
    media_ids: frozenset[int] = frozenset()  # The tokens that stand for an image or a sound.
    # By default text gets the tokenizer's special tokens, and a chat has those of its template.
    add_special_tokens: bool | None = None
    # With "right", a prompt or a finished text keeps a start of at least `max_length + 1` tokens.
    truncation_side: Side = "left"
    # A masked model reads a context and its continuation as one text, and has no start token.
    masked: bool = False
    # A finished text gets the special tokens even if it spells them, as it does in transformers.
    repeats_special_tokens: bool = False
    # The error for a text that is far over `max_length` ends with this.
    remedy: str = "shorten it, or load the model with a larger max_length"

    def ids(self, given: Any, name: str = "it") -> Ids:
        """Check ids that the caller gave. An error calls them `name`."""
        ids = checked_ids(given, self.vocab, name)
        if self.media_ids and (found := self.media_ids.intersection(ids.tolist())):
            raise InputError(
                f"{name} has token id {min(found)}, which stands for an image, a video or a sound, "
                "and only this model's text half is loaded; remove that token"
            )
        return ids

    def prompts(
        self, items: list[Any], truncate: bool = True, allow_empty: bool = False
    ) -> list[Ids]:
        """Inputs that the model continues. A chat ends with the header of the assistant's turn.

        An empty prompt becomes the start token, unless `allow_empty` is set.
        """
        sequences = self._sequences(items, truncate, prompt=True)
        return sequences if allow_empty else each_request(self._or_start, sequences)

    def finished_texts(self, items: list[Any], add_eos: bool, truncate: bool = False) -> list[Ids]:
        """Inputs to embed or classify, which are never empty. No turn is opened after a chat.

        With `add_eos`, text also gets the tokens that the tokenizer puts after it, such as an EOS.
        """
        items = self._encode_preferences(items, as_pairs=False)
        opening: list[int] = []
        if self.repeats_special_tokens and self.tokenizer:
            sequences, opening = self.bare_texts(items, truncate), self.tokenizer.opening
        else:
            sequences = self._sequences(items, truncate, prompt=False)
        closing = self.tokenizer.own_closing if add_eos and self.tokenizer else []
        if opening or closing:
            before, after = self._array(opening), self._array(closing)
            for index, item in enumerate(items):
                if self._gets_special_tokens(item):
                    sequences[index] = np.concatenate([before, sequences[index], after])
        return each_request(self._or_start, sequences)

    def bare_texts(self, items: list[Any], truncate: bool) -> list[Ids]:
        """Finished texts with no special tokens added, which may therefore be empty."""
        return replace(self, add_special_tokens=False)._sequences(items, truncate, prompt=False)

    def truncated(
        self, items: list[Any], length: int, side: Side, prompt: bool, add_eos: bool = False
    ) -> list[Ids]:
        """`prompts` or `finished_texts`, cut to `length` as a tokenizer cuts them.

        The special tokens that it adds are kept, if they leave room for any of the text.
        """
        inputs = replace(self, max_length=length, truncation_side=side)
        sequences = inputs.prompts(items) if prompt else inputs.finished_texts(items, add_eos, True)

        def cut(item: Any, ids: Ids) -> Ids:
            if len(ids) <= length:
                return ids
            opening, closing = list[int](), list[int]()
            if self._gets_special_tokens(item):
                tokenizer = required(self.tokenizer)
                opening = tokenizer.opening
                closing = tokenizer.own_closing if add_eos or tokenizer.for_encoder else []
            if len(opening) + len(closing) >= length:
                opening = closing = []
            if side == "left":
                return np.append(self._array(opening), ids[len(opening) - length :])
            return np.append(ids[: length - len(closing)], self._array(closing))

        return list(map(cut, items, sequences))

    def documents(self, items: list[Any]) -> list[Document]:
        """Inputs of any length that are scored whole. Of a chat, the assistant's tokens count."""
        parser = _Parser(self)
        texts: list[str] = []

        def parse(item: Any) -> str | Chat | Ids:
            source = parser.parse(item)
            if isinstance(source, Chat):
                texts.append(parser.render(source, prompt=False, as_document=True))
            elif isinstance(source, str):
                texts.append(source)
            return source

        sources = each_request(parse, items)
        encoded = self._encode(texts, truncate=False)

        def document(source: str | Chat | Ids) -> Document:
            if isinstance(source, Chat):
                return self._chat_document(source, *next(encoded))
            if isinstance(source, str):
                return self._text_document(*next(encoded))
            return Document(self._start(), source, None)

        return each_request(document, sources)

    def pairs(self, items: list[Any]) -> list[Pair]:
        """(context, continuation) pairs, with the ids that the two have as one text.

        Each distinct context is tokenised once. A continuation is then tokenised after only a
        short suffix of its context, or none of it if a boundary lies between them.
        """
        parser = _Parser(self)

        def parse(item: Any) -> _ParsedPair:
            context, continuation = parser.pair(item)
            if isinstance(continuation, _ContinuationText):
                remedy = "raise that, or score it as a document"
                self._refuse_long(continuation.text, "the continuation", remedy)
            return context, continuation

        parsed = each_request(parse, self._encode_preferences(items, as_pairs=True))
        texts = {c: c.source.text for c, _ in parsed if isinstance(c.source, _Text)}
        encodings = self._encode(list(texts.values()), truncate=True)
        for context, encoded in zip(texts, encodings, strict=True):
            context.encoded = encoded

        with_text = [(c, rest) for c, rest in parsed if isinstance(rest, _ContinuationText)]
        if with_text:
            self._mark_boundaries(with_text)
        for context in dict.fromkeys(c for c, rest in with_text if not rest.stands_alone):
            context.suffix = self._suffix(context)
        joined = ((ANCHOR if r.stands_alone else c.suffix.text) + r.text for c, r in with_text)
        joined_ids = self.tokenizer.encode_each(joined) if self.tokenizer else iter(())

        def pair(each: _ParsedPair) -> Pair:
            context, continuation = each
            if isinstance(continuation, _ContinuationText):
                return self._text_pair(context, continuation, next(joined_ids).tolist())
            return Pair(self._context_ids(context), continuation, None, context.may_be_cut)

        return each_request(pair, parsed)

    def _sequences(self, items: list[Any], truncate: bool, prompt: bool) -> list[Ids]:
        parser = _Parser(self)

        def parse(item: Any) -> _Text | Ids:
            source = parser.text_or_ids(item, prompt=prompt)
            if isinstance(source, _Text) and not truncate:
                self._refuse_long(source.text, "it", self.remedy)
            elif isinstance(source, _Text) and self.truncation_side == "right":
                return source._replace(text=self._chunker.start(source.text, self.max_length + 1))
            return source

        keeps_end = truncate and self.truncation_side == "left"
        sources = each_request(parse, items)
        texts = list(dict.fromkeys(each.text for each in sources if isinstance(each, _Text)))
        encoded = dict(zip(texts, self._encode(texts, keeps_end), strict=True))

        def sequence(source: _Text | Ids) -> Ids:
            if isinstance(source, _Text):
                return self._with_special_tokens(source, encoded[source.text].ids, keeps_end)
            return source

        return each_request(sequence, sources)

    def _text_document(self, text: str, ids: Ids) -> Document:
        array = self._array(ids)
        if ids[:1].tolist() == [self.start_id]:  # The start token comes first anyway.
            array = array[1:]
        offsets = LazyOffsets(required(self.tokenizer), "", text, len(array), 0, len(text))
        return Document(self._start(), array, offsets)

    def _chat_document(self, chat: Chat, text: str, ids: Ids) -> Document:
        array = self._array(ids)
        scored, spans = assistant_tokens(required(self.tokenizer), chat, text, ids.tolist())
        offsets = partial(np.array, spans)
        if not len(ids) or scored[0]:  # A scored token needs one before it.
            return Document(self._start(), array, offsets, scored)
        return Document(array[:1], array[1:], offsets, scored[1:])

    def _mark_boundaries(self, pairs: list[tuple[_Context, _ContinuationText]]) -> None:
        tokenizer = required(self.tokenizer)
        if (tokenizer.for_encoder and not self.masked) or not (boundaries := tokenizer.boundaries):
            return
        for context, rest in pairs:
            if (encoded := context.encoded) and len(encoded.ids) and rest.boundary != "append":
                rest.stands_alone = boundaries.lie_between(encoded.text, rest.text)

    def _suffix(self, context: _Context) -> Suffix:
        """The end of a context that bears on how the text after it is tokenised."""
        tokenizer = required(self.tokenizer)
        if tokenizer.for_encoder and not self.masked:
            return _NO_SUFFIX
        if context.encoded:
            return self._chunker.suffix(context.encoded.text, context.encoded.ids.tolist())
        assert not isinstance(context.source, _Text)
        is_empty = context.source[:2].tolist() in ([], [self.start_id])
        return _NO_SUFFIX if is_empty else decoded_suffix(tokenizer, context.source)

    def _text_pair(self, context: _Context, rest: _ContinuationText, joined: list[int]) -> Pair:
        """`joined` holds the ids of the context's suffix, or the anchor, and `rest` as one text."""
        tokenizer, encoded, suffix = required(self.tokenizer), context.encoded, context.suffix
        if rest.stands_alone:
            found = Continuation(joined[len(tokenizer.anchor) :], ANCHOR)
        elif suffix is _NO_SUFFIX:
            found = Continuation(joined, "")
        elif not encoded or rest.boundary == "append":
            found = continuation_after_ids(tokenizer, suffix, rest.text, joined)
        else:
            if not suffix.agrees_with(joined):  # The suffix was too short, so the whole is used.
                suffix = Suffix(encoded.text, encoded.ids.tolist(), is_whole=True)
                joined = tokenizer.encode(suffix.text + rest.text)
            split = rest.boundary == "split"
            found = continuation_after_text(tokenizer, suffix, rest.text, joined, split)

        ids = found.ids
        starts_itself = len(ids) > 1 and ids[0] == self.start_id
        if starts_itself and encoded and len(encoded.ids) == found.context_removed:
            ids = ids[1:]  # The text spells out the token that stands for its empty context.
        if not ids:
            raise InputError(_NO_TOKENS)
        array = self._array(ids, "the continuation")
        offsets = LazyOffsets(
            tokenizer, found.before, rest.text, len(ids), rest.origin, rest.length
        )
        context_ids = self._context_ids(context, found.context_removed, found.context_added)
        return Pair(context_ids, array, offsets, context.may_be_cut)

    def _context_ids(self, context: _Context, removed: int = 0, added: tuple[int, ...] = ()) -> Ids:
        """The context's ids, with `added` in place of the last `removed` of them."""
        if (removed, added) not in context.arrays:
            source = context.source
            if isinstance(source, _Text):
                assert context.encoded
                ids = context.encoded.ids
                if removed or added:
                    ids = np.append(ids[: len(ids) - removed], np.array(added, np.int32))
                source = self._with_special_tokens(source, ids, truncate=True, name="the context")
            context.arrays[removed, added] = self._or_start(source)
        return context.arrays[removed, added]

    def _encode_preferences(self, items: list[Any], as_pairs: bool) -> list[Any]:
        """Replace each `Preference` with its ids: a (prompt, reply) pair, or else one sequence."""
        if not any(isinstance(item, Preference) for item in items):
            return items
        parser, tokenizer = _Parser(self), required(self.tokenizer)

        def render(item: Any) -> list[str]:
            if not isinstance(item, Preference):
                return []
            if as_pairs and isinstance(item.reply, Chat):
                check_reply(item.reply)
            return parser.preference(item)

        rendered = each_request(render, items)
        distinct = list(dict.fromkeys(text for texts in rendered for text in texts))
        encoded = {text: ids.tolist() for text, ids in self._encode(distinct, truncate=False)}

        def as_ids(item: Any, texts: list[str]) -> Any:
            if not texts:
                return item
            is_text = isinstance(item.prompt, str)
            sequences = [encoded[text] for text in texts]
            if is_text:
                sequences = [tokenizer.opening + ids + tokenizer.own_closing for ids in sequences]
            prompt, whole, other = sequences
            if not as_pairs:
                return whole
            cut = min(common_prefix(prompt, whole), common_prefix(prompt, other))
            context = whole[:cut] if is_text else WholePrompt(whole[:cut])
            return context, whole[cut:]

        return list(map(as_ids, items, rendered))

    @cached_property
    def _chunker(self) -> Chunker:
        return Chunker(required(self.tokenizer))

    def _encode(self, texts: list[str], truncate: bool) -> Iterator[Encoded]:
        if not texts:  # A model that is given only ids needs no tokenizer.
            return iter(())
        return self._chunker.encode_each(texts, self.max_length + 1 if truncate else None)

    def _refuse_long(self, text: str, name: str, remedy: str) -> None:
        if len(text) > self.max_length and self._chunker.far_exceeds(text, self.max_length + 1):
            # The server's clients know this error by the words "maximum context length".
            raise InputError(
                f"{name} has {len(text):,} characters and more than {self.max_length} tokens, "
                f"but max_length is {self.max_length}, the maximum context length; {remedy}"
            )

    def _adds_special_tokens(self, to_chat: bool) -> bool:
        """A chat gets no BOS by default, since its rendered text has one if the model needs it."""
        if self.add_special_tokens is not None:
            return self.add_special_tokens
        is_source = required(self.tokenizer).for_encoder and not self.repeats_special_tokens
        return not to_chat or is_source

    def _gets_special_tokens(self, item: Any) -> bool:
        return (isinstance(item, str) or is_chat(item)) and self._adds_special_tokens(is_chat(item))

    def _with_special_tokens(
        self, source: _Text, ids: Ids, truncate: bool, name: str = "it"
    ) -> Ids:
        tokenizer = required(self.tokenizer)
        if self._adds_special_tokens(source.is_chat):
            opening, closing = tokenizer.missing_special_tokens(ids)
            if opening or closing:
                ids = np.concatenate(
                    [np.array(opening, np.int32), ids, np.array(closing, np.int32)]
                )
        return self._array(ids[-self.max_length - 1 :] if truncate else ids, name)

    def _array(self, ids: Ids | list[int], name: str = "it") -> Ids:
        """A checked copy. A tokenizer's ids are integers, so this is quicker than `ids`."""
        array = np.array(ids, np.int32)
        largest = max(ids or [0]) if isinstance(ids, list) else array.max(initial=0)
        is_text = not self.media_ids or self.media_ids.isdisjoint(array.tolist())
        return array if is_text and largest < self.vocab else self.ids(array, name)

    def _start(self) -> Ids:
        if self.masked:
            return np.empty(0, np.int32)
        if self.start_id is None or not 0 <= self.start_id < self.vocab:
            raise InputError("this model has no BOS or EOS to start from; give a context")
        return np.array([self.start_id], np.int32)

    def _or_start(self, ids: Ids) -> Ids:
        return ids if len(ids) else self._start()


class _Parser:
    """Checks the items of one call, and reduces them to text or ids. It tokenises nothing.

    It knows a repeated context by its `id`, so the caller must keep the items alive.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._check_ids, self._tokenizer = inputs.ids, inputs.tokenizer
        self._by_item: dict[tuple[str | int, bool], tuple[_Context, str]] = {}
        self._by_text: dict[tuple[_Text, bool], _Context] = {}

    def parse(self, item: Any, name: str = "it") -> str | Chat | Ids:
        if isinstance(item, str):
            return self._checked(item)
        return parse_chat(item) if is_chat(item) else self._check_ids(item, name)

    def text_or_ids(self, item: Any, name: str = "it", prompt: bool = True) -> _Text | Ids:
        parsed = self.parse(item, name)
        if isinstance(parsed, Chat):
            return _Text(self.render(parsed, prompt=prompt), is_chat=True)
        return _Text(parsed) if isinstance(parsed, str) else parsed

    def render(self, chat: Chat, *, prompt: bool, as_document: bool = False) -> str:
        tokenizer = required(self._tokenizer)
        text = template.render(tokenizer, chat, prompt=prompt)
        template.check_nothing_dropped(tokenizer, chat, text, prompt, as_document)
        return self._checked(text)

    def preference(self, item: Preference) -> list[str]:
        """The prompt by itself, with the reply, and with the other reply."""
        with_replies = item.prompt + item.reply, item.prompt + item.other
        if isinstance(item.prompt, str):
            return [item.prompt, *with_replies]
        reads_clock = template.reads_clock(required(self._tokenizer), item.prompt)
        for _ in range(3):  # If the clock ticks between the renderings, they differ at the date.
            prompt = self.render(item.prompt, prompt=True)
            texts = [self.render(each, prompt=False) for each in with_replies]
            if not reads_clock or self.render(item.prompt, prompt=True) == prompt:
                return [prompt, *texts]
        raise template.not_located(None)

    def pair(self, item: Any) -> _ParsedPair:
        if not isinstance(item, (tuple, list)) or len(item) != 2:
            raise _not_a_pair(item)
        given, continuation = item
        if not isinstance(continuation, str):
            if _is_message(given) and _is_message(continuation):
                raise _not_a_pair(item)
            if is_chat(continuation):
                return self._reply_pair(given, parse_chat(continuation))
            context, _ = self._context(given, strip=False)
            ids = self._check_ids(continuation, "the continuation")
            if not len(ids):
                raise InputError(_NO_TOKENS)
            return context, ids
        context, space = self._context(given, strip=True)
        if not self._checked(continuation):
            raise InputError(_NO_TOKENS)
        boundary: _Boundary = "split"
        if is_chat(given):
            boundary = "append"
        elif space and isinstance(given, WholePrompt):
            # The prompt may end in one token such as ":\n", which is the same before every label.
            boundary = "merge"
        text = space + continuation
        return context, _ContinuationText(text, len(space), len(continuation), boundary)

    def _context(self, given: Any, strip: bool) -> tuple[_Context, str]:
        """A context, and the white space that `strip` took off its end for the word after it."""
        strip = strip and isinstance(given, (str, WholePrompt))
        key = (given if isinstance(given, str) else id(given), strip)
        if key not in self._by_item:
            may_be_cut = not (is_chat(given) or isinstance(given, WholePrompt))
            if not isinstance(given, WholePrompt):
                source = self.text_or_ids(given, "the context")
            elif is_chat(given.given):
                source = _Text(self._render_before_reply(parse_chat(given.given)), is_chat=True)
            else:
                source = self.text_or_ids(given.given, "the prompt")
            if isinstance(source, _Text):
                text = source.text.rstrip() if strip else source.text
                context = self._shared_context(_Text(text, source.is_chat), may_be_cut)
                self._by_item[key] = context, source.text[len(text) :]
            else:
                self._by_item[key] = _Context(source, may_be_cut), ""
        return self._by_item[key]

    def _render_before_reply(self, chat: Chat) -> str:
        """The text up to the content of the assistant's next turn, so past any empty reasoning."""
        content = template.placeholder(0)
        text = self.render(chat + Chat([{"role": "assistant", "content": content}]), prompt=False)
        if content not in text:
            raise template.not_located(len(chat))
        return text.rpartition(content)[0]

    def _reply_pair(self, given: Any, reply: Chat) -> _ParsedPair:
        """The chat is rendered with its reply, and then cut where the assistant starts to write."""
        if not is_chat(given):
            raise InputError("a reply of messages needs a chat as its context; give it as text")
        check_reply(reply)
        whole = parse_chat(given) + reply
        text = self.render(whole, prompt=False)
        turn = find_turns(required(self._tokenizer), whole, text)[-1]
        context = self._shared_context(_Text(text[: turn.start], is_chat=True), may_be_cut=False)
        written = text[turn.start : turn.stop]
        return context, _ContinuationText(written, turn.origin - turn.start, turn.length, "merge")

    def _shared_context(self, source: _Text, may_be_cut: bool) -> _Context:
        return self._by_text.setdefault((source, may_be_cut), _Context(source, may_be_cut))

    def _checked(self, text: str) -> str:
        required(self._tokenizer)
        if text.isascii():
            return text
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text has half of a surrogate pair at character {error.start}; "
                "decode its source as what it is, or remove that character"
            ) from None
        return text


def checked_ids(given: Any, vocab: int, name: str) -> Ids:
    if isinstance(given, Mapping):
        raise InputError(f"{name} is a dict with no 'messages'; give text, a chat or token ids")
    try:
        array = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given)
    except (RuntimeError, TypeError, ValueError):
        array = np.asarray(None)
    has_booleans = isinstance(given, list | tuple) and bool in map(type, given)
    if array.ndim != 1 or has_booleans or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{name} must be text or a flat list of token ids, not {given!r:.60}")
    if array.size and array.astype(np.uint64).max() >= vocab:  # Negative ids wrap around.
        stray = array[(array < 0) | (array >= vocab)][0]
        raise InputError(
            f"{name} has token id {stray}, but this model's ids are 0 to {vocab - 1}; "
            "use the model's own tokenizer"
        )
    return array.astype(np.int32)


def truncation_side_of(hf: Any) -> Side:
    """The side on which transformers' tokenizer, and so sentence-transformers, cuts a text."""
    return "left" if getattr(hf, "truncation_side", None) == "left" else "right"


def required(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InputError("this model has no tokenizer; pass ids, or load it with tokenizer=")
    return tokenizer


def _not_a_pair(item: Any) -> InputError:
    return InputError(f"expected a list of (context, continuation) pairs, but got {item!r:.60}")


def _is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and not is_chat(item)
