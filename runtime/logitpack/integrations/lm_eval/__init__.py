"""logitpack as a back end of lm-evaluation-harness. Importing this adds `--model logitpack`.

Published numbers depend on how the harness's `hf` back end turns text into tokens, so this follows
it, quirks included, and hands the model ids. `hf` has no rules for a masked model, so that is
handed the text, which shows where words end.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from itertools import chain
from typing import Any, Self

from logitpack.errors import Error, InputError, import_extra

import_extra("lm_eval", "eval", "the lm-eval back end")  # This error says what to install.

import jinja2
from lm_eval import models, utils  # noqa: F401  Built-in names load only into an empty registry.
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import model_registry
from tqdm import tqdm

from logitpack.api.lengths import room_beside
from logitpack.arguments import each_request, flag
from logitpack.integrations.lm_eval.arguments import hf_max_length, kind_of, open_model
from logitpack.integrations.lm_eval.caching import KeyedLM, template_name
from logitpack.integrations.lm_eval.generation import GenerationRequest, HfTokenizer, Ids, prepare
from logitpack.integrations.transformers_arguments import checkpoint_settings, refuse_encoder
from logitpack.model import Model
from logitpack.options import SCORE_SETTINGS
from logitpack.results import Generation, Score

__all__ = ["LogitpackLM"]

# Each follows "3 of 10 requests". The results count the requests under these names.
_WARNINGS = {
    "truncated": "lost the start of their context, to fit max_length={max_length}, as in hf",
    "shortened": "stopped generating at max_length={max_length}, where hf would have gone on",
    "lost_text": "have a token that spans the join of context and continuation, so that some of "
    "their text is lost, as in hf; put a space at the join",
    "rescued": "would stop hf, which finds no tokens in one of their halves; they were split as "
    "logitpack's `score` splits text",
    "windowed": "are longer than max_length={max_length}, so the masked model scored each token "
    "in a window around it",
}

_Arguments = dict[str, Any]
_Pair = tuple[Ids, Ids] | tuple[str, str]


class LogitpackLM(KeyedLM, TemplateLM):  # type: ignore[misc]
    """A back end for lm-eval that takes the arguments of its `hf` back end and gives its answers.

    `pretrained` is a hub id, a folder, a logitpack model, or a transformers or PEFT model. The last
    kind is followed as it trains: each call sees the weights and adapters that it has then.
    `model` is the logitpack model that runs. It is loaded again, as a new object, when the first
    adapter is added or the last is unloaded. So it is after a change to the config, the generation
    config, the tokenizer, a tie between weights, or quantised weights.

    The named keywords mean what they do to `hf`, as do `peft`, `revision`, `torch_dtype`,
    `subfolder`, `local_files_only` and `use_fast_tokenizer`. The options of `logitpack.load` are
    taken too. Arguments that change no answer, such as `batch_size`, are ignored, and any other
    is refused.

    - As in `hf`, `revision` applies to `pretrained`, `peft` and `tokenizer` alike.
    - With `peft`, the tokenizer is that of `pretrained` unless you name one, and the embeddings
      are resized to fit it. With `adapter`, the adapter's own tokenizer is preferred.
    - A GPTQ checkpoint needs neither `autogptq` nor `gptqmodel`.
    - A masked model gives pseudo-log-likelihoods, as `Model.score` does. After an empty context,
      the white space that starts a continuation is dropped, since it is the task's delimiter.

    In lm-eval's cache, answers are stored under a digest of the weights, adapter, config,
    tokenizer, back end, `dtype`, `quantization`, `max_length` and the arguments that change the
    tokens. A logitpack model whose weights came from memory finds them only in its own process.
    """

    def __init__(
        self,
        pretrained: Any = None,
        *,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        truncation: bool | None = False,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: _Arguments | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        if enable_thinking and think_end_token is None:
            raise InputError("enable_thinking needs think_end_token, to find the answer; add it")
        if not isinstance(chat_template_args or {}, dict):
            raise InputError("chat_template_args must be a dict; write --model_args as JSON")
        if isinstance(think_end_token, str) and think_end_token.isdecimal():
            think_end_token = int(think_end_token)
        self._truncation = bool(truncation)
        self._thinks, self._think_end = enable_thinking, think_end_token
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_args = (chat_template_args or {}) | thinking
        add_bos = arguments.pop("add_bos", None) if add_bos_token is None else add_bos_token
        self._add_bos = None if add_bos is None else flag("add_bos_token", add_bos)

        self._given_length, self._given_prefix = arguments.get("max_length"), prefix_token_id
        self._counts = dict.fromkeys(_WARNINGS, 0)
        model, self._live = open_model(pretrained, self._add_bos, arguments)
        self._use(model)

    def _use(self, model: Model) -> None:
        self.model, self.tokenizer = model, model.tokenizer
        self.backend = kind_of(model)
        self._is_length_given = bool(model.info["max_length_given"])
        self._hf_length: int = self._given_length or hf_max_length(model)
        self.max_length = min(model.max_length, self._hf_length)
        prefix = self._given_prefix
        if model.is_encoder:
            if prefix is not None or self._add_bos is not None:
                raise InputError(
                    "a masked model's text gets its tokenizer's own special tokens; leave out "
                    "add_bos_token and prefix_token_id"
                )
            # No limit of `hf`'s applies. No score uses the prefix, but lm-eval may ask for one.
            self.max_length, prefix = model.max_length, self.tokenizer.cls_token_id
        self._hf_tokenizer = HfTokenizer(model, self._add_bos, prefix)

    def _sync_model(self) -> None:
        if self._live is not None:
            self._live.sync()
            if self._live.model is not self.model:
                self._use(self._live.model)

    def _identity(self) -> Any:
        info, tokenizer = self.model.info, self.tokenizer
        names = (*SCORE_SETTINGS, "backend", "max_length_given")
        return [
            (self._live or self.model).fingerprint(),
            {name: info[name] for name in names},
            [self.max_length, self.prefix_token_id, self._add_bos, self._think_end],
            self._truncation and [tokenizer.model_max_length, tokenizer.truncation_side],
            getattr(tokenizer, "clean_up_tokenization_spaces", None),
        ]

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: _Arguments, additional_config: _Arguments | None = None
    ) -> Self:
        """The harness always sends a device and a batch size. Those in `--model_args` win."""
        return cls(**(additional_config or {}) | arg_dict)

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: _Arguments | None = None
    ) -> Self:
        arguments = utils.simple_parse_args_string(arg_string)
        return cls.create_from_arg_obj(arguments, additional_config)

    @property
    def eot_token_id(self) -> Any:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self._hf_tokenizer.prefix_id

    @property
    def tokenizer_name(self) -> str:
        return template_name(self.tokenizer, self._template_args)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> Ids:
        return self._hf_tokenizer.encode(string, add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if not self.tokenizer.chat_template:
            raise InputError("this tokenizer has no chat template; leave out --apply_chat_template")
        options = self._template_args | {
            "tokenize": False,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        try:
            return str(self.tokenizer.apply_chat_template(chat_history, **options))
        except jinja2.TemplateError:
            others = [message for message in chat_history if message["role"] != "system"]
            warnings.warn("the chat template failed, so system messages are left out", stacklevel=1)
            return str(self.tokenizer.apply_chat_template(others, **options))

    def get_model_info(self) -> dict[str, Any]:
        info = self.model.info | {
            "version": version("logitpack"),
            "hf_max_length": self._hf_length,
            "requests": dict(self._counts),
        }
        return {
            "model_dtype": info["dtype"],
            "model_sha": info["revision"] or "",
            "logitpack": info,
        }

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        def encode(request: Instance) -> tuple[Any, Ids, Ids]:
            context, continuation = request.args
            if not context:
                start, targets = [self.prefix_token_id], self.tok_encode(continuation, False)
                return request.args, start, targets[1:] if targets[:1] == start else targets
            ids, targets = self._encode_pair(context, continuation)
            is_joined = ids and targets and self.backend == "causal"
            if is_joined and ids + targets != self.tok_encode(context + continuation):
                lost_text.append(request)
            return request.args, ids, targets

        if self._thinks:
            raise InputError("enable_thinking suits only tasks that generate; leave it out")
        self._begin_call()
        lost_text: list[Instance] = []
        with _naming_documents(requests):
            if self.model.is_encoder:
                return self._score_masked([each.args for each in requests], disable_tqdm)
            items = each_request(encode, requests)
            self._warn("lost_text", len(lost_text), len(items))
            return self._score(items, disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, Ids, Ids]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        self._begin_call()
        refuse_encoder(self.model)
        return self._score(requests, disable_tqdm)

    def _score(
        self, requests: Sequence[tuple[Any, Ids, Ids]], disable_tqdm: bool
    ) -> list[tuple[float, bool]]:
        def fit(request: tuple[Any, Ids, Ids]) -> _Pair:
            key, context, targets = request
            if key is not None and not (context and targets):
                return key[0], key[1]  # `Model.score` splits the two texts by its own rules.
            if len(targets) > self.max_length:
                raise InputError(
                    f"the continuation has {len(targets)} tokens, but max_length is "
                    f"{self.max_length}; put max_length={len(targets)} in --model_args"
                )
            fed = len(targets) - 1  # The last token is never fed.
            room = room_beside(self.model, fed, self.max_length)
            self._refuse_if_capped(len(context) > room)
            return context[-room:], targets

        pairs = each_request(fit, requests)
        rescued = sum(isinstance(context, str) for context, _ in pairs)
        cut = sum(
            isinstance(kept, list) and len(kept) < len(context)
            for (kept, _), (_, context, _) in zip(pairs, requests, strict=True)
        )
        self._warn("rescued", rescued, len(pairs))
        self._warn("truncated", cut, len(pairs))
        scores = self._score_and_store([key for key, _, _ in requests], pairs, disable_tqdm)
        return [(score.logprob, score.is_greedy) for score in scores]

    def _score_masked(
        self, texts: Sequence[tuple[str, str]], disable_tqdm: bool
    ) -> list[tuple[float, bool]]:
        """With no context there is nothing to delimit, and a space would change the first token."""
        pairs = [(context, rest if context else rest.lstrip()) for context, rest in texts]
        scores = self._score_and_store(texts, pairs, disable_tqdm)
        self._counts["truncated"] += sum(score.truncated for score in scores)  # `score` has warned.
        return [(score.logprob, score.is_greedy) for score in scores]

    def _score_and_store(
        self, keys: Sequence[Any], pairs: Sequence[_Pair], disable_tqdm: bool
    ) -> list[Score]:
        def store(index: int, score: Score) -> None:
            if keys[index] is not None:
                answer = score.logprob, score.is_greedy
                self.cache_hook.add_partial("loglikelihood", keys[index], answer)
            bar.update()

        with _progress("loglikelihood", len(pairs), disable_tqdm) as bar:
            return self.model.score(pairs, on_result=store)

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        def answer(window: int, score: Score) -> None:
            index = owners[window]
            found[index].append(score.logprob)
            if len(found[index]) == sizes[index]:
                total = math.fsum(found[index])
                self.cache_hook.add_partial("loglikelihood_rolling", requests[index].args, total)
            bar.update()

        def windows(request: Instance) -> list[tuple[Ids, Ids]]:
            pairs = self._hf_tokenizer.windows(request.args[0], self.max_length)
            self._refuse_if_capped(len(pairs) > 1)
            return pairs

        self._begin_call()
        with _naming_documents(requests):
            if self.model.is_encoder:
                return self._rolling_masked([each.args[0] for each in requests], disable_tqdm)
            documents = each_request(windows, requests)
        sizes = list(map(len, documents))
        owners = [index for index, size in enumerate(sizes) for _ in range(size)]
        found: list[list[float]] = [[] for _ in requests]
        with (
            _naming_documents([requests[index] for index in owners]),
            _progress("loglikelihood_rolling", len(owners), disable_tqdm) as bar,
        ):
            self.model.score(chain.from_iterable(documents), on_result=answer)
        return list(map(math.fsum, found))

    def _rolling_masked(self, texts: Sequence[str], disable_tqdm: bool) -> list[float]:
        def store(index: int, score: Score) -> None:
            self.cache_hook.add_partial("loglikelihood_rolling", (texts[index],), score.logprob)
            bar.update()

        with _progress("loglikelihood_rolling", len(texts), disable_tqdm) as bar:
            scores = self.model.score_documents(texts, on_result=store)
        self._warn("windowed", sum(score.truncated for score in scores), len(scores))
        return [score.logprob for score in scores]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        def translate(request: Instance) -> GenerationRequest:
            context, gen_kwargs = request.args
            prompt = self._hf_tokenizer.prompt(context, self._truncation)
            eos = self._hf_tokenizer.eos
            found = prepare(self.model, prompt, gen_kwargs, defaults, eos, self.max_length)
            self._refuse_if_capped(found.truncated)
            return found

        def answer(index: int, output: Generation) -> None:
            if prepared[index].shortened and output.finish_reason == "length":
                if not self._is_length_given:
                    raise InputError(
                        f"its answer reached max_length={self.model.max_length}, where hf would go "
                        "on; put max_length=N in --model_args, to allow more or to stop it there",
                        index,
                    )
                shortened.append(index)
            ids, until = output.token_ids.tolist(), prepared[index].until
            texts[index] = self._hf_tokenizer.answer(ids, until, self._think_end)
            self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
            bar.update()

        if not requests:
            return []
        self._begin_call(requests)
        refuse_encoder(self.model)
        defaults = checkpoint_settings(self.model)
        texts = [""] * len(requests)
        shortened: list[int] = []
        with _naming_documents(requests):
            prepared = each_request(translate, requests)
            self._warn("truncated", sum(each.truncated for each in prepared), len(requests))
            options: _Arguments = {
                name: [each.options[name] for each in prepared] for name in prepared[0].options
            }
            with _progress("generate_until", len(requests), disable_tqdm) as bar:
                self.model.generate([each.prompt for each in prepared], on_result=answer, **options)
        self._warn("shortened", len(shortened), len(requests))
        return texts

    def _warn(self, kind: str, count: int, total: int) -> None:
        self._counts[kind] += count
        if count:
            text = _WARNINGS[kind].format(max_length=self.max_length)
            warnings.warn(f"{count} of {total} requests {text}", stacklevel=3)

    def _refuse_if_capped(self, is_cut: bool) -> None:
        """Only the user may choose a `max_length` below that of `hf`."""
        if is_cut and not self._is_length_given and self.max_length < self._hf_length:
            raise InputError(
                f"it does not fit in max_length={self.max_length}, where hf allows "
                f"{self._hf_length}; put max_length=N in --model_args, to allow more or to cut it "
                "there"
            )


@contextmanager
def _naming_documents(requests: Sequence[Instance]) -> Iterator[None]:
    """Make errors name the task and the document, which the user can look up."""
    try:
        yield
    except Error as error:
        if error.request is None or not getattr(requests[error.request], "task_name", None):
            raise
        request = requests[error.request]
        where = f"task {request.task_name}, document {request.doc_id}"
        raise type(error)(f"{where}: {error.reason}") from None


def _progress(method: str, total: int, disable: bool) -> Any:
    return tqdm(total=total, desc=f"Running {method} requests", disable=disable)


if "logitpack" not in model_registry:  # A harness that reads entry points has it already.
    model_registry.register("logitpack", target=LogitpackLM)
