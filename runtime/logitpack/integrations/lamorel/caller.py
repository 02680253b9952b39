"""The object that an agent calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from logitpack.arguments import each_request, integer, listed, numbered
from logitpack.errors import InputError
from logitpack.integrations._adapting import NO_GRADIENTS, depth, refuse
from logitpack.integrations.lamorel import generating
from logitpack.integrations.lamorel.minibatch import Minibatch, Pair
from logitpack.integrations.lamorel.settings import Settings
from logitpack.integrations.transformers import LogitpackModel
from logitpack.loading import load
from logitpack.options import Name

SCORE = "__score"


class Caller:
    """Takes `lamorel_args`, and then the keywords of `logitpack.load`.

    As in lamorel, contexts and candidates are tokenised apart, with no special tokens.
    """

    def __init__(
        self,
        config: Any,
        custom_updater: Any = None,
        custom_module_functions: Mapping[str, Any] | None = None,
        custom_model_initializer: Any = None,
        **load_options: Any,
    ) -> None:
        refuse({"custom_updater": custom_updater}, NO_GRADIENTS)
        remedy = "pass adapter= for LoRA, or call update_weights"
        refuse({"custom_model_initializer": custom_model_initializer}, remedy)
        heads = custom_module_functions or {}
        if not isinstance(heads, Mapping) or not all(
            hasattr(h, "initialize") for h in heads.values()
        ):
            raise InputError("custom_module_functions must be a dict of BaseModuleFunction objects")
        self._heads = dict(heads)
        if SCORE in self._heads:
            raise InputError(f"{SCORE} is the key of the built-in score; give your head another")
        self._settings = settings = Settings.read(config, load_options)
        self._seeds = torch.Generator().manual_seed(settings.seed)
        with torch.random.fork_rng(devices=[]):  # With `pretrained: false`, the seed draws weights.
            torch.default_generator.manual_seed(settings.seed)
            self.runtime = load(settings.model_path, **settings.load_options)
        try:
            self._check_model()
            self._model, self._depth = LogitpackModel(self.runtime), depth(self.runtime)
            with self._own_randomness():
                for head in self._heads.values():
                    head.device, head.llm_config = "cpu", self._model.config.get_text_config()
                    head.initialize()
        except BaseException:
            self.close()
            raise

    def score(
        self,
        contexts: Sequence[str],
        candidates: Sequence[Sequence[str]],
        additional_module_function_keys: Sequence[str] = (),
        **options: Any,
    ) -> list[Any]:
        """For each context, the summed log-probability of each candidate.

        With more keys, that is a dict in which the scores are under "__score".
        """
        keys = listed("additional_module_function_keys", additional_module_function_keys)
        results = self.custom_module_fns([SCORE, *keys], contexts, candidates, **options)
        return results if keys else [result[SCORE] for result in results]

    def custom_module_fns(
        self,
        module_function_keys: Sequence[str],
        contexts: Sequence[str],
        candidates: Sequence[Sequence[str]] | None = None,
        require_grad: bool = False,
        minibatch_size: int | None = None,
        **head_options: Any,
    ) -> list[dict[str, Tensor]]:
        """For each context and key, a tensor with a row for each candidate."""
        refuse({"require_grad": require_grad}, NO_GRADIENTS)
        keys = listed("module_function_keys", module_function_keys)
        if unknown := [key for key in keys if key not in [SCORE, *self._heads]]:
            raise InputError(f"{unknown[0]!r} is not in custom_module_functions: {[*self._heads]}")
        size = self._settings.minibatch_size if minibatch_size is None else minibatch_size
        size = integer("minibatch_size", size, 1)
        groups = self._pairs(contexts, candidates, must_have_some=SCORE in keys)
        if not groups:
            return []
        pairs = [pair for group in groups for pair in group]
        owners = [index for index, group in enumerate(groups) for _ in group]
        heads = {key: self._heads[key] for key in keys if key != SCORE}
        columns = self._run_heads(heads, pairs, owners, size, head_options) if heads else {}
        if SCORE in keys:
            columns[SCORE] = self._scores(pairs, owners)
        split = {key: columns[key].split(list(map(len, groups))) for key in keys}
        return [{key: split[key][index] for key in keys} for index in range(len(groups))]

    def generate(
        self, contexts: Sequence[str], return_logprobs: bool = False, **options: Any
    ) -> list[list[dict[str, Any]]]:
        """For each context, a dict for each sequence. The options are those of transformers.

        Probabilities are the model's own, before any sampling option.
        """
        ids = self._contexts(contexts)
        with self._own_randomness():
            return generating.generate(self._model, ids, return_logprobs, options) if ids else []

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(NO_GRADIENTS)

    def update_weights(
        self,
        state_dict: Mapping[str, Tensor] | Name,
        revision: str | None = None,
        *,
        lora_config: Any = None,
    ) -> None:
        """`Model.update_weights`. The heads are your own objects, and can be changed in place."""
        self.runtime.update_weights(state_dict, revision, lora_config=lora_config)

    def close(self) -> None:
        self.runtime.close()

    def _check_model(self) -> None:
        path = self._settings.model_path
        if self.runtime.is_encoder_decoder != self._settings.is_encoder_decoder:
            kind = "seq2seq" if self.runtime.is_encoder_decoder else "causal"
            raise InputError(f"{path} is a {kind} model; set model_type to {kind}")
        if self.runtime.tokenizer is None:
            raise InputError(f"{path} has no tokenizer; pass tokenizer=")

    def _tokenized(self, name: str, given: Any) -> list[list[int]]:
        texts = listed(name, given)
        if strays := [text for text in texts if not isinstance(text, str)]:
            raise InputError(f"{name} must hold strings, not {strays[0]!r:.60}")
        try:
            "".join(texts).encode()
        except UnicodeEncodeError:
            raise InputError(f"{name} hold half of a surrogate pair; mend the text") from None
        options = {"add_special_tokens": False, "verbose": False}
        return list(self.runtime.tokenizer(texts, **options)["input_ids"]) if texts else []

    def _contexts(self, contexts: Any) -> list[list[int]]:
        ids = self._tokenized("contexts", contexts)
        if not all(ids):
            raise InputError("the context has no tokens; give it at least one", ids.index([]))
        return ids

    def _pairs(self, contexts: Any, candidates: Any, must_have_some: bool) -> list[list[Pair]]:
        def paired(given: tuple[list[int], Any]) -> list[Pair]:
            own = self._tokenized("its candidates", given[1])
            if not own and must_have_some:
                raise InputError("it has no candidates to score; give it at least one")
            self._check_length(len(given[0]), max(map(len, own), default=0))
            return [(given[0], candidate) for candidate in own or [[]]]

        ids = self._contexts(contexts)
        lists = listed("candidates", [] if candidates is None else candidates) or [[]] * len(ids)
        if len(lists) != len(ids):
            raise InputError(
                f"there are {len(ids)} contexts but {len(lists)} lists of candidates; give one each"
            )
        return each_request(paired, zip(ids, lists, strict=True))

    def _check_length(self, context: int, candidate: int) -> None:
        """`Model.score` would drop the start of a long context, which lamorel never does."""
        limit, has_encoder = self.runtime.max_length, self.runtime.is_encoder_decoder
        needed = max(context, candidate) if has_encoder else context + candidate - 1
        if needed > limit:
            raise InputError(
                f"a context of {context} tokens and a candidate of {candidate} exceed "
                f"max_length={limit}; shorten the context, or give Caller max_length={needed}"
            )

    def _scores(self, pairs: list[Pair], owners: list[int]) -> Tensor:
        rows = [row for row, (_, candidate) in enumerate(pairs) if candidate]
        with numbered([owners[row] for row in rows]):
            scores = self.runtime.score([pairs[row] for row in rows])
        logprobs = torch.zeros(len(pairs))  # An empty candidate has probability 1.
        logprobs[rows] = torch.tensor([score.logprob for score in scores])
        return logprobs

    @torch.no_grad()
    def _run_heads(
        self,
        heads: Mapping[str, Any],
        pairs: list[Pair],
        owners: list[int],
        size: int,
        options: Mapping[str, Any],
    ) -> dict[str, Tensor]:
        layout = max(len(context) for context, _ in pairs), self._settings.pre_encode_inputs
        parts: dict[str, list[Tensor]] = {key: [] for key in heads}
        for first in range(0, len(pairs), size):
            batch = Minibatch(self.runtime, pairs[first : first + size], *layout, self._depth)
            outputs, count = batch.outputs(), len(batch.pairs)
            given = {"minibatch": batch.inputs(), "tokenized_contexts": batch.tokenized_contexts()}
            for key, head in heads.items():
                with numbered(owners[first:]):
                    rows = head(outputs, **given, **options)
                if not isinstance(rows, Tensor) or rows.shape[:1] != (count,):
                    raise InputError(f"the head {key!r} must return a tensor with {count} rows")
                parts[key].append(rows)
        return {key: torch.cat(rows) for key, rows in parts.items()}

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Keep the agent's random state as it was, as lamorel's separate model process does."""
        with torch.random.fork_rng(devices=[]):
            seed = int(torch.randint(2**62, (), generator=self._seeds))
            torch.default_generator.manual_seed(seed)
            yield
