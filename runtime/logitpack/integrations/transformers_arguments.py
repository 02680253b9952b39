"""Arguments in transformers' forms, which all the adapters take.

These are the keywords of `from_pretrained`, the settings of `generate`, and padded batches.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from torch import Tensor

from logitpack.arguments import flag, integer
from logitpack.checkpoints.location import Hub
from logitpack.errors import InputError
from logitpack.families import text_settings
from logitpack.loading import load_from_hub
from logitpack.model import Model
from logitpack.options import LOAD_OPTIONS, SAMPLING_OPTIONS, Name

LOAD_KEYWORDS = frozenset(LOAD_OPTIONS)
HUB_KEYWORDS = frozenset({"local_files_only", "token", "use_auth_token"})
# These change how transformers works, but not what it computes. A checkpoint's code is never run.
IGNORED_KEYWORDS = {
    "attn_implementation",
    "low_cpu_mem_usage",
    "offload_folder",
    "offload_state_dict",
    "resume_download",
    "return_dict",
    "trust_remote_code",
    "use_cache",
    "use_safetensors",
    "weights_only",
}
_LOAD_IN = {"load_in_8bit": "int8", "load_in_4bit": "int4"}
# These tune bitsandbytes' own rounding, which ours replaces.
_BITSANDBYTES_DETAILS = {
    "bnb_4bit_compute_dtype",
    "bnb_4bit_quant_storage",
    "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
    "llm_int8_threshold",
}
# The generation settings that change an answer, each with the value that switches it off. None
# does too. One that `SamplingParams` has by the same name is passed on, and others are unsupported.
_SWITCHED_OFF = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "repetition_penalty": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
}
# Greedy search ignores these.
_SWITCHED_OFF_IN_SAMPLING = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_p": 0,
    "top_h": None,
    "top_k": 0,
    "top_p": 1,
    "typical_p": 1,
}
_ALL_SWITCHED_OFF = _SWITCHED_OFF | _SWITCHED_OFF_IN_SAMPLING
_OTHER_SETTINGS = ("early_stopping", "length_penalty", "min_length", "min_new_tokens")
GENERATION_SETTINGS = frozenset({*_ALL_SWITCHED_OFF, *_OTHER_SETTINGS})
# transformers uses these where neither the caller nor the checkpoint gives a value.
_DEFAULT_SETTINGS = {
    "top_k": 50,
    "top_p": 1.0,
    "min_p": None,
    "repetition_penalty": 1.0,
    "min_length": 0,
    "min_new_tokens": None,
}
NO_GRADIENTS = (
    "logitpack computes no gradients; train a transformers copy of the model, and pass its "
    "state_dict to update_weights"
)


def lacking(name: str, remedy: str = "leave it out") -> InputError:
    return InputError(f"logitpack does not support {name}; {remedy}")


def refuse(options: Mapping[str, Any], remedy: str = "leave it out") -> None:
    """Raise an error that names the first option whose value is neither None nor False."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise lacking(name, remedy)


def with_quantization(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, with the ways to ask for bitsandbytes turned into `quantization`."""
    rest = {name: value for name, value in options.items() if name not in _BITSANDBYTES_DETAILS}
    if (config := rest.pop("quantization_config", None)) is not None:
        settings = config.to_dict() if hasattr(config, "to_dict") else config
        if not isinstance(settings, Mapping) or not settings.keys() & _LOAD_IN.keys():
            remedy = "a quantised checkpoint needs none, and quantization= rounds any other"
            raise lacking("a quantization_config other than BitsAndBytesConfig", remedy)
        refuse({"llm_int8_skip_modules": settings.get("llm_int8_skip_modules") or None})
        rest |= {name: True for name in _LOAD_IN if settings.get(name)}
    for name, quantization in _LOAD_IN.items():
        if flag(name, rest.pop(name, None) or False):
            if rest.get("quantization") not in (None, quantization):
                raise InputError("load_in_8bit, load_in_4bit and quantization disagree; keep one")
            rest["quantization"] = quantization
    return rest


def load_keywords(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that `load` takes. Any other is refused, unless it is switched off."""
    options = with_quantization(options)
    refuse({name: value for name, value in options.items() if name not in LOAD_KEYWORDS})
    return {name: value for name, value in options.items() if name in LOAD_KEYWORDS}


def split_hub(
    name: Any, options: Mapping[str, Any], filename: str = "config.json"
) -> tuple[Hub, dict[str, Any]]:
    """How to fetch `name`, and the remaining options.

    `cache_dir` stays among them, since it also holds the compiled graphs. Callers that use it
    only for those keep their weights in the usual cache, so a `filename` found only there counts.
    """

    def is_cached(folder: Name | None) -> bool:
        cache = None if folder is None else Path(folder).expanduser()
        wanted = str(options.get("gguf_file") or filename)
        revision = str(options.get("revision") or "main")
        try:
            return isinstance(try_to_load_from_cache(str(name), wanted, cache, revision), str)
        except HFValidationError:  # It is the path of a folder, not a hub id.
            return False

    token = options.get("token", options.get("use_auth_token"))
    hub = Hub(token, options.get("cache_dir"), options.get("local_files_only") or False)
    if hub.cache_dir is not None and not is_cached(hub.cache_dir) and is_cached(None):
        hub = replace(hub, cache_dir=None)
    return hub, {key: value for key, value in options.items() if key not in HUB_KEYWORDS}


def needs_decoder(name: Any) -> InputError:
    return InputError(
        f"{name} is an encoder, so it cannot generate text or predict what follows a prompt; use a "
        "decoder here, and for a masked model's scores use logitpack.load, `logitpack score`, or "
        "an lm-eval task that does not generate"
    )


def refuse_encoder(model: Model) -> None:
    """For an adapter that takes a model's outputs as predictions of the next token."""
    if model.is_encoder:
        raise needs_decoder(model.info["name"])


def describes_encoder(config: Any) -> bool:
    """For a config of transformers, even that of a model which logitpack does not load."""
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        kinds = ("is_decoder", "is_encoder_decoder", "causal")
        return not any(getattr(config, kind, False) for kind in kinds)
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    return is_bidirectional or getattr(config, "is_causal", True) is False


def load_decoder(name: Any, hub: Hub, **options: Any) -> Model:
    """`load_from_hub`, for a model that has a decoder. Any other leaves the device free."""
    with ExitStack() as on_failure:
        model = on_failure.enter_context(load_from_hub(name, hub, **options))
        refuse_encoder(model)
        on_failure.pop_all()
    return model


def transformers_config(contents: Mapping[str, Any]) -> Any:
    """transformers' config object for the contents of a config.json."""
    if contents["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"this adapter needs transformers' config class for {contents['model_type']}, which "
            f"its version {transformers.__version__} lacks; upgrade it"
        )
    return transformers.CONFIG_MAPPING[contents["model_type"]].from_dict(dict(contents))


def num_layers(model: Model) -> int:
    """The number of layers in the decoder."""
    config = transformers_config(model.config)
    if model.is_encoder_decoder:
        return int(config.num_decoder_layers)
    return int(config.get_text_config().num_hidden_layers)


def decoder_start(model: Model) -> int:
    """The id that the decoder of a model with an encoder is fed first."""
    return model.config.get("decoder_start_token_id") or 0


def decoder_length(model: Model, prompt_tokens: int) -> int:
    """How many tokens the decoder has before the first new one."""
    return 1 if model.is_encoder_decoder else prompt_tokens


def checkpoint_settings(model: Model) -> dict[str, Any]:
    """The checkpoint's generation settings. Without generation_config.json, its config has them."""
    stored = model.generation_config or text_settings(model.config)
    return _DEFAULT_SETTINGS | {name: value for name, value in stored.items() if value is not None}


def unsupported_settings(settings: Mapping[str, Any], do_sample: bool) -> dict[str, Any]:
    """The settings in force that `Model.generate` lacks, with the values that switch them off."""
    return {
        name: off
        for name, off in (_ALL_SWITCHED_OFF if do_sample else _SWITCHED_OFF).items()
        if name not in SAMPLING_OPTIONS and settings.get(name) not in (None, off)
    }


def generate_options(settings: Mapping[str, Any], temperature: float, start: int) -> dict[str, Any]:
    """Keywords for `Model.generate`, where the decoder has `start` tokens before the new ones."""
    least = settings["min_new_tokens"]
    if least is None:
        least = max(integer("min_length", settings["min_length"] or 0, 0) - start, 0)
    options = {"min_new_tokens": least, "temperature": temperature}
    for name, option in SAMPLING_OPTIONS.items():
        if name in _ALL_SWITCHED_OFF:
            applies = settings.get(name) is not None and (temperature or name in _SWITCHED_OFF)
            options[name] = settings[name] if applies else option.default
    return options


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's global generator inside the block, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def integers(name: str, given: Any) -> Tensor:
    """`given` as a tensor of integers, of any shape."""
    try:
        values = torch.as_tensor(given)
    except (RuntimeError, TypeError, ValueError):
        values = torch.empty(0)
    if values.is_floating_point() or values.dtype == torch.bool:
        raise InputError(f"{name} must be a tensor of integers, not {given!r:.60}")
    return values


def id_batch(name: str, given: Any) -> Tensor:
    """`given` as token ids [batch, length], with at least one of each."""
    ids = integers(name, given)
    if ids.ndim != 2 or not ids.numel():
        raise InputError(f"{name} must have shape [batch, length], not {list(ids.shape)}")
    return ids


def padded(rows: Sequence[Sequence[int]], side: str, width: int = 0) -> tuple[Tensor, Tensor]:
    """Ids and their attention mask, each [rows, length]. The length is at least `width`."""
    width = max([width, *map(len, rows)])
    ids = torch.zeros(len(rows), width, dtype=torch.long)
    mask = torch.zeros_like(ids)
    for index, row in enumerate(rows):
        span = slice(width - len(row), width) if side == "left" else slice(len(row))
        ids[index, span] = torch.tensor(row, dtype=torch.long)
        mask[index, span] = 1
    return ids, mask


def unpadded(ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    rows = ids if mask is None else [row[kept.bool()] for row, kept in zip(ids, mask, strict=True)]
    return [row.tolist() for row in rows]
