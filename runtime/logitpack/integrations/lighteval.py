"""A model file for `lighteval custom "NAME[,KEY=VALUE...]" FILE TASKS`.

That command passes on nothing but the name, so options travel in it. Prompts and tokens are those
of lighteval's transformers back end.
"""

import ast
import re
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, TypeVar

from lighteval.metrics.normalizations import LogProbPMINorm
from lighteval.models.abstract_model import LightevalModel, ModelConfig
from lighteval.models.model_output import ModelResponse
from lighteval.tasks.prompt_manager import PromptManager
from lighteval.tasks.requests import Doc
from lighteval.utils.cache_management import SampleCache

import logitpack
from logitpack.arguments import flag
from logitpack.errors import Error, InputError
from logitpack.loading import Options

T = TypeVar("T")
_LOADING = {*Options.__annotations__, "revision", "tokenizer"} - {"add_bos"}
_SAMPLING = {"temperature", "top_k", "top_p", "repetition_penalty"}
_GENERATING = {*_SAMPLING, "max_new_tokens", "seed", "stop_tokens"}
_PROMPTING = {"add_special_tokens", "override_chat_template", "system_prompt"}


class LogitpackModel(LightevalModel):  # type: ignore[misc]
    def __init__(self, config: ModelConfig) -> None:
        name, given = _parse(config.model_name)
        options = config.generation_parameters.model_dump(exclude_defaults=True) | given
        known = _LOADING | _GENERATING | _PROMPTING
        if unknown := options.keys() - known:
            raise InputError(f"there is no option {min(unknown)}; use {', '.join(sorted(known))}")
        self.config, self._options = config, options
        self._special = flag("add_special_tokens", options.get("add_special_tokens", True))
        self.model = logitpack.load(name, **self._chosen(_LOADING))
        if self.tokenizer is None:
            raise InputError(f"{name} has no tokenizer; add ,tokenizer=NAME to its name")
        chat = options.get("override_chat_template", self.tokenizer.chat_template is not None)
        self._chat = flag("override_chat_template", chat)
        system_prompt = options.get("system_prompt", config.system_prompt)
        self._prompts = PromptManager(self._chat, self.tokenizer, system_prompt)
        # The pipeline needs one. No answer goes in, as it would outlive a change of weights.
        self._cache = SampleCache(ModelConfig(model_name="logitpack", cache_dir=config.cache_dir))

    @property
    def tokenizer(self) -> Any:
        return self.model.tokenizer

    @property
    def add_special_tokens(self) -> bool:
        return self._special

    @property
    def max_length(self) -> int:
        return self.model.max_length

    def cleanup(self) -> None:
        self.model.close()

    def loglikelihood(self, docs: list[Doc]) -> list[ModelResponse]:
        prompts = list(map(self._prompts.prepare_prompt, docs))
        pairs = [
            self._pairs(prompt, doc.choices) for prompt, doc in zip(prompts, docs, strict=True)
        ]
        for own, doc in zip(pairs, docs, strict=True):
            if doc.unconditioned_query is not None and self._uses_pmi(doc.task_name):
                own += self._pairs(doc.unconditioned_query, doc.choices)
        groups = _by_doc(self.model.score, docs, pairs)
        return [
            ModelResponse(
                input=prompt,
                input_tokens=scores[0].context_ids.tolist(),
                output_tokens=[score.token_ids.tolist() for score in scores[: len(doc.choices)]],
                argmax_logits_eq_gold=[score.is_greedy for score in scores[: len(doc.choices)]],
                logprobs=[score.logprob for score in scores],
            )
            for doc, prompt, scores in zip(docs, prompts, groups, strict=True)
        ]

    def loglikelihood_rolling(self, docs: list[Doc]) -> list[ModelResponse]:
        groups = _by_doc(self.model.score_documents, docs, [[doc.query] for doc in docs])
        return [
            ModelResponse(
                input=doc.query,
                input_tokens=score.context_ids.tolist(),
                output_tokens=[score.token_ids.tolist()],
                argmax_logits_eq_gold=[score.is_greedy],
                logprobs=[score.logprob],
            )
            for doc, (score,) in zip(docs, groups, strict=True)
        ]

    def greedy_until(self, docs: list[Doc]) -> list[ModelResponse]:
        prompts = list(map(self._prompts.prepare_prompt, docs))
        samples = list(map(self._samples, prompts, docs))
        return [
            ModelResponse(
                input=prompt,
                input_tokens=outs[0].context_ids.tolist(),
                output_tokens=[out.token_ids.tolist() for out in outs],
                text=[self._text(out, own[0]["stop"]) for out in outs],
            )
            for prompt, own, outs in zip(
                prompts, samples, _by_doc(self._generate, docs, samples), strict=True
            )
        ]

    def _chosen(self, names: set[str]) -> dict[str, Any]:
        return {name: value for name, value in self._options.items() if name in names}

    def _pairs(self, context: str, choices: list[str]) -> list[tuple[Any, Any]]:
        if self.model.is_encoder_decoder:  # lighteval would drop the EOS that an encoder expects
            return [(context, choice) for choice in choices]
        return list(zip(*self.tok_encode_pair(context, choices, pairwise=True), strict=True))

    def _uses_pmi(self, task_name: str) -> bool:
        """PMI reads a second half of `logprobs`, which other metrics may take for choices."""
        if self._cache.registry is None:  # outside a pipeline
            return True
        tasks = self._cache.registry.task_to_configs[task_name.rsplit("|", 1)[0]]
        return any(
            isinstance(setting, LogProbPMINorm)
            for task in tasks
            for metric in task.metrics
            for setting in getattr(metric.sample_level_fn, "__dict__", {}).values()
        )

    def _samples(self, prompt: str, doc: Doc) -> list[dict[str, Any]]:
        """For each sample, the arguments of `generate` that differ between prompts."""
        if doc.num_samples > 1 and not self._options.get("temperature"):
            raise InputError(
                f"task {doc.task_name} wants {doc.num_samples} samples, which would all be the "
                "same; add ,temperature=T to the model's name"
            )
        ids = self.tok_encode(prompt)
        room = max(self.max_length - (0 if self.model.is_encoder_decoder else len(ids)), 1)
        size = self._options.get("max_new_tokens", doc.generation_size)
        given = self._options.get("stop_tokens") or []
        stops = [
            *(given if isinstance(given, list | tuple) else [given]),
            *([] if self._chat else doc.stop_sequences or []),
        ]
        shared = {
            "prompts": ids,
            "max_new_tokens": room if size in (None, -1) else min(size, room),
            "stop": [stop for stop in (self.tokenizer.eos_token, *stops) if stop],
        }
        seed = self._options.get("seed")
        seeds = [None if seed is None else seed + sample for sample in range(doc.num_samples)]
        return [shared | {"seed": each} for each in seeds]

    def _generate(self, samples: list[dict[str, Any]]) -> list[logitpack.Generation]:
        columns: dict[str, Any] = {name: [each[name] for each in samples] for name in samples[0]}
        eos = self.tokenizer.eos_token_id
        return self.model.generate(**columns, eos_token_ids=eos, **self._chosen(_SAMPLING))

    def _text(self, out: logitpack.Generation, stops: list[str]) -> str:
        text: str = self.tokenizer.decode(out.token_ids.tolist(), skip_special_tokens=True)
        for stop in stops:
            text = text.split(stop)[0]
        return text


def _parse(model_name: str) -> tuple[str, dict[str, Any]]:
    name, *settings = re.split(r",(?=\w+=)", model_name)
    options = {}
    for setting in settings:
        key, _, text = setting.partition("=")
        try:
            options[key] = text if key in ("revision", "system_prompt") else ast.literal_eval(text)
        except (SyntaxError, ValueError):
            options[key] = {"true": True, "false": False}.get(text, text)
    return name, options


def _by_doc(
    call: Callable[[list[Any]], list[T]], docs: Sequence[Doc], requests: Sequence[list[Any]]
) -> list[list[T]]:
    """Run all docs' requests as one call, so that they share packs."""
    owners = [doc for doc, own in zip(docs, requests, strict=True) for _ in own]
    try:
        results = iter(call([each for own in requests for each in own]) if owners else [])
    except Error as error:
        if error.request is None:
            raise
        doc = owners[error.request]
        raise type(error)(f"task {doc.task_name}, document {doc.id}: {error.reason}") from None
    return [list(islice(results, len(own))) for own in requests]
