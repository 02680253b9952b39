"""The parts that replies have in common: errors, names, text, numbers, envelopes and events."""

import asyncio
import codecs
import os
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, takewhile
from typing import Any

import numpy as np
from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from logitpack.arguments import with_way_to_cut
from logitpack.arrays import Floats, Ids
from logitpack.errors import InputError
from logitpack.model import Model
from logitpack.results import Score
from logitpack.text.detokenizer import detokenize
from logitpack.text.offsets import token_spans
from logitpack.text.tokenizer import Tokenizer
from logitpack.threads import sized_work

MAX_REPLY_NUMBERS = 2**24  # tokens and their alternatives
_BANNED = -9999.0  # JSON has no -inf, so this stands for it, as in OpenAI's API.
_MOST_HELD_BYTES = 64  # Tokens that all end inside characters give their text up after this many.


class HTTPError(Exception):
    """Ends a request with this status. `param` is the field at fault."""

    def __init__(self, status_code: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status_code, self.message, self.param = status_code, message, param


def max_length_advice(needed: int) -> str:
    return f"serve with --max-length {needed}, if the model has that many positions"


@contextmanager
def naming_inputs(
    name: str,
    field: str | None = None,
    way: str = "set truncate_prompt_tokens to -1 (or serve with --truncate)",
) -> Iterator[None]:
    """Gives an error of `embed` or `classify` the request's names for an input and for its cut."""
    try:
        yield
    except InputError as error:
        reason = with_way_to_cut(error.reason, way).replace("truncate_to", "truncate_prompt_tokens")
        place = "" if error.request is None else f"{name} {error.request}: "
        raise HTTPError(400, place + reason, field) from None


def check_reply_size(numbers: int, field: str = "max_tokens") -> None:
    """A reply is held in memory until it is sent, so this bounds what one request can take."""
    if numbers > MAX_REPLY_NUMBERS:
        raise HTTPError(
            413,
            f"the reply could hold {numbers} numbers, counting each sample, but the limit is "
            f"{MAX_REPLY_NUMBERS}; ask for fewer tokens, samples or alternatives at once",
            field,
        )


def public_name(name: str) -> str:
    """A hub id as it is, and a path as its last part. Clients need not know this machine."""
    path = os.path.expanduser(name)
    is_local = os.path.isabs(path) or os.path.exists(path)
    return os.path.basename(os.path.abspath(path)) if is_local else name


class TokenText:
    """Tokens as the strings that replies hold. Without a tokenizer, all text is empty."""

    def __init__(self, model: Model) -> None:
        self.tokenizer = None
        if model.tokenizer is not None:
            for_encoder = model.is_encoder or model.is_encoder_decoder
            self.tokenizer = Tokenizer(model.tokenizer, model.info["add_bos"], for_encoder)
        self._names = np.array([self.name(token) for token in range(model.vocab_size)], object)
        # Each token's text within a longer one. One that is bytes has None, since that depends.
        self._texts = np.array(list(map(self._text, range(model.vocab_size))), object)
        # Whether each token's name is also its text, wherever it stands.
        self._is_literal = np.zeros(model.vocab_size, np.bool_)
        if self.tokenizer and self.tokenizer.decodes_each_alone:
            self._is_literal[:] = [not name.startswith("token_id:") for name in self._names]

    def required_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError("this model has no tokenizer; send ids, or serve it with --tokenizer")
        return self.tokenizer

    def echo(self, prompt: str | list[int], final: bool = True) -> str:
        """The prompt as text. Unless it is `final`, an incomplete last character is left out."""
        if isinstance(prompt, str):
            return prompt
        return self._detokenize(prompt, final)[0] if self.tokenizer else ""

    def echo_with_offsets(
        self, prompt: str | list[int], ids: Ids, final: bool = True
    ) -> tuple[str, list[int]]:
        """The `echo`, and the character at which each of the prompt's `ids` starts."""
        if self.tokenizer is None or not prompt:
            return "", [0] * len(ids)
        if not isinstance(prompt, str):
            return self._detokenize(prompt, final)
        starts, ends = token_spans(self.tokenizer, prompt).T
        # Some tokenizers leave a token's leading space out of its offsets.
        starts = np.minimum(starts, np.append(0, ends)[:-1])
        return prompt, [0] * (len(ids) - len(starts)) + list(starts.tolist())

    def name(self, token: int, as_id: bool = False) -> str:
        if self.tokenizer is None or as_id:
            return f"token_id:{token}"
        return self.tokenizer.token_name(token)

    def names(self, ids: Ids, as_ids: bool = False) -> Any:
        """The `name` of each id, in lists of the same shape."""
        return (np.char.add("token_id:", ids.astype(str)) if as_ids else self._names[ids]).tolist()

    def decoded(self, first: int, rows: Ids) -> Iterator[list[str]]:
        """The text of each id in each row, after `first` and the first ids of the earlier rows.

        A token that ends inside a character is empty, and the one that completes it has all of it.
        """
        held = self._with_bytes(b"", first)[1] if self._texts[first] is None else b""
        for row in rows:
            texts, before = self._texts[row].tolist(), held
            held = b""
            if None in texts:
                for place in [place for place, text in enumerate(texts) if text is None]:
                    texts[place], rest = self._with_bytes(before, row.item(place))
                    held = held if place else rest
            yield texts

    def _with_bytes(self, held: bytes, token: int) -> tuple[str, bytes]:
        """A token's text after the bytes that are held back, and those that are held back then."""
        data = held + self.required_tokenizer().token_bytes(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        return ("", data) if used < len(data) < _MOST_HELD_BYTES else (text, data[used:])

    def _text(self, token: int) -> str | None:
        if self.tokenizer is None:
            return ""
        if self.tokenizer.raw_bytes(token) is not None:
            return None
        name = self._names[token]
        return self.tokenizer.token_bytes(token).decode() if name.startswith("token_id:") else name

    def _detokenize(self, prompt: list[int], final: bool) -> tuple[str, list[int]]:
        ids = np.array(prompt, np.int32)
        if not self._is_literal[ids].all():
            return detokenize(self.required_tokenizer(), prompt, final=final)
        pieces = self.names(ids)
        return "".join(pieces), list(accumulate(map(len, pieces), initial=0))[:-1]


def json_logprobs(logprobs: Floats) -> Any:
    """The values as lists of floats."""
    return _finite(logprobs).tolist()


def _finite(logprobs: Floats) -> Floats:
    """Among the top k, the head gives a banned token about -1e30."""
    return np.where(logprobs < -1e29, _BANNED, logprobs)


def prompt_logprobs(text: TokenText, ids: Ids, score: Score, top: int) -> Iterator[Any]:
    """vLLM's entry for each of a prompt's `ids`. They are made as they are encoded, to save memory.

    The prompt's own token is the first key, which is the only one that Inspect reads.
    """
    assert score.token_ranks is not None
    own = slice(len(ids) - 1)  # The score may go on to a new token.
    tokens, logprobs = score.token_ids[own, None], score.token_logprobs[own, None]
    if top:
        assert score.top_ids is not None
        assert score.top_logprobs is not None
        tokens = np.hstack([tokens, score.top_ids[own, :top]])
        logprobs = np.hstack([logprobs, score.top_logprobs[own, :top]])
    yield None  # Nothing predicts the first token.
    ranks, texts = score.token_ranks[own].tolist(), text.decoded(ids.item(0), tokens)
    for row, values, rank, decoded in zip(tokens, _finite(logprobs), ranks, texts, strict=True):
        columns = row.tolist(), values.tolist(), (rank, *range(1, top + 1)), decoded
        yield {
            token: {"logprob": logprob, "rank": place, "decoded_token": piece}
            for token, logprob, place, piece in zip(*columns, strict=True)
        }


async def json_response(size: int, reply: Any) -> Response:
    """FastAPI's own encoder would walk a long reply on the event loop."""
    return Response(await sized_work(size, lambda: to_json(reply)), media_type="application/json")


def reply_head(kind: str, model: str, id_prefix: str) -> dict[str, Any]:
    identity = f"{id_prefix}{uuid.uuid4()}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": model}


class Envelope:
    """The fields around the choices, which all events of a stream repeat."""

    def __init__(self, kind: str, model: str, id_prefix: str = "") -> None:
        self._head = reply_head(kind, model, id_prefix)

    def encode(self, choices: Iterable[dict[str, Any]], **fields: Any) -> bytes:
        # They are encoded one by one: as Python objects, all would take ten times the memory.
        encoded = b",".join(map(to_json, choices))
        return b'%s,"choices":[%s]}' % (to_json(self._head | fields)[:-1], encoded)

    async def response(
        self, size: int, choices: Iterable[dict[str, Any]], **fields: Any
    ) -> Response:
        """`size` is about how many numbers the reply holds. `choices` may be read on a thread."""
        is_wanted = True
        try:
            wanted = takewhile(lambda _: is_wanted, choices)
            content = await sized_work(size, lambda: self.encode(wanted, **fields))
        finally:
            is_wanted = False  # If the client has left, the thread stops at the next choice.
        return Response(content, media_type="application/json")


def event(data: bytes) -> bytes:
    return b"data: %s\n\n" % data


class EventStream(Response):
    """Server-sent events. The headers wait for the first, so an early failure gets its status."""

    def __init__(self, events: AsyncIterator[bytes]) -> None:
        self._events, self.background = events, None
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # Otherwise nginx holds the events back.
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        data: bytes | None = await anext(self._events)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while data is not None:
            await send({"type": "http.response.body", "body": event(data), "more_body": True})
            await asyncio.sleep(0)  # Neither call need wait, and other requests must get a turn.
            data = await anext(self._events, None)
        await send({"type": "http.response.body", "body": event(b"[DONE]")})
