"""The methods of `Model`, with a file for each verb. This file has what they share."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from logitpack.api.images import ImageInputs
from logitpack.arguments import flag, integer, listed, number
from logitpack.arrays import NO_IDS, Ids
from logitpack.checkpoints.pooling import Pooling
from logitpack.engine.client import EngineClient
from logitpack.engine.request import OutputSpec, Request, TokenOutputs
from logitpack.errors import InputError
from logitpack.families import Family
from logitpack.layers.architecture import Architecture
from logitpack.options import SamplingParams
from logitpack.text.inputs import Inputs, checked_ids

Task = Literal["score", "generate", "classify", "embed", "embed_images"]

_NO_LM_HEAD = (
    "this checkpoint has no language-model head, so it cannot score or generate text; "
    "for a classifier use Model.classify or `logitpack score`, and otherwise embed"
)
# What a model says when it is asked for a task that it lacks.
_REFUSALS: dict[Task, str] = {
    "score": _NO_LM_HEAD,
    "generate": _NO_LM_HEAD,
    "classify": "classify needs a checkpoint that was saved as a ...ForSequenceClassification; "
    "with a language model, score each label as a continuation",
    "embed": "embed does not take an encoder-decoder; use hidden_states",
    "embed_images": "it is an image, which only CLIP embeds, when `load` loads it",
}
_ENCODER_REFUSALS: dict[Task, str] = _REFUSALS | {
    "score": "this encoder has no language-model head that logitpack reads, as its config.json "
    "names no ...ForMaskedLM; for a classifier use Model.classify, and otherwise Model.embed or "
    "`logitpack embed`",
    "generate": "this model is an encoder, so it cannot generate text or predict what follows a "
    "prompt, as labels and compare need too; use a decoder for that, and this model to embed, to "
    "classify, or with a masked head to score texts or choices",
    "classify": "classify needs a checkpoint that was saved as a ...ForSequenceClassification; "
    "for a head that labels each token, apply it to what hidden_states gives",
}


@dataclass(frozen=True, kw_only=True)
class Frontend:
    """One engine, with all that is needed to turn a caller's inputs into its requests."""

    client: EngineClient
    family: Family
    inputs: Inputs
    max_length: int
    has_lm_head: bool
    # Whether `max_length` is the user's choice or all the model's positions. If it is neither, it
    # is only what fits by default, and cutting an input to it would give a wrong result.
    may_cut: bool = True
    eos_ids: frozenset[int] = frozenset()
    pooling: Pooling | None = None  # The checkpoint's own, if it has one.
    image_inputs: ImageInputs | None = None  # It is set if this model reads images, and no text.
    image_tower: "Frontend | None" = None
    salt: int = 0  # Every request of text gets it. See `Request.salt`.

    @property
    def architecture(self) -> Architecture:
        return self.family.architecture

    @property
    def is_encoder_decoder(self) -> bool:
        return self.family.decoder_start is not None

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.pooling.labels if self.pooling else ()) or self.family.labels

    @property
    def is_encoder(self) -> bool:
        return self.architecture.bidirectional

    @property
    def clients(self) -> list[EngineClient]:
        """Those of this model and of its towers."""
        return [self.client, *self.image_tower.clients] if self.image_tower else [self.client]

    @cached_property
    def tasks(self) -> list[Task]:
        """What the model can do. Every model also gives hidden states."""
        is_able: dict[Task, bool] = {
            "score": self.has_lm_head,
            "generate": self.has_lm_head and not self.is_encoder,
            "classify": bool(self.labels),
            "embed": not self.is_encoder_decoder,
            "embed_images": self.image_tower is not None,
        }
        return [task for task in is_able if is_able[task]]

    def require(self, task: Task, request: int | None = None) -> None:
        if task not in self.tasks:
            raise InputError((_ENCODER_REFUSALS if self.is_encoder else _REFUSALS)[task], request)

    def request(
        self,
        context: Ids,
        spec: OutputSpec,
        continuation: Ids = NO_IDS,
        sampling: SamplingParams | None = None,
    ) -> Request:
        """A request to score or to generate. A model with an encoder reads its context there."""
        if self.family.decoder_start is None:
            return Request(context, continuation, spec, sampling=sampling, salt=self.salt)
        return Request(
            self._start, continuation, spec, sampling=sampling, encoder_ids=context, salt=self.salt
        )

    def check_cut(self, may_be_cut: bool) -> None:
        """Call it for an input that is too long. It refuses one that must not lose its start."""
        if self.may_cut and may_be_cut:
            return
        length, remedy = self.max_length, "raise max_length (--max-length)"
        if length >= self.architecture.max_positions and not self.architecture.stretches:
            remedy = "shorten it, as max_length can be no larger"
        if may_be_cut:
            raise InputError(
                f"it does not fit the default max_length of {length}, though the model itself can "
                f"read more; {remedy}, or pass max_length={length} (--max-length {length}) to drop "
                "its start"
            )
        raise InputError(
            f"it does not fit in max_length={length}, and a chat or the prompt of labels is never "
            f"cut, since it would lose its instruction; {remedy}"
        )

    def warn_of_truncation(self, count: int, total: int, stacklevel: int) -> None:
        if count:
            warnings.warn(
                f"{count} of {total} requests were too long for max_length={self.max_length}, and "
                "lost the start of their context",
                stacklevel=stacklevel,
            )

    @cached_property
    def _start(self) -> Ids:
        return np.array([self.family.decoder_start], np.int32)


@dataclass(frozen=True)
class LogprobOptions:
    """What a call asks for at each token."""

    top_logprobs: int = 0
    entropy: bool = False
    logits: bool = False
    ranks: bool = False
    temperature: float = 1.0
    alternatives: tuple[int, ...] = ()

    @classmethod
    def checked(
        cls,
        vocab: int,
        top_logprobs: Any,
        entropy: Any,
        logits: Any = False,
        *,
        ranks: Any = False,
        temperature: Any = 1.0,
        logprob_token_ids: Any = None,
    ) -> "LogprobOptions":
        count = 0 if top_logprobs is None else integer("top_logprobs", top_logprobs, 0, vocab)
        alternatives = []
        if logprob_token_ids is not None:
            if count:
                raise InputError("logprob_token_ids replaces top_logprobs; give only one of them")
            given = listed("logprob_token_ids", logprob_token_ids)
            alternatives = checked_ids(given, vocab, "logprob_token_ids").tolist()
        return cls(
            count,
            flag("entropy", entropy),
            flag("return_logits", logits),
            flag("ranks", ranks),
            # Beyond these bounds, float32 could not tell a masked logit from a real one.
            number("temperature", temperature, "from 1e-6 to 1e6", lambda t: 1e-6 <= t <= 1e6),
            tuple(alternatives),
        )

    @cached_property
    def spec(self) -> OutputSpec:
        """The first choice is always needed, for `is_greedy` or for greedy decoding."""
        return OutputSpec(
            max(self.top_logprobs, 1),
            self.entropy,
            self.logits,
            ranks=self.ranks,
            temperature=self.temperature,
            alternatives=self.alternatives,
        )

    def fields(self, values: TokenOutputs) -> dict[str, Any]:
        fields = {"token_logprobs": values.logprobs, "token_entropies": values.entropies}
        if self.top_logprobs or self.alternatives:
            fields |= {"top_ids": values.top_ids, "top_logprobs": values.top_logprobs}
        if self.ranks:
            fields["token_ranks"] = values.ranks
        return fields


def check_callback(on_result: Any) -> None:
    if on_result is not None and not callable(on_result):
        raise InputError(f"on_result must be a function of (index, result), not {on_result!r:.60}")
