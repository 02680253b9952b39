"""lm-eval's own back ends as `logitpack eval` runs them: `hf`, and the clients for a server."""

import collections
import functools
import logging
import uuid
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import hash_args
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI

from logitpack.arguments import integer
from logitpack.checkpoints.origin import Origin
from logitpack.errors import Error, InputError
from logitpack.integrations.lm_eval.caching import (
    KeyedLM,
    digest,
    settings_of,
    template_name,
    tensor_digest,
)
from logitpack.integrations.transformers_arguments import describes_encoder

_log = logging.getLogger("logitpack")
# A run may resume with other values of these. The weights stand for those that name files.
_INCIDENTAL_TO_HF = {"batch_size", "cache_dir", "max_batch_size", "pretrained", "token"}
_ANYWAY = "--model hf would run it anyway"
_SEEDS = 2**31  # Any server takes a seed below this.
# It is odd, so that a prompt's seeds all differ, and large, so that runs with nearby seeds do too.
_SEED_STEP = 1_327_217_885
# A run may resume with other values of these.
_INCIDENTAL_TO_CLIENTS = {
    *("auth_token", "batch_size", "ca_cert_path", "device", "header", "max_batch_size"),
    *("max_retries", "num_concurrent", "timeout", "verify_certificate"),
}


class KeyedHFLM(KeyedLM, HFLM):  # type: ignore[misc]
    """It differs from `hf` only in the keys of its caches."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._arguments = {k: v for k, v in arguments.items() if k not in _INCIDENTAL_TO_HF}

    @property
    def tokenizer_name(self) -> str:
        return template_name(self.tokenizer, self.chat_template_args)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> Any:
        self._begin_call(requests)
        return super().generate_until(requests, disable_tqdm)

    def _identity(self) -> Any:
        return ["hf", self._fingerprint, self._arguments, self.max_length]

    @functools.cached_property
    def _fingerprint(self) -> str:
        try:
            weights = {n: tensor_digest(n, each) for n, each in self.model.state_dict().items()}
        except InputError:
            _log.warning("hf's weights are offloaded or sharded, so this run cannot be resumed")
            return uuid.uuid4().hex
        adapters = [each.to_dict() for each in getattr(self.model, "peft_config", {}).values()]
        settings = settings_of(self.model.config.to_dict(), self.model)
        return Origin({}, (digest([weights, adapters, settings]),)).fingerprint(self.tokenizer)


class FallbackLM(KeyedHFLM):
    """Takes over a run that logitpack refused. It loads the model that logitpack would have."""

    def __init__(self, **arguments: Any) -> None:
        try:
            super().__init__(**arguments)
        except Error:
            raise
        except (AttributeError, ImportError, OSError, TypeError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"hf cannot load the model either: {cause:.300}") from error

    def _create_model(self, *arguments: Any, **options: Any) -> None:
        if any("Classification" in name for name in self.config.architectures or ()):
            raise InputError(f"this model is a classifier, which cannot score text; {_ANYWAY}")
        if describes_encoder(self.config):
            raise InputError(
                f"this model is an encoder, which hf would mistake for a decoder; {_ANYWAY}"
            )
        if getattr(self.config.get_text_config(), "attn_logit_softcapping", None):
            options.setdefault("attn_implementation", "eager")  # The default leaves out the cap.
        loader: Any = self.AUTO_MODEL_CLASS  # type: ignore[has-type]
        load = functools.partial(_load_without_missing_weights, loader)
        self.AUTO_MODEL_CLASS = SimpleNamespace(from_pretrained=load)
        try:
            super()._create_model(*arguments, **options)
        finally:
            self.AUTO_MODEL_CLASS = loader
        # `hf` ties the weights again, which under transformers 5 discards Flan-T5's own head.
        self._model.tie_weights = lambda: None


def _load_without_missing_weights(loader: Any, name: str, **options: Any) -> Any:
    model, report = loader.from_pretrained(name, output_loading_info=True, **options)
    if missing := report["missing_keys"]:
        raise InputError(
            f"the checkpoint lacks {min(missing)}, so hf would score with random weights; "
            f"name a whole language model ({_ANYWAY})"
        )
    return model


class _Client(KeyedLM):
    """A server gives one sample for one prompt and seed, so each repeat gets a seed of its own."""

    def __init__(self, **arguments: Any) -> None:
        # lm-eval has just seeded torch from --seed. Its default is also that of the client.
        arguments.setdefault("seed", torch.initial_seed() % _SEEDS)
        super().__init__(**arguments)
        self._arguments = {k: v for k, v in arguments.items() if k not in _INCIDENTAL_TO_CLIENTS}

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
