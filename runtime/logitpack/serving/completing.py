"""Turns an OpenAI completion request into tasks, and their results into choices."""

from asyncio import Future
from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from logitpack.arrays import Ids
from logitpack.results import Generation, Score, TokenScores
from logitpack.serving.bodies import Body, SamplingBody
from logitpack.serving.limits import MAX_LOGPROBS, MAX_REPLY_LOGPROBS, Refusal
from logitpack.serving.service import Order, Service
from logitpack.serving.tasks import Generating, Scoring

# To score it is to learn what the model expects next, from the packs that score the prompt.
_ANY_TOKEN = np.zeros(1, np.int32)


class StreamOptions(Body):
    include_usage: bool = False


class CompletionBody(SamplingBody):
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_new_tokens: int | None = Field(None, ge=0)  # lm-eval passes it on from some tasks
    model: str = ""
    user: str = ""
    # Clients send these unasked, so they are taken where they change nothing.
    best_of: int = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: dict[str, float] = Field(default_factory=dict)
    suffix: str = ""
    num_beams: Literal[1] = 1

    @model_validator(mode="after")
    def _settle(self) -> Self:
        for name in ("frequency_penalty", "presence_penalty", "logit_bias", "suffix"):
            if getattr(self, name):
                raise Refusal(400, f"{name}: this server lacks that option; leave it out", name)
        if self.best_of not in (1, self.n):
            raise Refusal(400, "best_of: ask for n samples and choose among them", "best_of")
        if self.max_new_tokens is not None:
            self.max_tokens = self.max_new_tokens
        return self

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    @property
    def needs_only_scoring(self) -> bool:
        """True of lm-eval's requests: one greedy token can be read from the prompt's scores."""
        is_greedy = self.temperature == 0 and self.repetition_penalty == 1
        return self.scores_prompt and self.max_tokens == 1 and is_greedy


def check(service: Service, body: CompletionBody, prompts: list[Ids]) -> None:
    model = service.model
    if body.scores_prompt:
        service.require_decoder_only("echo with logprobs")
    for index, prompt in enumerate(prompts):
        if model.is_encoder_decoder:
            fits = max(len(prompt), body.max_tokens) <= model.max_length
        else:  # the last token is never fed, and a lone new token never gets in the way of scoring
            fits = len(prompt) + body.max_tokens * (body.max_tokens > 1) <= model.max_length + 1
        if not fits:
            raise Refusal(
                400,
                f"prompt {index} has {len(prompt)} tokens and max_tokens is {body.max_tokens}, too "
                f"many for the model's max_length of {model.max_length}; ask for fewer (in "
                "lm-eval, set max_length), or raise --max-length",
                "prompt",
            )
    tokens = sum(len(prompt) * body.echo + body.max_tokens for prompt in prompts) * body.n
    if body.logprobs is not None and tokens * (body.logprobs + 1) > MAX_REPLY_LOGPROBS:
        raise Refusal(
            413,
            f"the reply could hold over {MAX_REPLY_LOGPROBS} log-probabilities; "
            "send fewer prompts at once, or lower logprobs",
            "logprobs",
        )


class Completion:
    """The choices for one prompt. Making it submits their tasks."""

    def __init__(self, service: Service, order: Order, body: CompletionBody, index: int) -> None:
        self._service, self._body, self._index = service, body, index
        self._prompt = prompt = order.prompts[index]
        self._top = top = min(body.logprobs or 0, service.model.vocab_size)
        self._echoed: Future[Score] | None = None
        self._next: Future[Score] | None = None  # its last entry follows the prompt
        self._samples: list[Future[Generation]] = []

        has_room = len(prompt) <= service.model.max_length
        if body.scores_prompt:
            rest = np.append(prompt[1:], _ANY_TOKEN) if has_room else prompt[1:]
            self._echoed = order.submit(index, Scoring(prompt[:1], rest, max(top, 1)))
        if body.needs_only_scoring:
            slid = Scoring(prompt[1:], _ANY_TOKEN, max(top, 1))
            self._next = self._echoed if has_room else order.submit(index, slid)
        elif body.max_tokens:
            tasks = (Generating(prompt, body.options(sample), top) for sample in range(body.n))
            self._samples = [order.submit(index, task) for task in tasks]

    @property
    def generated(self) -> int:
        if self._next:
            return self._body.n
        return sum(len(sample.result().token_ids) for sample in self._samples)

    def choices(self) -> Iterator[dict[str, Any]]:
        body, given = self._body, self._body.prompt[self._index]
        echo = ""
        if body.echo:
            echo = given if isinstance(given, str) else self._service.text.decode(given)
        for sample in range(body.n):
            new = self._samples[sample].result() if self._samples else self._greedy_token()
            yield {
                "index": self._index * body.n + sample,
                "text": echo + ((new and new.text) or ""),
                "logprobs": None if body.logprobs is None else self._logprobs(echo, new),
                "finish_reason": new.finish_reason if new else "length",
                "truncated": bool(new and new.truncated),
            }

    def _greedy_token(self) -> Generation | None:
        if self._next is None:
            return None
        score = self._next.result()
        assert score.top_ids is not None
        assert score.top_logprobs is not None
        token, text, stopped = int(score.top_ids[-1, 0]), "", True
        if token not in self._service.info["eos_token_ids"]:
            stop = self._body.stop_strings
            text, stopped = self._service.text.continuation(self._prompt, token, stop)
        return Generation(
            context_ids=self._prompt,
            token_ids=score.top_ids[-1, :1],
            token_logprobs=score.top_logprobs[-1, :1],
            top_ids=score.top_ids[-1:],
            top_logprobs=score.top_logprobs[-1:],
            text=text,
            finish_reason="stop" if stopped else "length",
            truncated=self._next is not self._echoed,
        )

    def _logprobs(self, echo: str, new: Generation | None) -> dict[str, Any]:
        text = self._service.text
        entries: list[tuple[str, float | None, dict[str, float] | None]] = []
        offsets: list[int] = []
        if self._echoed:
            ids = self._prompt.tolist()
            entries.append((text.name(ids[0]), None, None))  # nothing predicts the first token
            entries += self._entries(self._echoed.result(), len(ids) - 1)
            offsets += text.prompt_offsets(self._body.prompt[self._index], ids)
        if new:
            entries += self._entries(new, len(new.token_ids))
            starts = text.answer_offsets(self._prompt, new.token_ids.tolist(), new.text or "")
            offsets += (len(echo) + at for at in starts)
        return {
            "tokens": [entry[0] for entry in entries],
            "token_logprobs": [entry[1] for entry in entries],
            "top_logprobs": [entry[2] for entry in entries],
            "text_offset": offsets,
        }

    def _entries(
        self, scores: TokenScores, count: int
    ) -> Iterator[tuple[str, float, dict[str, float]]]:
        name = self._service.text.name
        top_ids, top_logprobs = (
            (np.empty((count, 0)) if each is None else each[:, : self._top]).tolist()
            for each in (scores.top_ids, scores.top_logprobs)
        )
        tokens, logprobs = scores.token_ids[:count].tolist(), scores.token_logprobs.tolist()
        for token, logprob, ids, values in zip(
            tokens, logprobs, top_ids, top_logprobs, strict=False
        ):
            top = {name(int(each)): value for each, value in zip(ids, values, strict=True)}
            top.setdefault(name(token), logprob)
            yield name(token), logprob, top
