"""`Model.classify`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from logitpack.api import Frontend
from logitpack.api.pool import Pooler, pending_rows
from logitpack.api.preprocess import Encoding, Preprocessor, saved_pooling, tokenizer_limit
from logitpack.arguments import each_request, flag, listed
from logitpack.arrays import NO_IDS, Floats
from logitpack.checkpoints import modules
from logitpack.checkpoints.pooling import Pooling
from logitpack.engine.call import Pending
from logitpack.engine.request import OutputSpec, Request, TokenOutputs
from logitpack.errors import InputError
from logitpack.text.inputs import checked_ids
from logitpack.text.text_pairs import Tokens, is_text_pair

_LOGITS = OutputSpec(logits=True)


class Classifier:
    """The steps of `classify`.

    The logits come from the checkpoint's head, or from a CrossEncoder's own modules: dense layers
    after a pooling, or a language model's logits for two tokens.
    """

    def __init__(self, frontend: Frontend, prompt_name: Any = None) -> None:
        saved = saved_pooling(frontend, to_classify=True)
        if saved and (reason := saved.refusal or saved.unsupported):
            raise InputError(
                f"this checkpoint's logits cannot be computed: {reason}; use sentence-transformers"
            )
        frontend.require("classify")
        self._frontend, self._config = frontend, frontend.client.origin.config
        # Before it had modules, a CrossEncoder saved its limit as the tokenizer's.
        has_limit = frontend.is_encoder or "sentence_transformers" in self._config
        pooling = saved or Pooling(max_tokens=tokenizer_limit(frontend) if has_limit else None)
        self._text = Preprocessor(frontend, pooling, bool(saved), prompt_name, add_eos=True)
        self._activation, self._score_tokens = pooling.activation, pooling.score_tokens
        if self._score_tokens:
            frontend.require("score")
            checked_ids(self._score_tokens, frontend.architecture.vocab, "its LogitScore module")
        self.may_rerank = len(frontend.labels) == 1 and (frontend.is_encoder or bool(saved))
        uses_head = not pooling.labels
        if uses_head:
            pooling = replace(pooling, modes=(frontend.family.classifier.pooling,))
        self.pooler = Pooler(frontend, pooling, uses_head, self._text.skipped)
        self._skips_padding = uses_head and pooling.modes == ("last",)
        self._padding = _padding_id(self._config) if self._skips_padding else None

    def tokens(self, items: Sequence[Any], encoding: Encoding) -> list[Tokens]:
        """`encoding` must have been applied to the front end. `request` applies `max_length`."""
        return self._text.tokens(items, encoding, pairs=True)

    def request(self, tokens: Tokens) -> Request:
        self._text.check(tokens)
        tokens = self._with_checked_types(tokens)
        if self._score_tokens:
            return Request(tokens.ids, NO_IDS, _LOGITS, salt=self._frontend.salt)
        if not self._skips_padding:
            return self.pooler.request(tokens)
        # transformers reads the last token that is not padding, or else the first token.
        last = int(np.flatnonzero(tokens.ids != self._padding).max(initial=0))
        return self.pooler.request(tokens, last)

    def logits(self, requests: list[Request], outputs: list[TokenOutputs]) -> Floats:
        if not self._score_tokens:
            return self.pooler.vectors(requests, outputs)
        logits = np.array([each.logits[-1, self._score_tokens] for each in outputs], np.float32)
        return np.asarray(logits[:, :1] - logits[:, 1:].sum(1, keepdims=True))

    def activation(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """The order of these rules is vLLM's."""
        config, problem = self._config, self._config.get("problem_type")
        if problem == "regression":
            return torch.nn.Identity()
        if problem == "multi_label_classification":
            return torch.sigmoid
        name = (
            self._activation
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        if name and problem != "single_label_classification":
            try:
                return modules.activation(name).requires_grad_(False)
            except InputError as error:
                raise InputError(
                    f"this checkpoint's scores cannot be computed: {error.reason}; "
                    "ask for its logits, with no activation"
                ) from None
        return torch.sigmoid if len(self._frontend.labels) == 1 else partial(torch.softmax, dim=-1)

    def _with_checked_types(self, tokens: Tokens) -> Tokens:
        count, types = self._frontend.architecture.token_types, tokens.token_type_ids
        if not count:
            return Tokens(tokens.ids)
        if types is not None and (largest := types.max(initial=0)) >= count:
            raise InputError(
                f"the tokenizer gives a pair the token type {largest}, but this model's types "
                f"are 0 to {count - 1}; use the model's own tokenizer"
            )
        return tokens


def classify(
    frontend: Frontend, inputs: Any, activation: Any, prompt_name: Any, encoding: Encoding
) -> Pending[Floats]:
    frontend = encoding.applied_to(frontend)
    classifier, items = Classifier(frontend, prompt_name), listed("inputs", inputs)
    activate = classifier.activation() if flag("activation", activation) else None
    if classifier.may_rerank and isinstance(inputs, tuple) and is_text_pair(inputs):
        raise InputError(
            "inputs is a tuple of two texts, which could be one pair or two inputs; "
            "write [(query, document)] for a pair, or [first, second] for two inputs"
        )
    requests = each_request(classifier.request, classifier.tokens(items, encoding))

    def rows_of(requests: list[Request], outputs: list[TokenOutputs]) -> Floats:
        logits = classifier.logits(requests, outputs)
        return activate(torch.from_numpy(logits)).numpy() if activate else logits

    rows = np.empty((len(items), len(frontend.labels)), np.float32)
    batches = classifier.pooler.batches(requests)
    return pending_rows(frontend.client, rows, range(len(items)), batches, rows_of)


def _padding_id(config: dict[str, Any]) -> Any:
    """A saved config may leave out the id if it is its family's default, as Gemma's 0 is."""
    text = config.get("text_config") or config
    if "pad_token_id" in text:
        return text["pad_token_id"]
    import transformers

    if config["model_type"] not in transformers.CONFIG_MAPPING:
        return None
    defaults = transformers.CONFIG_MAPPING[config["model_type"]]().get_text_config()
    return getattr(defaults, "pad_token_id", None)
