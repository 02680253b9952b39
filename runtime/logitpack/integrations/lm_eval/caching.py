"""Keeps models apart in lm-eval's two caches, whose own keys do not identify a model."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Sequence, Set
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, CacheHook, hash_args

_METHODS = ("generate_until", "loglikelihood", "loglikelihood_rolling")


def digest(facts: Any) -> str:
    text = json.dumps(facts, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _plain(value: Any) -> Any:
    """The order of a set differs from one process to the next."""
    return sorted(value) if isinstance(value, Set) else str(value)


def template_name(tokenizer: Any, options: Any) -> str:
    """The `tokenizer_name` under which `--cache_requests` stores prompts in a chat template."""
    template = getattr(tokenizer, "chat_template", None)
    special_tokens = getattr(tokenizer, "special_tokens_map", None)
    name = str(getattr(tokenizer, "name_or_path", "")).replace("/", "__")
    return f"{name}-{digest([template, special_tokens, options])}"


class KeyedLM(LM):  # type: ignore[misc]
    """A back end whose keys in a `--use_cache` file start with a digest of its model."""

    _model_key: str | None = None
    _sample_keys: Set[str] = frozenset()

    @abstractmethod
    def _identity(self) -> Any:
        """Everything besides the request that decides an answer."""

    def _follow(self) -> None:
        """Catch up with a model that can change between calls."""

    def _begin_call(self, requests: Sequence[Instance] = ()) -> None:
        self._follow()
        if self.cache_hook.dbdict is None:
            return
        self._model_key = digest(self._identity())
        # lm-eval knows a sample only by `do_sample`, and would give every repeat the stored one.
        self._sample_keys = {
            hash_args("generate_until", each.args)
            for each in requests
            if self._is_sampled(each.args[1])
        }

    def _is_sampled(self, gen_kwargs: dict[str, Any]) -> bool:
        return bool(gen_kwargs.get("do_sample", gen_kwargs.get("temperature")))

    def __getattribute__(self, name: str) -> Any:
        # `CachingLM` fetches the method, reads the cache, and calls the method only on a miss.
        # This is therefore the one sign that it is about to read, perhaps for new weights.
        if name in _METHODS:
            self._model_key = None
        return super().__getattribute__(name)

    def set_cache_hook(self, cache_hook: CacheHook) -> None:
        super().set_cache_hook(cache_hook)
        if cache_hook.dbdict is not None:
            cache_hook.dbdict.encode_key = self._cache_key

    def _cache_key(self, key: str) -> str:
        if self._model_key is None:
            self._begin_call()
        return f"{self._model_key}:{'sample:' if key in self._sample_keys else ''}{key}"
