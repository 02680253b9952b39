"""OpenAI's text completions: echoed prompts with their scores, and what follows them."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
from fastapi import Response
from pydantic import Field, model_validator

from logitpack.api.generation import Completion
from logitpack.arrays import Ids
from logitpack.engine.request import RequestOutput, TokenOutputs
from logitpack.results import Generation, GenerationChunk
from logitpack.serving.bodies import OpenAIBody, Prompts
from logitpack.serving.generating import Sampling
from logitpack.serving.limits import (
    MAX_LOGPROBS,
    Refusal,
    check_reply_size,
    longer_model,
    sized_work,
)
from logitpack.serving.order import Order
from logitpack.serving.replies import Envelope, EventStream, alternatives, json_logprobs, usage
from logitpack.serving.service import Service

# Scoring any token after a prompt also gives the model's first choices there, with no decode step.
_ANY_TOKEN = np.zeros(1, np.int32)


class CompletionBody(OpenAIBody):
    prompt: Prompts
    max_tokens: int = Field(16, ge=0)
    max_new_tokens: int | None = Field(None, ge=0)  # lm-eval passes it on from some tasks
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    # Clients send these unasked, so they are taken where they change nothing.
    best_of: int = 1
    suffix: str = ""

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.suffix:
            raise Refusal(400, "suffix: this server lacks that option; leave it out", "suffix")
        if self.best_of not in (1, self.n):
            raise Refusal(400, "best_of: ask for n samples and choose among them", "best_of")
        if self.max_new_tokens is not None:
            self.max_tokens = self.max_new_tokens
        return self

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None


class TextCompletion:
    """One request. Its prompts are scored first, so generation finds them in the prefix cache."""

    def __init__(
        self, service: Service, order: Order, body: CompletionBody, prompts: list[Ids]
    ) -> None:
        self._service, self._order, self._body, self._ids = service, order, body, prompts
        self._check()
        self._sampling = Sampling(service, body, body.logprobs or 0, body.echo)
        self._envelope = Envelope("cmpl-", "text_completion", service.info["name"])
        self._scores: list[TokenOutputs] = []  # of each prompt, from its second token on
        self._prompt_tokens = sum(map(len, prompts))

    async def reply(self) -> Response:
        body = self._body
        if body.stream:
            return EventStream(self._events())
        await self._score()
        samples = {index: each async for index, each in self._tokens()}
        results = {index: each.result() for index, each in samples.items()}
        made = sum(len(each.token_ids) for each in results.values())

        def choices() -> Iterator[dict[str, Any]]:
            for index, choice in self._echoes():
                if index in samples:
                    self._extend(choice, len(choice["text"]), samples[index], results[index])
                yield choice

        size = (self._prompt_tokens * body.echo * body.n + made) * ((body.logprobs or 0) + 1)
        return await self._envelope.whole(size, choices(), usage=usage(self._prompt_tokens, made))

    async def _events(self) -> AsyncIterator[bytes]:
        """For each choice, an event with the echo, and then one for each token."""
        body, made = self._body, 0
        await self._score()
        echoes, starts = self._echoes(), list[int]()
        for ids in self._ids:
            for _ in range(body.n):
                _, choice = await sized_work(len(ids) * body.echo, echoes.__next__)
                starts.append(len(choice["text"]))
                if body.echo or not body.max_tokens:
                    yield self._envelope.around([choice])
        lengths = [0] * len(starts)  # of the new text that has been sent
        async for index, completion in self._tokens():
            choice, chunk = self._empty(index), completion.last_chunk()
            self._extend(choice, starts[index], completion, chunk, lengths[index])
            lengths[index] += len(choice["text"])
            made += 1
            yield self._envelope.around([choice])
        if body.stream_options.include_usage:
            yield self._envelope.around([], usage=usage(self._prompt_tokens, made))

    def _check(self) -> None:
        body, model = self._body, self._service.model
        if body.scores_prompt:
            self._service.require_decoder_only("echo with logprobs")
        for index, ids in enumerate(self._ids):
            if model.is_encoder_decoder:
                needed = max(len(ids), body.max_tokens)
            else:  # The last token is never fed, and a lone new token does not hinder scoring.
                needed = len(ids) + body.max_tokens * (body.max_tokens > 1) - 1
            if needed > model.max_length:
                # At exactly that length, generating would drop the prompt's first token.
                needed += body.max_tokens > 1 and not model.is_encoder_decoder
                raise Refusal(
                    400,
                    f"prompt {index} has {len(ids)} tokens and max_tokens is {body.max_tokens}, "
                    f"too many for the model's max_length of {model.max_length}; ask for "
                    f"{needed - model.max_length} fewer (in lm-eval, set "
                    f"max_length={model.max_length}), or {longer_model(needed)}",
                    "prompt",
                )
        if body.logprobs is not None:
            tokens = sum(len(ids) * body.echo + body.max_tokens for ids in self._ids)
            check_reply_size(tokens * body.n, body.logprobs)

    async def _score(self) -> None:
        """A prompt that leaves room gets one more position, which shows what would follow it."""
        if self._body.scores_prompt:
            frontend, spec = self._service.frontend, self._sampling.options.spec
            most = frontend.max_length
            self._scores = await self._order.results(
                [
                    frontend.request(ids[:1], spec, np.append(ids[1:], _ANY_TOKEN)[:most])
                    for ids in self._ids
                ]
            )

    async def _tokens(self) -> AsyncIterator[tuple[int, Completion]]:
        body, sampling = self._body, self._sampling
        if not body.max_tokens:
            return
        prompts = [sampling.prompt(ids, body.max_tokens) for ids in self._ids]
        if not (self._scores and body.max_tokens == 1 and prompts[0].sampling.takes_argmax(0)):
            async for each in sampling.tokens(self._order, prompts):
                yield each
            return
        # This is lm-eval's request. Its one greedy token can be read from the prompt's scores.
        frontend, spec = self._service.frontend, sampling.options.spec
        full = [index for index, ids in enumerate(self._ids) if len(ids) > frontend.max_length]
        shifted = [frontend.request(self._ids[index][1:], spec, _ANY_TOKEN) for index in full]
        cut = dict(zip(full, await self._order.results(shifted, full.__getitem__), strict=True))
        for index, prompt in enumerate(prompts):
            last = cut.get(index, self._scores[index]).at(slice(-1, None))
            best = last._replace(token_ids=last.top_ids[:, 0], logprobs=last.top_logprobs[:, 0])
            completion = sampling.completion(replace(prompt, truncated=index in cut))
            completion.add(RequestOutput((0, index), best))
            for sample in range(body.n):
                yield index * body.n + sample, completion

    def _empty(self, index: int) -> dict[str, Any]:
        body, fields = self._body, ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {
            "index": index,
            "text": "",
            "logprobs": None if body.logprobs is None else {name: [] for name in fields},
            "finish_reason": None if body.max_tokens else "length",
            "truncated": False,
        }

    def _echoes(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each choice as it is before its first new token."""
        body, text = self._body, self._service.text
        # New tokens may complete the prompt's last character, so it is sent with them.
        final = not body.max_tokens or self._service.model.is_encoder_decoder
        for number, (given, ids) in enumerate(zip(body.prompt, self._ids, strict=True)):
            echo, columns = "", None
            if self._scores:
                echo, offsets = text.echo_with_offsets(given, ids, final)
                values = self._scores[number].at(slice(len(ids) - 1))
                names, logprobs, top = self._columns(values, values.logprobs)
                # Nothing predicts the first token.
                columns = [text.name(ids.item(0)), *names], [None, *logprobs], [None, *top], offsets
            elif body.echo:
                echo = text.echo(given, final)
            for index in range(number * body.n, (number + 1) * body.n):
                choice = self._empty(index) | {"text": echo}
                if columns:
                    _append(choice, columns)
                yield index, choice

    def _extend(
        self,
        choice: dict[str, Any],
        start: int,
        completion: Completion,
        new: Generation | GenerationChunk,
        sent: int = 0,
    ) -> None:
        """Add the latest tokens. They follow an echo of `start` characters, and `sent` new ones."""
        text = new.text or ""
        choice["text"] += text
        choice["finish_reason"] = new.finish_reason
        choice["truncated"] = bool(new.finish_reason) and completion.truncated
        if choice["logprobs"] is not None:
            end, count = sent + len(text), len(new.token_ids)
            # The detokenizer is never given an EOS, which is at the end of the text.
            known = completion.detokenizer.offsets if completion.detokenizer else []
            offsets = known[completion.length - count :]
            offsets += [end] * (count - len(offsets))
            if new.finish_reason:
                offsets = [min(at, end) for at in offsets]
            columns = self._columns(new, new.token_logprobs)
            _append(choice, (*columns, [start + at for at in offsets]))

    def _columns(self, scores: Any, logprobs: Any) -> tuple[list[Any], ...]:
        """The name of each token, its log-probability, and the likeliest tokens in its place."""
        name, values = self._service.text.name, json_logprobs(logprobs)
        names = list(map(name, scores.token_ids.tolist()))
        rows = alternatives(scores) if self._body.logprobs else [()] * len(names)
        top = [{name(token): value for token, value in row} for row in rows]
        for own, value, row in zip(names, values, top, strict=True):
            row.setdefault(own, value)
        return names, values, top


def _append(choice: dict[str, Any], columns: tuple[list[Any], ...]) -> None:
    for column, more in zip(choice["logprobs"].values(), columns, strict=True):
        column += more
