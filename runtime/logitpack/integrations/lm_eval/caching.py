"""Tells models apart by their contents.

lm-eval's two caches need that, because their own keys do not identify a model. So does following
a transformers or PEFT model as it trains.
"""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import transformers
import xxhash
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, CacheHook, hash_args
from torch import Tensor

import logitpack
from logitpack.checkpoints.lora import checked_config
from logitpack.checkpoints.memory import config_of
from logitpack.checkpoints.origin import Origin
from logitpack.errors import InputError

_METHODS = ("generate_until", "loglikelihood", "loglikelihood_rolling")
# Training and saving change these settings, and they change no answer.
_INCIDENTAL = {
    "_from_model_config",
    "_name_or_path",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}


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

    def _sync_model(self) -> None:
        """Catch up with a model that can change between calls."""

    def _begin_call(self, requests: Sequence[Instance] = ()) -> None:
        self._sync_model()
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


class LiveModel:
    """Follows `source`, as `hf` does. `model` is our copy of it, as it was at the last `sync`.

    Writes through `.data` and fused optimizers leave no mark on a tensor, so changes are found by
    digests of the values.
    """

    def __init__(self, source: Any, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._source, self._tokenizer, self._options = source, tokenizer, options
        self._loaded: tuple[str, str] | None = None  # The structure and fingerprint of `model`.
        self._load(_Snapshot.of(source))

    def sync(self) -> None:
        """Copy the tensors that changed, or load again if `update_weights` cannot do it."""
        state, old = _Snapshot.of(self._source), self._digests
        now = state.structure, state.digests, Origin({}).fingerprint(self._tokenizer)
        if self._loaded and now == (self._structure, old, self._tokenizer_digest):
            return  # An update that the user made to `model` stands, as it is the latest.
        changed = {n: t for n, t in state.base.items() if state.digests[n] != old.get(n)}
        # An update would part a quantised tensor from its scales, or drop a saved adapter.
        is_quantized = bool(state.settings[0].get("quantization_config"))
        has_saved_adapter = self._options.get("adapter") is not None
        cannot_update = (is_quantized and changed) or (has_saved_adapter and state.digests != old)
        # The fingerprint shows a new token in the tokenizer, or an update that was not ours.
        if cannot_update or (state.structure, self.model.fingerprint()) != self._loaded:
            self._loaded = None
            self.model.close()
            self._load(state)
        elif state.digests != old:
            self.model.update_weights(changed | state.factors, lora_config=state.lora_config)
            self._record(state)

    def fingerprint(self) -> str:
        """Unlike that of `model`, it is the same for the same weights in any process."""
        own = self.model.fingerprint()
        if self._options.get("adapter") or (self._structure, own) != self._loaded:
            return own
        digests = (digest([self._structure, self._digests]),)
        origin = Origin({}, digests, quantization=self.model.info["quantization"])
        return origin.fingerprint(self._tokenizer)

    def _load(self, state: "_Snapshot") -> None:
        view = _SingleAdapterView(self._source, state)
        self.model = logitpack.from_transformers(view, self._tokenizer, **self._options)
        self._record(state)

    def _record(self, state: "_Snapshot") -> None:
        self._structure, self._digests = state.structure, state.digests
        self._tokenizer_digest = Origin({}).fingerprint(self._tokenizer)
        self._loaded = state.structure, self.model.fingerprint()


def tensor_digest(name: str, tensor: Any) -> str:
    """A tensor on the host is read in place. One on a device passes through the host."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta:
        raise InputError(
            f"{name!r} is not a plain tensor that holds all its data; "
            "gather or dequantise the weights first"
        )
    values = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype}{list(tensor.shape)}{xxhash.xxh3_128_hexdigest(values.data)}"


def settings_of(config: Mapping[str, Any], model: Any) -> list[dict[str, Any]]:
    """What bears on an answer in `config` and in the model's generation config."""
    defaults = getattr(model, "generation_config", None)
    generation = {} if defaults is None else json.loads(defaults.to_json_string())
    return [_without_incidental(config), _without_incidental(generation)]


def _without_incidental(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_incidental(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _INCIDENTAL
    }


@dataclass(frozen=True)
class _Snapshot:
    """What a model computes with now. `base` holds the model's own tensors, not copies."""

    settings: list[dict[str, Any]]
    base: dict[str, Tensor]
    factors: dict[str, Tensor]  # One LoRA adapter, of scale 1, for all those in effect.
    digests: dict[str, str]

    @classmethod
    def of(cls, model: Any) -> "_Snapshot":
        settings = settings_of(config_of(model), model)
        for config in getattr(model, "peft_config", {}).values():
            checked_config(config)
        children, pairs = {}, {}
        for path, module in model.named_modules(remove_duplicate=False):
            path = path.replace("._checkpoint_wrapped_module", "")  # State dicts omit it.
            if isinstance(getattr(module, "modules_to_save", None), torch.nn.ModuleDict):
                children[path] = _active_copy(module)
            elif isinstance(getattr(module, "lora_A", None), torch.nn.ModuleDict):
                children[path] = "base_layer"
                pairs[path] = _factors(module)
        base = _unwrapped(model.state_dict(), children)
        rank = max((len(down) for down, _ in pairs.values()), default=0)
        factors = {}
        for path, (down, up) in pairs.items():
            spare = rank - len(down)
            factors[f"{path}.lora_A.weight"] = torch.nn.functional.pad(down, (0, 0, 0, spare))
            factors[f"{path}.lora_B.weight"] = torch.nn.functional.pad(up, (0, spare))
        digests = {name: tensor_digest(name, each) for name, each in (base | factors).items()}
        return cls(settings, base, factors, digests)

    @property
    def lora_config(self) -> dict[str, int] | None:
        if not self.factors:
            return None
        rank = len(next(iter(self.factors.values())))
        return {"r": rank, "lora_alpha": rank}

    @property
    def structure(self) -> str:
        """A digest of what `update_weights` cannot change."""
        shapes = {name: list(tensor.shape) for name, tensor in self.base.items()}
        # This count changes when a head is tied to the embedding, or parts from it.
        matrices = len({self.digests[name] for name, shape in shapes.items() if len(shape) == 2})
        return digest([self.settings, shapes, matrices, bool(self.factors)])


class _SingleAdapterView(torch.nn.Module):
    """A model in the form that `from_transformers` takes: at most one adapter, switched on."""

    def __init__(self, source: Any, state: _Snapshot) -> None:
        super().__init__()
        self.config = source.config
        self.generation_config = getattr(source, "generation_config", None)
        self.peft_config = {"default": state.lora_config} if state.factors else {}
        self._tensors = state.base | state.factors
        # The class of the outermost of these says what kind of model this is.
        self._parts = [m for m in source.modules() if isinstance(m, transformers.PreTrainedModel)]

    def modules(self, *_: Any) -> Any:
        return iter(self._parts)

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        return self._tensors


def _unwrapped(tensors: Mapping[str, Tensor], children: Mapping[str, str]) -> dict[str, Tensor]:
    """`tensors`, as if each module in `children` were replaced by the child named there."""
    kept = {}
    for name, tensor in tensors.items():
        paths = accumulate(name.split("."), "{}.{}".format)
        path = next((each for each in paths if each in children), None)
        if path is None:
            kept[name] = tensor
        elif name.startswith(inner := f"{path}.{children[path]}."):
            kept[f"{path}.{name.removeprefix(inner)}"] = tensor
    return kept


def _active_copy(wrapper: Any) -> str:
    """The child that PEFT runs, of a module that adapters train in full."""
    active = wrapper.active_adapters
    if wrapper.disable_adapters or not active or set(active) - set(wrapper.modules_to_save):
        return "original_module"
    return f"modules_to_save.{active[0]}"


@torch.no_grad()
def _factors(layer: Any) -> tuple[Tensor, Tensor]:
    """[rank, in] and [out, rank], whose product a LoRA layer's forward adds to its base weight."""
    weights = {n: (down.weight, layer.lora_B[n].weight) for n, down in layer.lora_A.items()}
    weights |= {n: (down, layer.lora_embedding_B[n]) for n, down in layer.lora_embedding_A.items()}
    if layer.disable_adapters:  # The forward would first take merged adapters out again.
        names, sign = layer.merged_adapters, -1
    else:
        names, sign = [] if layer.merged else layer.active_adapters, 1
    names = [name for name in names if name in weights]
    if not names:
        return torch.zeros(1, layer.in_features), torch.zeros(layer.out_features, 1)
    downs = [weights[name][0].float() for name in names]
    ups = [weights[name][1].float() * (sign * layer.scaling[name]) for name in names]
    return torch.cat(downs), torch.cat(ups, dim=1)
