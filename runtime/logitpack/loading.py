"""The ways to get a model."""

import json
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

from logitpack.api import Frontend
from logitpack.api.images import ImageInputs
from logitpack.arguments import flag, integer
from logitpack.arrays import dtype_name
from logitpack.backends import choice, growth, sizing
from logitpack.backends.compiled.graphs import MOST_LAYERS
from logitpack.backends.config import EngineConfig
from logitpack.backends.devices import neuron, neuron_host
from logitpack.backends.hardware import BACKENDS, INF2, Hardware
from logitpack.backends.interface import Bucket
from logitpack.checkpoints.checkpoint import Checkpoint, adapter_vocab
from logitpack.checkpoints.files import LazyTensor
from logitpack.checkpoints.location import DEFAULT_HUB, Hub, Location
from logitpack.checkpoints.memory import (
    config_of,
    has_new_head,
    inner_model,
    lora_config_of,
    snapshot,
)
from logitpack.checkpoints.origin import IN_MEMORY, Origin
from logitpack.checkpoints.pooling import Pooling, read_pooling
from logitpack.checkpoints.quantized import decoded, decoders_for
from logitpack.checkpoints.saved import (
    ADAPTER_CONFIG,
    SavedAdapter,
    SavedModel,
    Weights,
    adapted_config,
    draw_model,
    read_adapter,
    read_model,
    with_trained_padding,
)
from logitpack.checkpoints.tokenizer import adapted_tokenizer, load_tokenizer, saved_tokenizer
from logitpack.engine import replicas
from logitpack.engine.client import EngineClient, ModelWeights
from logitpack.errors import InputError
from logitpack.families import Family, describe, text_settings, with_vocab
from logitpack.layers.architecture import Architecture
from logitpack.layers.transformer import Transformer
from logitpack.model import Model
from logitpack.options import LOAD_OPTIONS, LoadOptions, Name, keywords_of
from logitpack.text.inputs import Inputs
from logitpack.text.tokenizer import Tokenizer
from logitpack.threads import in_background

_IMAGE_PACK = 1024  # A pack holds as many whole images as fit in this many tokens.
_ABOUT_FILES = {name for name, about in LOAD_OPTIONS.items() if about.is_for_files}
_SHOWN_IN_INFO = [name for name, about in LOAD_OPTIONS.items() if about.in_info]
_log = logging.getLogger("logitpack")


@keywords_of(LoadOptions)
def load(name: Name, **options: Any) -> Model:
    """Load a model from a hub id, a folder or a GGUF file.

    The keywords are the fields of [`LoadOptions`][logitpack.options.LoadOptions]. A folder without
    a tokenizer works with token ids only.
    """
    return load_from_hub(name, Hub(options.get("token")), **options)


def load_from_hub(
    name: Name,
    hub: Hub,
    *,
    adapter_revision: str | None = None,
    tokenizer_revision: str | None = None,
    resize_to_tokenizer: bool = False,
    **keywords: Any,
) -> Model:
    """`load`, with what the integrations need to behave like their hosts. It is not public.

    `hub` carries transformers' `token`, `cache_dir` and `local_files_only`, for the model, the
    adapter and the tokenizer alike. The `cache_dir` among `keywords` is still the compile cache.
    `adapter_revision` is that of `adapter`, and `tokenizer_revision` that of a named `tokenizer`.
    A folder ignores its revision.

    An adapter that was saved with resized embeddings sets the vocabulary size. Failing that,
    `resize_to_tokenizer` does as lm-eval does: the tokenizer is that of `name`, not of `adapter`,
    and the vocabulary size is its length.
    """
    options = LoadOptions(**keywords)
    saved, adapter = _open(name, hub, options, adapter_revision)
    config = adapted_config(saved.config, adapter)
    loader = _Loader(config, options)  # It refuses what it can before any large download.
    base = describe(saved.config)
    if base.image_tower and (adapter or not options.pretrained):
        raise InputError(
            "a model of two towers takes neither an adapter nor pretrained=False; "
            "load a whole checkpoint"
        )
    weights = (
        read_model(saved, base, loader.family) if options.pretrained else draw_model(saved.config)
    )
    origin = Origin(
        config,
        weights.weight_digests,
        generation_config=dict(saved.generation_config()),
        hub=hub,
        tokenizer_given=options.tokenizer is not None,
    )

    # These may hold a tokenizer and settings for pooling, which replace the base model's.
    adapters = [saved.adapter] if saved.adapter and saved.adapter is not saved.location else []
    vocab = loader.family.architecture.vocab
    is_resized = vocab != base.architecture.vocab
    if adapter and options.adapter is not None:
        # lm-eval's rule holds unless the tokenizer that it picks does not fit the adapter.
        may_differ = is_resized and not origin.tokenizer_given
        if not resize_to_tokenizer or (
            may_differ and len(saved_tokenizer(saved, adapters)[0] or ()) != vocab
        ):
            adapters.append(adapter.location)

    def tokenizer_and_template() -> tuple[Any, Any]:
        if options.tokenizer is None:
            return saved_tokenizer(saved, adapters)
        return load_tokenizer(options.tokenizer, revision=tokenizer_revision, hub=hub), None

    found = in_background(tokenizer_and_template)
    with ExitStack() as on_failure:
        if adapter or resize_to_tokenizer:  # Only then can the tokenizer change the model.
            tokenizer, template = found.result()
            # An adapter that resizes the vocabulary has no base model to be told apart from.
            origin = replace(origin, chat_template=None if is_resized else template)
            may_resize = resize_to_tokenizer and not (adapter and adapter_vocab(base, adapter.lora))
            if may_resize and tokenizer is not None and len(tokenizer) != base.architecture.vocab:
                origin = replace(origin, config=with_vocab(config, len(tokenizer)))
                loader = _Loader(origin.config, options)
            origin = replace(origin, config=with_trained_padding(origin.config, adapter, tokenizer))
        origin, checkpoint = loader.apply_adapter(origin, base, weights.tensors, adapter)

        pooling = image_tower = None
        if base.image_tower:
            weights, preprocessing = read_model(saved, base.image_tower), saved.preprocessing()
            settings = json.dumps(preprocessing, sort_keys=True)
            origin = origin.with_digests(*weights.weight_digests, settings)
            image_tower = loader.start_tower(base.image_tower, origin, weights, preprocessing)
            on_failure.callback(image_tower.client.close)
        else:
            pooling = read_pooling(saved, adapters)
        revision = saved.location.revision
        model = loader.start(
            saved.name,
            origin,
            checkpoint,
            lambda: found.result()[0],
            revision,
            pooling,
            image_tower,
        )
        on_failure.pop_all()
    return model


@keywords_of(LoadOptions, without={*_ABOUT_FILES, "tokenizer"})
def from_transformers(model: Any, tokenizer: Any = None, **keywords: Any) -> Model:
    """Copy a transformers or PEFT model from memory.

    It takes the keywords of `load`, except `revision`, `token`, `pretrained` and `gguf_file`. The
    model may hold `bitsandbytes`, `fp8` or `compressed-tensors` weights. GPTQ and AWQ models are
    refused, because their kernels rearrange the weights.
    """
    source = inner_model(model)
    if unknown := keywords.keys() & _ABOUT_FILES:
        raise TypeError(f"from_transformers() got an unexpected keyword argument {min(unknown)!r}")
    options = LoadOptions(**keywords)
    adapter = _given_adapter(options, DEFAULT_HUB)
    base_config, lora = config_of(source), lora_config_of(source)
    defaults = getattr(source, "generation_config", None)
    origin = Origin(
        adapted_config(base_config, adapter),
        generation_config={} if defaults is None else json.loads(defaults.to_json_string()),
        tokenizer_given=tokenizer is not None,
    ).changed()
    loader, base = _Loader(origin.config, options), describe(base_config)
    # The state dict is the wrapper's, since only that can gather the weights that FSDP has sharded.
    tensors = snapshot({k: v for k, v in model.state_dict().items() if not base.skips(k)})
    tensors = decoded(tensors, base_config)
    if adapter is None:
        checkpoint = loader.checkpoint(
            lambda layers: Checkpoint.from_state_dict(
                loader.family, layers, tensors, lora, has_new_head(source)
            )
        )
        origin = origin.with_adapter(IN_MEMORY if lora else None)
    else:
        own = Checkpoint.from_state_dict(base, None, tensors, lora)
        origin, checkpoint = loader.apply_adapter(origin, base, own.tensors(), adapter)
        checkpoint.adapter_only |= own.adapter_only
        if tokenizer is None:
            tokenizer = adapted_tokenizer(None, adapter.location)
    tokenizer = load_tokenizer(tokenizer)
    origin = replace(origin, config=with_trained_padding(origin.config, adapter, tokenizer))
    name = source.config.name_or_path or type(source).__name__
    return loader.start(name, origin, checkpoint, lambda: tokenizer)


def plan(
    name: Name, *, hub: Hub = DEFAULT_HUB, hardware: Hardware | None = None, **keywords: Any
) -> EngineConfig:
    """What `load` would compile, from config.json and any adapter, without the model's weights.

    `hardware` stands for another host's NeuronCores.
    """
    options = LoadOptions(**keywords)
    saved, adapter = _open(name, hub, options)
    return _Loader(adapted_config(saved.config, adapter), options, hardware).engine_config


def _open(
    name: Name, hub: Hub, options: LoadOptions, adapter_revision: str | None = None
) -> tuple[SavedModel, SavedAdapter | None]:
    """The base model and its adapter. `adapter=` takes the place of one that `name` holds."""
    pretrained = flag("pretrained", options.pretrained)
    saved = SavedModel(name, options.revision, hub, options.gguf_file, with_adapter=pretrained)
    if options.adapter is None and saved.adapter:
        return saved, read_adapter(saved.adapter)
    return saved, _given_adapter(options, hub, adapter_revision)


def _given_adapter(
    options: LoadOptions, hub: Hub, revision: str | None = None
) -> SavedAdapter | None:
    if options.adapter is None:
        return None
    return read_adapter(Location(options.adapter, revision, ADAPTER_CONFIG, hub))


class _Loader:
    """Settles the back end and the sizes from a config alone, and then starts a model with them."""

    def __init__(
        self, config: Mapping[str, Any], options: LoadOptions, hardware: Hardware | None = None
    ) -> None:
        self.family, self._options = describe(config), options
        decoders_for(config)  # This refuses a method of quantisation that we lack.
        backend, self._device = choice.choose(options.backend, options.device)
        self._is_torch_on_cpu = self._device is not None and self._device.type == "cpu"
        if options.add_bos is not None:
            flag("add_bos", options.add_bos)
        if options.dp_degree != "auto":
            integer("dp_degree", options.dp_degree, 1)
        tp_degree, can = options.tp_degree, BACKENDS[backend]
        if can.on_neuron_cores and can.tensor_parallel and tp_degree == "auto":
            tp_degree = replicas.held_degree() or "auto"  # Later models share the first's cores.
        if hardware is None:
            hardware = neuron.visible_hardware() if can.on_neuron_cores else Hardware(INF2, 0)
        hardware = hardware._replace(device=self._device)
        on_cpu = can.on_host or self._is_torch_on_cpu
        chosen = replace(options, backend=backend, tp_degree=tp_degree)
        self._size = partial(
            sizing.size_as_tuned, self.family.architecture, chosen, on_cpu, hardware
        )
        main = growth.with_longer(self._size(self.family.tied), self._device, options)
        tower = self.family.image_tower
        self.engine_config = with_image_tower(main, tower.architecture) if tower else main

    def checkpoint(self, make: Callable[[Transformer], Checkpoint]) -> Checkpoint:
        """`make` gives the checkpoint for a model's layers.

        Only the weights show whether a head that config.json ties has values of its own. If it has,
        and the cores have no room for them, the sizes are settled again as for an untied head.
        """
        checkpoint = make(self.engine_config.model())
        if sizing.has_room_to_untie(self.engine_config):
            return checkpoint
        if checkpoint.is_tied:
            checkpoint.has_room_to_untie = False
            return checkpoint
        self.engine_config = self._size(tied=False)
        return make(self.engine_config.model())

    def apply_adapter(
        self,
        origin: Origin,
        base: Family,
        tensors: Mapping[str, LazyTensor],
        adapter: SavedAdapter | None,
    ) -> tuple[Origin, Checkpoint]:
        """`tensors` are those of `base`, the model before the adapter."""
        lora = None
        if adapter:
            lora = adapter.lora
            origin = origin.with_adapter(adapter.location.name, adapter.weight_digests)
        return origin, self.checkpoint(
            lambda layers: Checkpoint.from_base_model(self.family, layers, tensors, base, lora)
        )

    def start(
        self,
        name: str,
        origin: Origin,
        checkpoint: Checkpoint,
        wait_for_tokenizer: Callable[[], Any],
        revision: str | None = None,
        pooling: Pooling | None = None,
        image_tower: Frontend | None = None,
    ) -> Model:
        """The weights load while the tokenizer does, unless graphs have to be compiled first."""
        config = replace(self.engine_config, name=name)
        architecture, layout, length = config.architecture, config.layout, config.max_length

        @cache
        def checked_tokenizer() -> Tokenizer | None:
            if (hf := wait_for_tokenizer()) is None:
                return None
            for_encoder = architecture.encoder is not None or architecture.bidirectional
            return Tokenizer(hf, self._options.add_bos, for_encoder)

        if config.capabilities.compiles:
            checked_tokenizer()  # A fault in it must not show only after a long compile.
        if warning := sizing.memory_warning(config if checkpoint.is_tied else config.untied):
            _log.warning(warning)
        if config.capabilities.on_neuron_cores:
            choice.check_target(config.chip)
            if warning := neuron_host.libnrt_warning():
                _log.warning(warning)
        origin = replace(origin, quantization=layout.quantization)
        client, dp_degree = self._start_engine(config, checkpoint, origin)
        try:
            tokenizer = checked_tokenizer()
        except BaseException:
            client.close()
            raise
        settings, generation = text_settings(origin.config), origin.generation_config
        eos_ids = _eos_ids(tokenizer and tokenizer.hf, settings, generation)
        start_id = _start_id(tokenizer, settings, generation, architecture.vocab)
        is_length_given = self._options.max_length is not None
        frontend = Frontend(
            client=client,
            family=self.family,
            inputs=Inputs(architecture.vocab, tokenizer, start_id, length, self.family.media_ids),
            max_length=length,
            has_lm_head=checkpoint.has_lm_head,
            may_cut=is_length_given or length >= _own_limit(architecture, settings),
            eos_ids=frozenset(eos_ids),
            pooling=pooling,
            image_tower=image_tower,
        )
        # An option stands as it was given, unless loading has settled its value.
        info = {key: getattr(self._options, key) for key in _SHOWN_IN_INFO} | {
            "name": name,
            "revision": revision,
            "backend": config.backend,
            "device": client.engine.description,
            "dtype": dtype_name(layout.dtype),
            "tp_degree": layout.tp_degree,
            "dp_degree": dp_degree,
            "max_length": length,
            "max_length_given": is_length_given,
            "truncates": frontend.may_cut,
            "model_limit": architecture.max_positions,
            "buckets": [list(bucket) for bucket in layout.buckets],
            "layers_per_graph": layout.layers_per_graph,
            "prefix_cache": config.prefix_cache,
            "add_bos": bool(tokenizer and tokenizer.opening),
            "start_token_id": start_id,
            "eos_token_ids": eos_ids,
            "tasks": frontend.tasks,
            "pooling_from": pooling and ("gguf" if pooling.from_gguf else "sentence-transformers"),
        }
        _log.info("running on the %(backend)s back end (%(device)s) in %(dtype)s", info)
        return Model(frontend, info)

    def start_tower(
        self, family: Family, origin: Origin, weights: Weights, preprocessing: Mapping[str, Any]
    ) -> Frontend:
        """A tower is a model with an engine of its own, and this one's back end and degrees."""
        assert family.patch_embedding
        config = self.engine_config.image_tower
        assert config
        architecture, length = family.architecture, config.max_length
        checkpoint = Checkpoint(family, config.model(), weights.tensors)
        client, _ = self._start_engine(config, checkpoint, origin)
        return Frontend(
            client=client,
            family=family,
            inputs=Inputs(architecture.vocab, None, None, length),
            max_length=length,
            has_lm_head=checkpoint.has_lm_head,
            image_inputs=ImageInputs(family.patch_embedding, preprocessing),
        )

    def _start_engine(
        self, config: EngineConfig, checkpoint: Checkpoint, origin: Origin
    ) -> tuple[EngineClient, int]:
        """The client of a running engine, and its number of replicas."""
        options = self._options
        engine, count = replicas.start(config, self._device, options.dp_degree, options.cache_dir)
        weights = ModelWeights(checkpoint, origin, list(config.model().weights))
        client = EngineClient(engine, weights, survives_fork=self._is_torch_on_cpu and count == 1)
        try:
            client.prepare(decode=False)
        except BaseException:
            client.close()
            raise
        return client, count


def with_image_tower(main: EngineConfig, architecture: Architecture) -> EngineConfig:
    """All images have the same length, so each is a segment and no slot is empty."""
    length = architecture.max_positions
    layout = replace(
        main.layout,
        max_length=length,
        buckets=(Bucket(max(_IMAGE_PACK // length, 1) * length, length),),
        extra_buckets=(),
        decode_buckets=(),
        cache_rows=0,
        layers_per_graph=main.layout.layers_per_graph or MOST_LAYERS,
        bidirectional=True,
    )
    tower = EngineConfig(main.backend, architecture, layout, 0, "image tower", chip=main.chip)
    return replace(main, image_tower=tower)


def _own_limit(architecture: Architecture, config: Mapping[str, Any]) -> float:
    """The most tokens that transformers reads. With LongRoPE that is more than we can."""
    if architecture.learned_positions:
        return architecture.max_positions
    if declared := config.get("max_position_embeddings"):
        return max(int(declared), architecture.max_positions)
    return math.inf if architecture.stretches else architecture.max_positions


def _eos_ids(
    hf_tokenizer: Any, config: Mapping[str, Any], generation: Mapping[str, Any]
) -> list[int]:
    """The checkpoint's ids that end a generation, and then the tokenizer's."""
    own = {"eos_token_id": getattr(hf_tokenizer, "eos_token_id", None)}
    ids = _ids("eos_token_id", generation, config) + _ids("eos_token_id", own)
    return list(dict.fromkeys(ids))


def _start_id(
    tokenizer: Tokenizer | None,
    config: Mapping[str, Any],
    generation: Mapping[str, Any],
    vocab: int,
) -> int | None:
    """The token before a document: a BOS, or else an EOS that does not merely end a chat's turn."""
    declared = _ids("bos_token_id", config, generation)
    ends = _ids("eos_token_id", config) + _ids("eos_token_id", generation)
    if tokenizer is None:
        return next(iter(declared + ends), None)
    hf = tokenizer.hf
    starts = [*tokenizer.opening, hf.bos_token_id, *declared]
    template = str(getattr(hf, "chat_template", None) or "")
    if "eos_token" in template or (hf.eos_token and hf.eos_token in template):
        others = (t for t in ends if t in tokenizer.special_ids and t != hf.eos_token_id)
        starts += [token for token in others if hf.decode([token]) not in template]
    starts.append(hf.eos_token_id)
    return next((token for token in starts if token is not None and 0 <= token < vocab), None)


def _ids(key: str, *places: Mapping[str, Any]) -> list[int]:
    """From the first place that has any. Id 0 counts."""
    for value in (place.get(key) for place in places):
        ids = [
            each for each in (value if isinstance(value, list) else [value]) if type(each) is int
        ]
        if ids:
            return ids
    return []
