"""lm-eval's clients for an HTTP server, as `logitpack eval` runs them."""

import collections
from dataclasses import replace
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import hash_args
from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI

from logitpack.arguments import integer
from logitpack.integrations.lm_eval.caching import KeyedLM, template_name

_SEEDS = 2**31  # Any server takes a seed below this.
# It is odd, so that a prompt's seeds all differ, and large, so that runs with nearby seeds do too.
_SEED_STEP = 1_327_217_885
# A run may resume with other values of these.
_INCIDENTAL = {
    *("auth_token", "batch_size", "ca_cert_path", "device", "header", "max_batch_size"),
    *("max_retries", "num_concurrent", "timeout", "verify_certificate"),
}


class _Client(KeyedLM):
    """A server gives one sample for one prompt and seed, so each repeat gets a seed of its own."""

    def __init__(self, **arguments: Any) -> None:
        # lm-eval has just seeded torch from --seed. Its default is also that of the client.
        arguments.setdefault("seed", torch.initial_seed() % _SEEDS)
        super().__init__(**arguments)
        self._arguments = {k: v for k, v in arguments.items() if k not in _INCIDENTAL}

    @property
    def tokenizer_name(self) -> str:
        return template_name(self.tokenizer, [self.tokenizer_backend, self.tokenized_requests])

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> Any:
        self._begin_call(requests)
        seen: collections.Counter[str] = collections.Counter()
        seeded = []
        for request in requests:
            key = hash_args("generate_until", request.args)
            seeded.append(self._with_seed(request, repeat=seen[key]))
            seen[key] += 1
        return super().generate_until(seeded, disable_tqdm)

    def _with_seed(self, request: Instance, repeat: int) -> Instance:
        """lm-eval batches only requests with equal options, so no batch changes a seed."""
        context, options, *images = request.args
        first = options.get("seed", self._seed)
        if not repeat or first is None or not self._is_sampled(options):
            return request
        seed = (integer("seed", first, -(2**63)) + repeat * _SEED_STEP) % _SEEDS
        return replace(request, arguments=(context, options | {"seed": seed}, *images))

    def _is_sampled(self, gen_kwargs: dict[str, Any]) -> bool:
        return bool(gen_kwargs.get("temperature"))  # These clients do not send `do_sample`.

    def _identity(self) -> Any:
        return [type(self).__name__, self._arguments]


class CompletionsClient(_Client, LocalCompletionsAPI):  # type: ignore[misc]
    """`--model local-completions`."""


class ChatClient(_Client, LocalChatCompletion):  # type: ignore[misc]
    """`--model local-chat-completions`."""
