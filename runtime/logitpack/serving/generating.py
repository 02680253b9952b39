"""Generation, for every route that generates."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from logitpack.api.frontend import LogprobOptions
from logitpack.api.generation import Completion
from logitpack.api.sampling_options import Prompt, checked_prompt
from logitpack.arrays import Ids
from logitpack.serving.bodies import SamplingBody
from logitpack.serving.limits import Refusal
from logitpack.serving.order import Order
from logitpack.serving.service import Service

# The seeds of a prompt's samples lie this far apart, so nearby seeds have no samples in common.
_SEED_STRIDE = 0x9E3779B97F4A7C15


class Sampling:
    """A request's options, checked against the model. Sample s of prompt p has index p * n + s."""

    def __init__(
        self, service: Service, body: SamplingBody, top_logprobs: int = 0, echo: bool = False
    ) -> None:
        self._body, self._frontend = body, service.frontend
        self._echo, vocab = echo, service.model.vocab_size
        self.options = LogprobOptions(min(top_logprobs, vocab))
        self._stop = [string for string in body.stop if string]
        for name in ("logit_bias", "stop_token_ids"):
            if strays := [each for each in getattr(body, name) if not 0 <= int(each) < vocab]:
                message = f"{name}: this model's ids are 0 to {vocab - 1}, so not {strays[0]}"
                raise Refusal(400, message, name)

    def prompt(self, context: Ids, max_tokens: int) -> Prompt:
        body = self._body
        prompt = checked_prompt(
            self._frontend,
            context,
            max_new_tokens=max_tokens,
            stop=self._stop,
            temperature=body.temperature,
            seed=body.seed,
        )
        return replace(prompt, sampling=replace(prompt.sampling, **self._shared))

    def completion(self, prompt: Prompt) -> Completion:
        skip = self._body.skip_special_tokens
        return Completion(self._frontend, prompt, self.options, skip, self._echo)

    async def tokens(
        self, order: Order, prompts: Sequence[Prompt]
    ) -> AsyncIterator[tuple[int, Completion]]:
        """A sample and its index, each time that it has gained a token."""
        n, running = self._body.n, dict[int, Completion]()
        requests = [
            _for_sample(prompt, sample).request(self._frontend, self.options)
            for prompt in prompts
            for sample in range(n)
        ]
        async for output in order.outputs(requests, lambda index: index // n):
            index = output.request
            if index not in running:
                running[index] = self.completion(prompts[index // n])
            running[index].add(output)
            if running[index].finish_reason:
                order.abort(index)
            yield index, running[index]

    async def finished(self, order: Order, prompts: Sequence[Prompt]) -> list[Completion]:
        samples = {index: each async for index, each in self.tokens(order, prompts)}
        return [samples[index] for index in range(len(samples))]

    @cached_property
    def _shared(self) -> dict[str, Any]:
        """The fields of `SamplingParams` that are the same for every prompt."""
        body = self._body
        return {
            "eos_ids": self._frontend.eos_ids.union(body.stop_token_ids),
            "top_k": max(body.top_k, 0),
            "top_p": body.top_p,
            "min_p": body.min_p,
            "repetition_penalty": body.repetition_penalty,
            "presence_penalty": body.presence_penalty,
            "frequency_penalty": body.frequency_penalty,
            "logit_bias": tuple((int(token), bias) for token, bias in body.logit_bias.items()),
        }


def _for_sample(prompt: Prompt, sample: int) -> Prompt:
    """`Model.generate` seeds later samples differently. Each keeps what release 0.1.0 gave."""
    seed, *rest = prompt.sampling.seed
    sampling = replace(prompt.sampling, seed=((seed + sample * _SEED_STRIDE) % 2**64, *rest))
    return replace(prompt, sampling=sampling)
