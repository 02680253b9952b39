"""OpenAI's two completion routes: what each asks of the model, and the form of its reply."""

from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
from fastapi import Response

from logitpack.api.generate import Stream
from logitpack.api.lengths import length_needed, room_beside
from logitpack.arrays import Ids
from logitpack.options import SamplingParams, checked_sampling
from logitpack.results import Generation, GenerationChunk, Score
from logitpack.serving.replies import (
    MAX_REPLY_NUMBERS,
    Envelope,
    EventStream,
    HTTPError,
    check_reply_size,
    json_logprobs,
    max_length_advice,
    prompt_logprobs,
)
from logitpack.serving.requests import RequestHandle
from logitpack.serving.schemas import ChatCompletionRequest, CompletionRequest, GenerationRequest
from logitpack.text.detokenizer import Completion
from logitpack.threads import sized_work

_LOGPROB_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

_NewTokens = Generation | GenerationChunk


class _Work:
    """What the model does for one request of either route.

    Prompts are scored first. A lone new token then comes from the same forward pass, and a longer
    reply finds its prompt in the prefix cache.
    """

    def __init__(
        self,
        handle: RequestHandle,
        body: GenerationRequest,
        prompts: list[Ids],
        max_tokens: int,
        echo: bool = False,
        may_lower_max_tokens: bool = False,
    ) -> None:
        self._handle, self._body, self._prompts = handle, body, prompts
        self._model, self._echo = handle.model, echo
        self.top = _alternatives(handle, body.alternatives, body.alternatives_field)
        self.prompt_top = _alternatives(handle, body.prompt_logprobs, "prompt_logprobs")
        self.scores_echo = echo and body.alternatives is not None
        self._has_prompt_logprobs = body.prompt_logprobs is not None
        if self.scores_echo or self._has_prompt_logprobs:
            handle.require_decoder_only(
                "echo with logprobs" if self.scores_echo else "prompt_logprobs"
            )

        prompt_tokens, samples = sum(map(len, prompts)), len(prompts) * body.n
        self.usage = partial(_usage, prompt_tokens)
        # The reply has this many numbers for each new token, and about all of the prompts.
        self._per_token = max(self.top, len(body.logprob_token_ids)) + 1
        self._about_prompts = prompt_tokens * self._numbers_per_prompt_token()
        if may_lower_max_tokens:
            most = (MAX_REPLY_NUMBERS - self._about_prompts) // (samples * self._per_token)
            max_tokens = max(min(max_tokens, most), 1)
        self._max_tokens = max_tokens
        field = "logprobs" if self._per_token > 1 else "max_tokens"
        field = "prompt_logprobs" if self._has_prompt_logprobs else field
        check_reply_size(self.reply_size(samples * max_tokens), field)

        is_tempered = self._has_prompt_logprobs and handle.state.settings.tempers_prompt_logprobs
        self._temperature = (body.temperature or 1.0) if is_tempered else 1.0
        # `logprobs` are never tempered, so they cannot come from tempered scores.
        self._scores_apart = self._temperature != 1 and body.alternatives is not None
        self._sampling = body.sampling_options(handle.state.eos_ids)
        self._is_one_pass = self._scores_hold_new_token()
        # The new tokens see this many of a prompt's. One that comes with the scores takes no room.
        self.room = room_beside(self._model, 0 if self._is_one_pass else max_tokens)
        # Of each prompt, from its second token on. They may end with the new token.
        self.scores: list[Score] = []
        self._prompt_scores: list[Score] = []  # These are the ones for `prompt_logprobs`.

    def reply_size(self, generated: int) -> int:
        """How many numbers the reply holds."""
        return self._about_prompts + generated * self._per_token

    async def score(self) -> None:
        score = partial(self._model.score_prompts_async, self._prompts)
        ranks, temperature = self._has_prompt_logprobs, self._temperature
        if self._scores_apart:
            self._prompt_scores = await score(
                top_logprobs=self.prompt_top, ranks=True, temperature=temperature
            )
            ranks, temperature = False, 1.0
        if self.scores_echo or ranks:
            self.scores = await score(
                top_logprobs=max(self.top, self.prompt_top if ranks else 0),
                ranks=ranks,
                temperature=temperature,
                next_token=self._sampling if self._is_one_pass else None,
            )
            self._prompt_scores = self._prompt_scores or self.scores

    async def samples(self) -> Sequence[_NewTokens]:
        """The new tokens of each choice. Call `score` first, as for `chunks`."""
        if self._is_one_pass:
            return await self._scored_tokens()
        return await (await self._stream()).results_async() if self._max_tokens else []

    async def chunks(self) -> AsyncIterator[tuple[int, GenerationChunk]]:
        """Each new token with the index of its choice. What can be refused is refused at once."""

        async def scored() -> AsyncIterator[tuple[int, GenerationChunk]]:
            for each in enumerate(await self._scored_tokens() if self._max_tokens else []):
                yield each

        if self._is_one_pass or not self._max_tokens:
            return scored()
        stream = await self._stream()
        return ((chunk.index, chunk) async for chunk in stream)

    def prompt_fields(self, number: int) -> dict[str, Any]:
        """What vLLM adds to a reply about one of the prompts. It can be encoded only once."""
        ids, fields = self._prompts[number], dict[str, Any]()
        if self._has_prompt_logprobs:
            score, text = self._prompt_scores[number], self._handle.text
            fields["prompt_logprobs"] = prompt_logprobs(text, ids, score, self.prompt_top)
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = ids.tolist()
        return fields

    def listed(self, scores: Score | _NewTokens) -> tuple[Ids, Any]:
        """For each token, the ids of its alternatives and their log-probabilities."""
        is_chosen = self._body.logprob_token_ids and not isinstance(scores, Score)
        count = len(self._body.logprob_token_ids) if is_chosen else self.top
        if not count:
            return np.empty((len(scores.token_ids), 0), np.int32), [()] * len(scores.token_ids)
        assert scores.top_ids is not None
        assert scores.top_logprobs is not None
        return scores.top_ids[:, :count], json_logprobs(scores.top_logprobs[:, :count])

    def _numbers_per_prompt_token(self) -> int:
        body = self._body
        added = 1 if body.return_token_ids else 0
        if self._has_prompt_logprobs:
            added += 3 * (self.prompt_top + 1)  # Each token has a log-probability, rank and text.
        if isinstance(body, ChatCompletionRequest):  # Its choices do not repeat the prompt.
            return added
        return body.n * (added + (self.top + 1 if self._echo else 0))

    def _scores_hold_new_token(self) -> bool:
        body, vocab = self._body, self._model.vocab_size
        is_scored = self.scores_echo or (self._has_prompt_logprobs and not self._scores_apart)
        if not is_scored or self._max_tokens != 1 or body.logprob_token_ids:
            return False
        if body.n == 1:
            return True
        # Scoring gives one sample, which serves for all only if they are greedy.
        if body.logit_bias:  # It rules that out, and could take long to check.
            return False
        return checked_sampling(self._sampling, vocab).takes_argmax(0)

    async def _stream(self) -> Stream:
        room, chosen = max(self.room, 1), self._body.logprob_token_ids
        return await self._handle.stream(
            self._body,
            [ids[-room:] for ids in self._prompts],
            max_new_tokens=self._max_tokens,
            top_logprobs=0 if chosen else self.top,
            logprob_token_ids=chosen or None,
            after_echo=self._echo,
        )

    async def _scored_tokens(self) -> list[GenerationChunk]:
        """The one new token of each sample."""
        # Only these options bear on a token's text.
        params = SamplingParams(
            stop=self._sampling["stop"],
            eos_token_ids=frozenset(self._sampling["eos_token_ids"]),
            skip_special_tokens=self._sampling["skip_special_tokens"],
        )

        def chunk(ids: Ids, score: Score) -> GenerationChunk:
            completion = Completion(self._handle.text.tokenizer, ids, params, self._echo)
            return GenerationChunk(
                token_ids=score.token_ids[-1:],
                token_logprobs=score.token_logprobs[-1:],
                top_ids=None if score.top_ids is None else score.top_ids[-1:],
                top_logprobs=None if score.top_logprobs is None else score.top_logprobs[-1:],
                **completion.add([score.token_ids.item(-1)], is_last=True),
            )

        size = 32 * len(self.scores)  # Each takes about as long as that many numbers of a reply.
        chunks = await sized_work(size, lambda: list(map(chunk, self._prompts, self.scores)))
        return [each for each in chunks for _ in range(self._body.n)]


class TextCompletion:
    """One request. `prompts` are its ids, and `given` is what is echoed for each."""

    def __init__(
        self,
        handle: RequestHandle,
        body: CompletionRequest,
        prompts: list[Ids],
        given: Sequence[str | list[int]],
    ) -> None:
        self._body, self._prompts, self._given = body, prompts, given
        self._model, self._text = handle.model, handle.text
        self._check_lengths()
        self._work = _Work(handle, body, prompts, body.max_tokens, body.echo)
        self._names = partial(self._text.names, as_ids=body.return_tokens_as_token_ids)
        self._envelope = Envelope("text_completion", handle.state.model_name, "cmpl-")

    async def response(self) -> Response:
        work = self._work
        if self._body.stream:
            return EventStream(self._events())
        await work.score()
        samples = await work.samples()

        def choices() -> Iterator[dict[str, Any]]:
            for index, choice in enumerate(self._echoes()):
                if samples:
                    self._extend(choice, len(choice["text"]), samples[index])
                yield choice

        generated = sum(len(each.token_ids) for each in samples)
        size, usage = work.reply_size(generated), work.usage(generated)
        return await self._envelope.response(size, choices(), usage=usage)

    async def _events(self) -> AsyncIterator[bytes]:
        """For each choice, an event with what it has of its prompt, and then one for each token."""
        body, work = self._body, self._work
        await work.score()
        chunks = await work.chunks()
        tells_prompt = body.echo or body.return_token_ids or body.prompt_logprobs is not None
        echoes, echo_lengths = self._echoes(), []

        def first_event() -> bytes:
            choice = next(echoes)
            echo_lengths.append(len(choice["text"]))
            return self._envelope.encode([choice])

        for ids in self._prompts:
            for _ in range(body.n):
                if tells_prompt or not body.max_tokens:
                    yield await sized_work(len(ids), first_event)
        generated = 0
        async for index, chunk in chunks:
            generated += 1
            choice = self._empty_choice(index)
            self._extend(choice, echo_lengths[index] if body.echo else 0, chunk)
            yield self._envelope.encode([choice])
        if body.stream_options.include_usage:
            yield self._envelope.encode([], usage=work.usage(generated))

    def _check_lengths(self) -> None:
        body, limit = self._body, self._model.max_length
        for index, ids in enumerate(self._prompts):
            needed = length_needed(self._model, len(ids), body.max_tokens)
            if self._model.is_encoder_decoder:
                least = needed
            elif body.max_tokens > 1:  # With one position fewer, the prompt loses its first token.
                least = needed - 1
            else:  # The last token is never fed, and a lone new token does not hinder scoring.
                least = needed = len(ids) - 1
            if least > limit:
                raise HTTPError(
                    400,
                    f"prompt {index} has {len(ids)} tokens and max_tokens is {body.max_tokens}, "
                    f"too many for the model's max_length of {limit}; ask for {needed - limit} "
                    f"fewer (in lm-eval, set max_length={limit}), or {max_length_advice(needed)}",
                    "prompt",
                )

    def _empty_choice(self, index: int) -> dict[str, Any]:
        has_logprobs = self._body.logprobs is not None
        return {
            "index": index,
            "text": "",
            "logprobs": {name: [] for name in _LOGPROB_COLUMNS} if has_logprobs else None,
            "finish_reason": None if self._body.max_tokens else "length",
            "truncated": False,
            **({"token_ids": []} if self._body.return_token_ids else {}),
        }

    def _echoes(self) -> Iterator[dict[str, Any]]:
        """Each choice as it is before its first new token."""
        body, text, work = self._body, self._text, self._work
        # New tokens may complete the prompt's last character, so it is sent with them.
        final = not body.max_tokens or self._model.is_encoder_decoder
        for number, (given, ids) in enumerate(zip(self._given, self._prompts, strict=True)):
            echo, columns = "", None
            if work.scores_echo:
                echo, offsets = text.echo_with_offsets(given, ids, final)
                own = (column[: len(ids) - 1] for column in self._columns(work.scores[number]))
                names, logprobs, top = own
                # Nothing predicts the first token.
                columns = self._names(ids[:1]) + names, [None, *logprobs], [None, *top], offsets
            elif body.echo:
                echo = text.echo(given, final)
            for index in range(number * body.n, (number + 1) * body.n):
                choice = self._empty_choice(index) | {"text": echo} | work.prompt_fields(number)
                if columns:
                    _append_logprobs(choice, columns)
                yield choice

    def _extend(self, choice: dict[str, Any], start: int, new: _NewTokens) -> None:
        """Add new tokens, which follow an echo of `start` characters."""
        choice["text"] += new.text or ""
        choice["finish_reason"] = new.finish_reason
        is_cut = len(self._prompts[choice["index"] // self._body.n]) > self._work.room
        choice["truncated"] = bool(new.finish_reason) and is_cut
        if self._body.return_token_ids:
            choice["token_ids"] = new.token_ids.tolist()
        if choice["logprobs"] is not None:
            offsets = np.zeros_like(new.token_ids) if new.text_offsets is None else new.text_offsets
            _append_logprobs(choice, (*self._columns(new), (start + offsets).tolist()))

    def _columns(self, scores: Score | _NewTokens) -> tuple[list[Any], ...]:
        """The name of each token, its log-probability, and the alternatives in its place."""
        names, logprobs = self._names(scores.token_ids), json_logprobs(scores.token_logprobs)
        top_ids, top_logprobs = self._work.listed(scores)
        top = list(map(dict, map(zip, self._names(top_ids), top_logprobs)))
        for own, logprob, row in zip(names, logprobs, top, strict=True):
            row.setdefault(own, logprob)
        return names, logprobs, top


class ChatCompletion:
    """One request. `ids` are its messages, in the chat template."""

    def __init__(self, handle: RequestHandle, body: ChatCompletionRequest, ids: Ids) -> None:
        self._handle, self._body = handle, body
        limit = handle.model.max_length
        room = room_beside(handle.model, len(ids))
        max_tokens = body.max_tokens or max(room, 1)
        if (needed := length_needed(handle.model, len(ids), max_tokens)) > limit:
            shorter = f"set max_tokens to {room}" if 0 < room < max_tokens else "shorten them"
            # Inspect looks for the words "maximum context length", and then goes on with its task.
            raise HTTPError(
                400,
                f"the messages have {len(ids)} tokens, and with {max_tokens} more for the reply "
                f"they exceed the model's maximum context length, its max_length of {limit}; "
                f"{shorter}, or {max_length_advice(needed)}",
                "messages",
            )
        self._work = _Work(
            handle, body, [ids], max_tokens, may_lower_max_tokens=not body.max_tokens
        )
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = Envelope(kind, handle.state.model_name, "chatcmpl-")

    async def response(self) -> Response:
        work = self._work
        await work.score()
        if self._body.stream:
            return EventStream(self._events(await work.chunks()))
        samples = await work.samples()
        generated = sum(len(each.token_ids) for each in samples)
        choices = (
            self._choice(index, each, message={"role": "assistant", "content": each.text})
            for index, each in enumerate(samples)
        )
        fields = {"usage": work.usage(generated), **work.prompt_fields(0)}
        return await self._envelope.response(work.reply_size(generated), choices, **fields)

    async def _events(
        self, chunks: AsyncIterator[tuple[int, GenerationChunk]]
    ) -> AsyncIterator[bytes]:
        """For each choice, an event with the role, and then one for each token."""
        generated, opened = 0, set[int]()
        async for index, chunk in chunks:
            if index not in opened:
                fields = {} if opened else self._work.prompt_fields(0)
                opened.add(index)
                opening = {"index": index, "delta": {"role": "assistant", "content": ""}}
                choices = [opening | {"logprobs": None, "finish_reason": None}]
                size = self._work.reply_size(0) if fields else 0
                yield await sized_work(size, partial(self._envelope.encode, choices, **fields))
            generated += 1
            yield self._envelope.encode([self._choice(index, chunk, delta={"content": chunk.text})])
        if self._body.stream_options.include_usage:
            yield self._envelope.encode([], usage=self._work.usage(generated))

    def _choice(self, index: int, new: _NewTokens, **text: Any) -> dict[str, Any]:
        logprobs = self._logprobs(new) if self._body.logprobs else None
        choice = {"index": index, **text, "logprobs": logprobs, "finish_reason": new.finish_reason}
        if self._body.return_token_ids:
            choice["token_ids"] = new.token_ids.tolist()
        return choice

    def _logprobs(self, new: _NewTokens) -> dict[str, Any]:
        text, as_ids = self._handle.text, self._body.return_tokens_as_token_ids
        tokenizer = text.required_tokenizer()

        def entry(token: int, logprob: float) -> dict[str, Any]:
            raw = list(tokenizer.token_bytes(token))
            return {"token": text.name(token, as_ids), "logprob": logprob, "bytes": raw}

        top_ids, top_logprobs = self._work.listed(new)
        own = new.token_ids.tolist(), json_logprobs(new.token_logprobs)
        content = []
        for token, logprob, ids, logprobs in zip(*own, top_ids.tolist(), top_logprobs, strict=True):
            top = dict(zip(ids, logprobs, strict=True))
            if self._body.logprob_token_ids:  # As in vLLM, the token itself then comes first.
                top = {token: logprob} | top
            content.append(
                entry(token, logprob) | {"top_logprobs": list(starmap(entry, top.items()))}
            )
        return {"content": content, "refusal": None}


def _alternatives(handle: RequestHandle, count: int | None, field: str) -> int:
    """How many of the likeliest tokens to list, if the request asks for `count`."""
    vocab, most = handle.model.vocab_size, handle.state.limits.logprobs
    if (asked := vocab if count == -1 else count or 0) > most:
        raise HTTPError(
            400,
            f"{field}: this server lists at most {most} alternatives for each token; "
            f"ask for fewer, or serve with --max-logprobs {asked}",
            field,
        )
    return min(asked, vocab)


def _append_logprobs(choice: dict[str, Any], columns: tuple[list[Any], ...]) -> None:
    for name, values in zip(_LOGPROB_COLUMNS, columns, strict=True):
        choice["logprobs"][name] += values


def _usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
