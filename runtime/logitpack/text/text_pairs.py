"""Two texts as one input, such as a query and a passage, joined as the tokenizer joins them."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from logitpack.arguments import each_request, numbered
from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.text.inputs import Inputs, Side, required

# Which of two texts is longer decides only where one token goes. So no more than this many
# characters of each are tokenised to tell, and the rest are taken to be like them.
_COUNTED_CHARS = 2**17


class Tokens(NamedTuple):
    ids: Ids
    token_type_ids: Ids | None = None


def is_text_pair(item: Any) -> bool:
    is_pair = isinstance(item, tuple | list) and len(item) == 2
    return is_pair and isinstance(item[0], str) and isinstance(item[1], str)


def encode_text_pairs(
    inputs: Inputs, pairs: list[tuple[str, str]], length: int | None, side: Side
) -> list[Tokens]:
    """With `length`, a pair is cut as by the tokenizer's "longest_first"."""
    tokenizer = required(inputs.tokenizer)
    template = tokenizer.pair_template
    if inputs.add_special_tokens is False:
        template = template.without_special_tokens()
    if length is not None:
        if length <= template.size:
            raise InputError(
                f"truncate_to is {length}, but a pair has {template.size} special tokens; raise it"
            )
        inputs = replace(inputs, max_length=length, truncation_side=side)
    owners: dict[str, int] = {}  # Each distinct text has the first pair that holds it.
    for index, pair in enumerate(pairs):
        for text in pair:
            owners.setdefault(text, index)
    with numbered(list(owners.values())):
        sequences = inputs.bare_texts(list(owners), truncate=length is not None)
    encoded = dict(zip(owners, sequences, strict=True))

    @cache
    def count(text: str) -> float:
        return len(tokenizer.encode(text[:_COUNTED_CHARS])) * max(len(text) / _COUNTED_CHARS, 1)

    def joined(pair: tuple[str, str]) -> Tokens:
        first, second = encoded[pair[0]], encoded[pair[1]]
        if length is None or len(first) + len(second) + template.size <= length:
            return Tokens(*template.join(first, second))
        # Where both are cut, one may keep a token more than the other.
        room = length - template.size
        if not getattr(tokenizer.hf, "is_fast", False):
            favours_first = True
        elif room % 2 and min(len(first), len(second)) > length:  # Neither was tokenised whole.
            favours_first = count(pair[0]) > count(pair[1])
        else:
            favours_first = len(first) > len(second)
        half = (room + 1) // 2 if favours_first else room // 2
        first = _kept(first, max(half, room - len(second)), side)
        return Tokens(*template.join(first, _kept(second, room - len(first), side)))

    return each_request(joined, pairs)


def _kept(ids: Ids, count: int, side: Side) -> Ids:
    return ids[:count] if side == "right" else ids[max(len(ids) - count, 0) :]
