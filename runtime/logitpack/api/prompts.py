"""`score_prompts`: every position of a prompt and the token after it, as servers are asked for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from logitpack.api import Frontend, LogprobOptions
from logitpack.api.generate import each_sample, with_defaults
from logitpack.api.score import as_score, no_outputs
from logitpack.arguments import each_request, listed
from logitpack.arrays import Ids
from logitpack.engine.call import Call, Pending
from logitpack.engine.request import Request, RequestOutput, TokenOutputs
from logitpack.errors import InputError
from logitpack.options import SAMPLING_OPTIONS, SamplingParams, checked_sampling
from logitpack.results import Score

# Scoring any token after a prompt gives the distribution there, with no decode step.
_ANY_TOKEN = np.zeros(1, np.int32)


def score_prompts(
    frontend: Frontend, given: Any, options: LogprobOptions, next_token: Mapping[str, Any] | None
) -> Pending[list[Score]]:
    frontend.require("generate")
    if frontend.is_encoder_decoder:
        raise InputError("a model with an encoder does not predict its prompt; score pairs")
    limit = frontend.max_length
    prompts = frontend.inputs.prompts(listed("prompts", given), truncate=False)
    each_request(lambda ids: _check_length(ids, limit), prompts)
    params = None if next_token is None else _checked(next_token, frontend.architecture.vocab)
    is_greedy = params is not None and params.takes_argmax(0)

    def with_next(ids: Ids, context_length: int) -> Request:
        assert params
        continuation = np.concatenate([ids[context_length:], _ANY_TOKEN])
        request = frontend.request(ids[:context_length], options.spec, continuation)
        if not is_greedy:
            (request.last_sampling,) = each_sample(with_defaults(frontend, params), ids, 1)
        return request

    def requests_for(ids: Ids) -> list[Request]:
        if params and len(ids) <= limit:
            return [with_next(ids, 1)]
        own = [frontend.request(ids[:1], options.spec, ids[1:])] if len(ids) > 1 else []
        # The prompt fills the model, so the next token cannot see its first.
        return [*own, with_next(ids[1:], limit)] if params else own

    groups = list(map(requests_for, prompts))
    owners = [index for index, own in enumerate(groups) for _ in own]
    found: dict[int, TokenOutputs] = {}

    def add(output: RequestOutput) -> None:
        found[output.request] = output.values

    def scores() -> list[Score]:
        parts = (found.pop(index) for index in range(len(owners)))
        results = []
        for ids, own in zip(prompts, groups, strict=True):
            values = TokenOutputs.concatenate([next(parts) for _ in own] or [no_outputs(options)])
            if is_greedy:
                values = _with_first_choice_last(values)
            results.append(as_score(ids[:1], values.token_ids, values, options, len(own) > 1, None))
        return results

    requests = [request for own in groups for request in own]
    return Pending(Call(frontend.client, requests, input_of=owners.__getitem__), add, scores)


def _check_length(ids: Ids, limit: int) -> None:
    if len(ids) > limit + 1:  # The last token is predicted, and need not be fed.
        raise InputError(
            f"it has {len(ids)} tokens, but max_length is {limit}; "
            f"shorten it, or raise that (--max-length {len(ids)})"
        )


def _checked(given: Any, vocab: int) -> SamplingParams:
    if not isinstance(given, Mapping):
        raise InputError(
            f"next_token must be a dict of generate's options, or {{}}, not {given!r:.60}"
        )
    if unknown := given.keys() - SAMPLING_OPTIONS.keys():
        raise InputError(f"next_token has {min(unknown)!r}, which is no option of generate")
    return checked_sampling(given, vocab)


def _with_first_choice_last(values: TokenOutputs) -> TokenOutputs:
    """The arrays are changed in place, since no other request has these positions of them."""
    values.token_ids[-1], values.logprobs[-1] = values.top_ids[-1, 0], values.top_logprobs[-1, 0]
    if values.ranks is not None:
        values.ranks[-1] = 1
    return values
