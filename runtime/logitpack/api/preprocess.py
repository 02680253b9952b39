"""Turns the inputs of `embed` and `classify` into tokens, as sentence-transformers does."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from logitpack.api import Frontend, encoder_ids
from logitpack.arguments import each_request, flag, integer, numbered, one_of
from logitpack.arrays import Ids
from logitpack.checkpoints.pooling import Pooling
from logitpack.errors import InputError
from logitpack.text import template
from logitpack.text.chat import Chat, is_chat, parse_chat
from logitpack.text.inputs import Side, required, truncation_side_of
from logitpack.text.offsets import common_prefix
from logitpack.text.text_pairs import Tokens, encode_text_pairs, is_text_pair

_NO_LIMIT = 10**9  # A tokenizer that has no limit of its own reports one far above this.


@dataclass(frozen=True)
class Encoding:
    """The options of `Model.encode`."""

    truncate_to: int | None = None
    truncation_side: Side | None = None
    add_special_tokens: bool | None = None

    def applied_to(self, frontend: Frontend) -> Frontend:
        """It also checks them."""
        inputs = frontend.inputs
        if self.truncation_side is not None:
            one_of("truncation_side", self.truncation_side, ["left", "right"])
        if self.add_special_tokens is not None:
            adds = flag("add_special_tokens", self.add_special_tokens)
            inputs = replace(inputs, add_special_tokens=adds)
        if self.truncate_to is not None:
            # `Inputs` keeps one token more than its `max_length`.
            length = integer("truncate_to", self.truncate_to, 1) - 1
            inputs = replace(inputs, max_length=max(length, frontend.max_length))
        return frontend if inputs is frontend.inputs else replace(frontend, inputs=inputs)


def saved_pooling(frontend: Frontend, to_classify: bool) -> Pooling | None:
    """A folder's settings are for `classify` if it is a CrossEncoder, and otherwise for `embed`."""
    saved = frontend.pooling
    return saved if saved and saved.is_cross_encoder in (to_classify, None) else None


def default_pooling(frontend: Frontend) -> Pooling:
    """An encoder with no settings gets those that sentence-transformers would give it."""
    if not frontend.is_encoder:
        return Pooling()
    return Pooling(("mean",), as_chat=_has_template(frontend), max_tokens=tokenizer_limit(frontend))


def _has_template(frontend: Frontend) -> bool:
    tokenizer = frontend.inputs.tokenizer
    return bool(getattr(tokenizer and tokenizer.hf, "chat_template", None))


def tokenizer_limit(frontend: Frontend) -> int | None:
    tokenizer = frontend.inputs.tokenizer
    limit = getattr(tokenizer and tokenizer.hf, "model_max_length", _NO_LIMIT)
    return int(limit) if limit < _NO_LIMIT else None


def with_settings(fingerprint: str, frontend: Frontend) -> str:
    """Adds the settings of an encoder, or those with which a decoder's head classifies.

    Other decoders keep the fingerprint of their weights, which stored jobs hold.
    """
    saved = frontend.pooling
    if frontend.is_encoder:
        saved = saved or default_pooling(frontend)
    elif saved is None or not saved.changes_logits or frontend.has_lm_head:
        return fingerprint
    return hashlib.sha256((fingerprint + saved.digest()).encode()).hexdigest()[: len(fingerprint)]


class Preprocessor:
    """Applies a checkpoint's prompt, template, lower-casing and length limit."""

    def __init__(
        self, frontend: Frontend, pooling: Pooling, is_saved: bool, prompt_name: Any, add_eos: bool
    ) -> None:
        """`is_saved` says that `pooling` comes from the checkpoint's files."""
        self._frontend, self._pooling, self._is_saved = frontend, pooling, is_saved
        self._prompt_name, self._add_eos = prompt_name, add_eos
        self.prompt = _chosen_prompt(pooling, prompt_name)
        tokenizer = frontend.inputs.tokenizer
        if tokenizer and pooling.do_lower_case:
            tokenizer = tokenizer.lowercased
        self._side = truncation_side_of(tokenizer and tokenizer.hf)
        self._is_like_library = frontend.is_encoder or (is_saved and not pooling.from_gguf)
        self._inputs = replace(
            frontend.inputs,
            tokenizer=tokenizer,
            repeats_special_tokens=self._is_like_library,
            remedy=self._remedy(),
        )
        self.skipped = self._skipped_tokens()

    def tokens(self, items: Sequence[Any], encoding: Encoding, pairs: bool = False) -> list[Tokens]:
        """They are cut as a tokenizer cuts them, and to the checkpoint's limit if that is lower."""
        length, side = encoding.truncate_to, encoding.truncation_side or self._side
        if length is not None:
            length = min(length, self._pooling.max_tokens or length)
        each_request(partial(encoder_ids.check_item, self._frontend), items)
        paired = [index for index, item in enumerate(items) if pairs and is_text_pair(item)]
        single = sorted(set(range(len(items))).difference(paired))
        with numbered(single):
            given = [items[index] for index in single]
            sequences = self._sequences(given, length, side, self._pooling.as_chat)
        found = dict(zip(single, map(Tokens, sequences), strict=True))
        if paired:
            with numbered(paired):
                encoded = self._pairs([items[index] for index in paired], length, side)
            found.update(zip(paired, encoded, strict=True))
        return [found[index] for index in range(len(items))]

    def ends(self, items: Sequence[Any], side: Side) -> list[Ids]:
        """Enough of each input for the caller to cut it on `side` to `max_length`."""
        inputs = replace(self._inputs, truncation_side=side)
        return inputs.finished_texts(each_request(self._prompted, items), self._add_eos, True)

    def check(self, tokens: Tokens) -> None:
        count, limit = len(tokens.ids), self._pooling.max_tokens
        if count <= self.skipped:
            raise InputError(
                "it adds no token to the prompt, which this checkpoint leaves out of its pooling; "
                "give a longer text"
            )
        longest = self._frontend.max_length
        if limit and count > limit and limit <= longest:
            name = (
                "checkpoint's max_seq_length" if self._is_saved else "tokenizer's model_max_length"
            )
            cause = f"the {name} is {limit}"
        elif count <= longest:
            return
        elif longest == self._frontend.architecture.max_positions:
            cause = f"max_length is {longest}, all the model's positions"
        else:
            cause = f"max_length is {longest}"
        raise InputError(f"it has {count} tokens, but {cause}; {self._inputs.remedy}")

    def _remedy(self) -> str:
        """What to do with an input that is too long."""
        longest, most = self._frontend.max_length, self._frontend.architecture.max_positions
        most = min(most, self._pooling.max_tokens or most)
        if longest < most:
            return (
                "shorten it, or load the model with a larger max_length (--max-length), or pass "
                f'truncate_to={longest}, truncation_side="{self._side}" to cut it'
            )
        how = " as sentence-transformers does" if self._is_like_library else ""
        return (
            f'shorten or split it, or pass truncate_to={most}, truncation_side="{self._side}" '
            f"to cut it{how}"
        )

    def _pairs(self, pairs: list[Any], length: int | None, side: Side) -> list[Tokens]:
        """Where no settings were saved, a CrossEncoder uses any template that the tokenizer has."""
        if self._pooling.as_chat or (not self._is_saved and _has_template(self._frontend)):
            self._check_pair_roles()
            chats = [_pair_as_chat(*pair) for pair in pairs]
            return list(map(Tokens, self._sequences(chats, length, side, as_chat=True)))
        texts = [(self.prompt + first, second) for first, second in pairs]
        return encode_text_pairs(self._inputs, texts, length, side)

    def _sequences(
        self, items: list[Any], length: int | None, side: Side, as_chat: bool
    ) -> list[Ids]:
        items = each_request(self._prompted, items)
        if length is None:
            return self._inputs.finished_texts(items, self._add_eos)
        sequences = self._inputs.truncated(items, length, side, prompt=False, add_eos=self._add_eos)
        if as_chat and side == "right":
            for item, ids in zip(items, sequences, strict=True):
                if len(ids) == length and is_chat(item):  # The pooling reads the template's end.
                    end = self._template_end(parse_chat(item))[-length:]
                    ids[length - len(end) :] = end
        return sequences

    def _prompted(self, item: Any) -> Any:
        """The input as sentence-transformers gives it to the tokenizer."""
        prompt, as_chat = self.prompt, self._pooling.as_chat
        if isinstance(item, str):
            if not as_chat:
                return prompt + item
            item = [{"role": "user", "content": item}]
        if not prompt:
            return item
        if not is_chat(item):
            if self._prompt_name is not None or self.skipped:
                raise InputError(
                    "it is not text, so the prompt cannot go before it; give text, or give ids "
                    "that hold the prompt and choose no prompt"
                )
            return item
        if not as_chat:
            raise InputError("it is a chat, but this checkpoint's prompt is for text; give text")
        chat = parse_chat(item)
        return replace(chat, messages=[{"role": "system", "content": prompt}, *chat.messages])

    def _check_pair_roles(self) -> None:
        marks = template.placeholder(0), template.placeholder(1)
        chat = self._prompted(_pair_as_chat(*marks))
        text = template.render(required(self._inputs.tokenizer), chat, prompt=False)
        if not all(mark in text for mark in marks):
            raise InputError(
                'this checkpoint gives a pair to its chat template as the roles "query" and '
                '"document", but the template drops one; set tokenizer.chat_template to one that '
                "shows both, or write the pair as one text"
            )

    def _template_end(self, chat: Chat) -> Ids:
        """The ids that follow the last message's content, whatever that is."""
        *earlier, last = chat.messages
        blank = [each if each["role"] == "system" else each | {"content": "a"} for each in earlier]
        chats = [replace(chat, messages=[*blank, last | {"content": each}]) for each in "a0"]
        one, other = self._inputs.finished_texts(list(chats), self._add_eos, truncate=True)
        return one[len(one) - common_prefix(one[::-1].tolist(), other[::-1].tolist()) :]

    def _skipped_tokens(self) -> int:
        """How many tokens at the start are not pooled, as sentence-transformers counts them."""
        if self._pooling.include_prompt or self._pooling.as_chat or not self.prompt:
            return 0
        (ids,) = self._inputs.finished_texts([self.prompt], self._add_eos)
        if ids[-1] in required(self._inputs.tokenizer).hf.all_special_ids:
            return len(ids) - 1
        return len(ids)


def _pair_as_chat(query: str, document: str) -> Chat:
    return Chat([{"role": "query", "content": query}, {"role": "document", "content": document}])


def _chosen_prompt(pooling: Pooling, name: Any) -> str:
    if name is None:
        return pooling.default_prompt
    if not pooling.prompts:
        raise InputError(
            f"this checkpoint has no prompt named {name!r:.60}, since only sentence-transformers' "
            "folders name prompts; leave the name out, and write the prompt before each text"
        )
    return pooling.prompts[one_of("prompt_name", name, list(pooling.prompts))]
