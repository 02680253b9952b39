"""A model that code written for transformers can call."""

import inspect
import warnings
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from logitpack.api.lengths import length_needed
from logitpack.arguments import integer
from logitpack.backends.choice import choose
from logitpack.errors import InputError
from logitpack.integrations.transformers.decoding import Decoder
from logitpack.integrations.transformers_arguments import (
    IGNORED_KEYWORDS,
    NO_GRADIENTS,
    decoder_start,
    id_batch,
    integers,
    lacking,
    load_decoder,
    load_keywords,
    num_layers,
    refuse,
    refuse_encoder,
    split_hub,
    transformers_config,
    unpadded,
)
from logitpack.model import Model
from logitpack.options import Name

__all__ = ["AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "LogitpackModel"]

_IGNORE_INDEX = -100  # the label of a position that the loss leaves out
# These options of `generate` need attention weights, embeddings or transformers' cache.
_LACKING = (
    "assistant_early_exit",
    "assistant_model",
    "cache",
    "dola_layers",
    "encoder_outputs",
    "guidance_scale",
    "inputs_embeds",
    "output_attentions",
    "output_hidden_states",
    "past_key_values",
    "penalty_alpha",
    "position_ids",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "token_type_ids",
)


@dataclass
class _GenerateCall:
    decoding: bool = False  # transformers has finished checking the arguments.


_generating = ContextVar[_GenerateCall | None]("generating", default=None)


class LogitpackModel(PreTrainedModel, GenerationMixin):
    """A logitpack model in the shape of a transformers one.

    `AutoModelForCausalLM` and `AutoModelForSeq2SeqLM` are other names for this class. Make one with
    `from_pretrained`, or wrap `runtime`, a model from `logitpack.load`. Outputs are float32, on the
    device of the inputs. There are no gradients and no `parameters()`. An encoder, such as BERT, is
    refused.
    """

    def __init__(self, runtime: Model, generation_config: GenerationConfig | None = None) -> None:
        if not isinstance(runtime, Model):
            raise InputError(f"expected what logitpack.load returns, not {type(runtime).__name__}")
        refuse_encoder(runtime)
        config = transformers_config(runtime.config)
        config._attn_implementation, config.name_or_path = "eager", runtime.info["name"]
        super().__init__(config)
        self.runtime = runtime
        self.generation_config = generation_config or _generation_config(runtime, config)
        self.train(mode=False)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, name: Name | None = None, **options: Any
    ) -> Self:
        """Load a model. This takes the options of `logitpack.load`, and these of transformers:

        - `token`, `revision`, `local_files_only` and `cache_dir` find the weights. `cache_dir` also
          keeps the compiled graphs, and a model that is only in the usual cache is read from there.
        - `torch_dtype` is another name for `dtype`.
        - `device_map` may be `"auto"` or name one device. An Inferentia2 is used if there is one,
          unless you pass `backend="torch"`.
        - `pad_token_id` is the id with which `generate` pads finished rows.
        - `load_in_8bit` and `load_in_4bit` set `quantization`.
        - Those that change no result, such as `attn_implementation` and `low_cpu_mem_usage`, are
          ignored. So is `trust_remote_code`: a checkpoint's own code is never run.
        """
        name = options.pop("pretrained_model_name_or_path", name)
        if (dtype := options.pop("torch_dtype", None)) is not None:
            options.setdefault("dtype", dtype)
        refuse({"subfolder": options.pop("subfolder", None) or None}, "name the folder itself")
        pad_id = options.pop("pad_token_id", None)
        device = _mapped_device(options.pop("device_map", None))
        hub, others = split_hub(name, options)
        options = load_keywords({k: v for k, v in others.items() if k not in IGNORED_KEYWORDS})
        _, torch_device = choose(options.get("backend", "auto"), options.get("device"))
        if torch_device is not None:  # A chip is used whatever `device_map` says.
            options.setdefault("device", device)
        model = cls(load_decoder(name, hub, **options))
        if pad_id is not None:
            model.config.pad_token_id = model.generation_config.pad_token_id = pad_id
        return model

    def __setattr__(self, name: str, value: Any) -> None:
        # TRL gives its models a forward that multiplies by the head's weights, which we lack.
        is_forward = name == "forward" and isinstance(value, MethodType)
        if (
            is_forward
            and "fused_lm_head" in inspect.signature(value, follow_wrapped=False).parameters
        ):
            raise InputError(
                "TRL's own trainers read a model's weights, which a logitpack model does not "
                "expose; import DPOTrainer or KTOTrainer from logitpack.integrations.trl, and pass "
                "this model as ref_model"
            )
        super().__setattr__(name, value)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        logits_to_keep: int = 0,
        use_cache: bool | None = None,
        **others: Any,
    ) -> Any:
        """Compute `logits`, with `loss` and the hidden states if they are asked for.

        A padded row gives what it would alone. Its padding has zero logits, and is left out of the
        loss. Hidden states take a second run of the model. No KV cache is returned.
        """
        model = self.runtime
        position_ids = others.pop("position_ids", None)
        refuse(others)
        ids = _input_ids(input_ids)
        mask = _checked_mask("attention_mask", attention_mask, ids)
        _check_positions(position_ids, ids, mask)
        if not model.is_encoder_decoder:
            refuse({"decoder_input_ids for a model without an encoder": decoder_input_ids})
        if decoder_input_ids is not None:
            decoder_input_ids = id_batch("decoder_input_ids", decoder_input_ids)
        _check_decoder_mask(decoder_attention_mask, decoder_input_ids)
        kept = integer("logits_to_keep", logits_to_keep, 0)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if labels is not None:
            fed = decoder_input_ids if model.is_encoder_decoder else ids
            labels = _checked_labels(model, labels, fed)
            if fed is None:
                decoder_input_ids = _shifted_right(model, labels)

        inputs = {"attention_mask": mask, "decoder_input_ids": decoder_input_ids}
        if kept == 1 and labels is None and not output_hidden_states:
            logits = model.logits(ids, positions="last", **inputs)[:, None]
            if mask is not None and not model.is_encoder_decoder:
                logits[mask[:, -1].cpu() == 0] = 0  # Logits are zero at padding.
        else:
            logits = model.logits(ids, **inputs)
        fields: dict[str, Any] = {"logits": logits[:, -kept:].to(ids.device)}
        if labels is not None:
            fields["loss"] = _loss(model, logits, labels, mask).to(ids.device)
        states: Any = _hidden_states(model, ids, **inputs) if output_hidden_states else None
        if model.is_encoder_decoder:
            output: Any = Seq2SeqLMOutput(decoder_hidden_states=states, **fields)
        else:
            output = CausalLMOutputWithPast(hidden_states=states, **fields)
        return output.to_tuple() if return_dict is False else output

    def generate(
        self, inputs: Any = None, generation_config: Any = None, *others: Any, **options: Any
    ) -> Any:
        """Run transformers' own `generate`, with its options and outputs.

        Greedy search and sampling run on logitpack's decoder. Beam search and other logits
        processors run in transformers' slower loop, with a warning. A prompt is never cut: if it
        and its new tokens do not fit in `max_length`, the call is refused.
        """
        if not isinstance(generation_config, GenerationConfig | None):
            raise InputError("generation_config must be a transformers.GenerationConfig")
        if (ids := options.get("input_ids") if inputs is None else inputs) is not None:
            ids = _input_ids(ids)
        if (mask := options.get("attention_mask")) is not None:
            options["attention_mask"] = _checked_mask("attention_mask", mask, ids)
        given = vars(generation_config or GenerationConfig())
        settings = vars(self.generation_config) | {k: v for k, v in given.items() if v is not None}
        refuse({name: options.get(name, settings.get(name)) for name in _LACKING})
        before = _generating.set(call := _GenerateCall())
        try:
            return super().generate(inputs, generation_config, *others, **options)
        except (TypeError, ValueError) as error:
            if call.decoding or isinstance(error, InputError):
                raise
            raise InputError(f"generate cannot use these options: {error}") from error
        finally:
            _generating.reset(before)

    def get_encoder(self, modality: str | None = None) -> torch.nn.Module:
        if not _generating.get():  # Other callers would mistake the ids for the encoder's states.
            raise lacking("get_encoder", "use transformers for the encoder's states")
        return _PassIdsOn()

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """Each step in transformers gives the whole sequence. The prefix cache has its start."""
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "logits_to_keep": 1}
        if self.runtime.is_encoder_decoder:
            return inputs | {"input_ids": _source_ids(kwargs), "decoder_input_ids": input_ids}
        if attention_mask is None:
            return inputs
        mask, order = attention_mask.sort(stable=True)  # This moves all padding to the left.
        return inputs | {"input_ids": input_ids.gather(1, order), "attention_mask": mask}

    def _sample(  # type: ignore[override]
        self,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **kwargs: Any,
    ) -> Any:
        _start_decoding()
        source = _source_ids(kwargs) if self.runtime.is_encoder_decoder else input_ids
        prompts = unpadded(source, kwargs.get("attention_mask"))
        budget = generation_config.max_length - input_ids.shape[1]
        # One forward gives this token, though `Model.generate` would have no position for it.
        is_last_token = budget == 1 and max(map(len, prompts)) == self.runtime.max_length
        if not is_last_token:
            self._check_room(prompts, budget)
            decoder = Decoder(
                self.runtime,
                input_ids,
                prompts,
                logits_processor,
                stopping_criteria,
                generation_config,
            )
            if (feature := decoder.missing_feature()) is None:
                return decoder.run(kwargs.get("streamer"))
            _warn_of_slowness(feature)
        return super()._sample(  # type: ignore[misc]
            input_ids, logits_processor, stopping_criteria, generation_config, **kwargs
        )

    def _beam_search(self, *args: Any, **kwargs: Any) -> Any:
        _start_decoding()
        _warn_of_slowness("beam search")
        return super()._beam_search(*args, **kwargs)  # type: ignore[misc]

    def _prepare_cache_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        """The cache is on the device, out of transformers' reach."""

    def _check_room(self, prompts: list[list[int]], budget: int) -> None:
        """`Model.generate` would drop the start of a prompt, which transformers never does."""
        if not all(prompts):
            raise InputError("it has no tokens; give it at least one", prompts.index([]))
        longest, limit = max(map(len, prompts), default=0), self.runtime.max_length
        needed = length_needed(self.runtime, longest, budget)
        if needed > limit:
            raise InputError(
                f"a prompt of {longest} tokens and {budget} new ones exceed max_length={limit}; "
                f"lower max_new_tokens, or load the model with max_length={needed}"
            )

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise InputError(NO_GRADIENTS)
        super().train(mode)
        return self

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise lacking("resize_token_embeddings", "pad with a token that the model already has")

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise lacking("save_pretrained", "keep the checkpoint that this model was loaded from")

    def load_state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise lacking("load_state_dict", "use model.runtime.update_weights")


AutoModelForCausalLM = AutoModelForSeq2SeqLM = LogitpackModel


class _PassIdsOn(torch.nn.Module):
    """Stands in for the encoder in `generate`. The real encoder's output stays on the device."""

    def forward(self, input_ids: Tensor, **ignored: Any) -> BaseModelOutput:
        return BaseModelOutput(input_ids)


def _input_ids(given: Any) -> Tensor:
    if not isinstance(given, Tensor):
        raise InputError('input_ids must be a tensor; tokenize with return_tensors="pt"')
    return id_batch("input_ids", given)


def _checked_mask(name: str, given: Any, ids: Tensor | None) -> Tensor | None:
    """The mask as a tensor, which must have the shape of `ids` if those are known."""
    if given is None:
        return None
    try:
        mask = torch.as_tensor(given)
    except (RuntimeError, TypeError, ValueError):
        raise InputError(f"{name} must be a tensor of 0s and 1s, not {given!r:.60}") from None
    if mask.ndim != 2 or (ids is not None and mask.shape != ids.shape):
        wanted = "[batch, length]" if ids is None else f"{list(ids.shape)}, like its ids"
        raise InputError(f"{name} must have shape {wanted}, not {list(mask.shape)}")
    return mask


def _check_positions(given: Any, ids: Tensor, mask: Tensor | None) -> None:
    """Only the positions that logitpack would use anyway can be asked for."""
    if given is None:
        return
    position_ids = integers("position_ids", given)
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
    fits = position_ids.shape in (ids.shape, (1, *ids.shape[1:]))
    if not fits or (real & (position_ids != real.cumsum(-1) - 1)).any():
        raise lacking("position_ids other than 0, 1, 2, ... from each row's first real token")


def _check_decoder_mask(given: Any, decoder_ids: Tensor | None) -> None:
    """Padding on the right needs no mask, because no real token attends to a later one."""
    mask = _checked_mask("decoder_attention_mask", given, decoder_ids)
    if mask is not None and (mask.long().diff() > 0).any():
        raise lacking("a decoder_attention_mask with padding before a token", "pad on the right")


def _checked_labels(model: Model, labels: Any, ids: Tensor | None) -> Tensor:
    is_batch = isinstance(labels, Tensor) and labels.ndim == 2 and labels.numel()
    if not is_batch or (ids is not None and labels.shape != ids.shape):
        raise InputError("labels must be a tensor [batch, length], in the shape of the ids")
    known = (labels == _IGNORE_INDEX) | ((labels >= 0) & (labels < model.vocab_size))
    if labels.is_floating_point() or labels.dtype == torch.bool or not known.all():
        raise InputError(f"labels must be ids from 0 to {model.vocab_size - 1}, or {_IGNORE_INDEX}")
    return torch.as_tensor(labels).cpu().long()


def _shifted_right(model: Model, labels: Tensor) -> Tensor:
    """The ids that the decoder is fed in order to predict `labels`."""
    shifted = torch.nn.functional.pad(labels, (1, -1), value=decoder_start(model))
    return shifted.masked_fill(shifted == _IGNORE_INDEX, model.config.get("pad_token_id") or 0)


def _loss(model: Model, logits: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
    if not model.is_encoder_decoder:
        logits, targets = logits[:, :-1], targets[:, 1:]
        if mask is not None:  # Padding counts neither as an input nor as a target.
            real = mask.cpu().bool()
            targets = targets.masked_fill(~(real[:, :-1] & real[:, 1:]), _IGNORE_INDEX)
    # It goes a row at a time, so that no second array as large as the logits is made.
    rows = zip(logits, targets, strict=True)
    sums = [torch.nn.functional.cross_entropy(*row, reduction="sum") for row in rows]
    return torch.stack(sums).sum() / (targets != _IGNORE_INDEX).sum()


def _hidden_states(model: Model, ids: Tensor, **inputs: Any) -> tuple[Tensor, ...]:
    layers, config = range(num_layers(model) + 1), model.config
    # The last state of OPT-350M is narrower than the others, so they cannot be stacked.
    narrows = config.get("word_embed_proj_dim") not in (None, config.get("hidden_size"))
    groups = [layers[:-1], layers[-1:]] if narrows else [layers]
    stacks = [model.hidden_states(ids, layers=group, **inputs) for group in groups]
    return tuple(states.to(ids.device) for stack in stacks for states in stack.unbind(1))


def _mapped_device(device_map: Any) -> Any:
    """The one device that `device_map` names, or None if it leaves the choice to us."""
    places = list(device_map.values()) if isinstance(device_map, dict) else [device_map]
    if not places or any(place != places[0] for place in places):
        raise lacking("a device_map with several devices", "pass tp_degree= or dp_degree=")
    if places[0] in (None, "auto", "balanced", "balanced_low_0", "sequential"):
        return None
    return f"cuda:{places[0]}" if isinstance(places[0], int) else places[0]


def _start_decoding() -> None:
    if call := _generating.get():
        call.decoding = True


def _source_ids(model_kwargs: dict[str, Any]) -> Any:
    return model_kwargs["encoder_outputs"][0]


def _generation_config(runtime: Model, config: Any) -> Any:
    if contents := runtime.generation_config:
        stored: Any = GenerationConfig.from_dict(contents)
        stored._original_object_hash = hash(stored)  # transformers 4.57 expects it.
        return stored
    return GenerationConfig.from_model_config(config)


def _warn_of_slowness(cause: str) -> None:
    warnings.warn(
        f"logitpack's decoder lacks {cause}, so transformers' loop runs instead; the result is the "
        "same, but each token takes a prefill forward, which is slower than a decode step",
        stacklevel=2,
    )
