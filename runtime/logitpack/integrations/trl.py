"""TRL's DPO and KTO trainers, with the reference log-probabilities computed by logitpack."""

import copy
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from logitpack.checkpoints.lora import checked_config
from logitpack.errors import Error, InputError, import_extra
from logitpack.integrations.transformers import LogitpackModel
from logitpack.loading import from_transformers, load
from logitpack.model import Model

import_extra("trl", "trl", "logitpack.integrations.trl")

import trl
from accelerate.utils import gather_object, is_peft_model, tqdm
from datasets import IterableDataset

__all__ = ["DPOTrainer", "KTOTrainer"]

_BATCH_ROWS = 256  # logitpack packs a batch into forwards of its own size, so it can be large.
_MIXED_PRECISION = {"bf16": torch.bfloat16, "fp16": torch.float16}
# A collator that gives these to the policy changes what it computes from the ids.
_OTHER_MODEL_INPUTS = {"inputs_embeds", "pixel_values", "position_ids", "token_type_ids"}
_HUB_KEYWORDS = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "variant")


class _Reference:
    """The reference model. One that is made here exists only inside `loaded`."""

    def __init__(self, given: Any, trainer: Any) -> None:
        self._given, self._trainer = given, trainer
        self._model: Model | None = None
        self._digest: object = None  # It describes the weights that the first pass used.
        self._policy_dtype = trainer.model.dtype
        self._policy_config = copy.deepcopy(trainer.model.config)

    @contextmanager
    def loaded(self) -> Iterator[Model]:
        """Nested blocks share one load."""
        if self._model is not None:
            yield self._model
            return
        with ExitStack() as stack:
            is_users = isinstance(self._given, Model)
            model = self._given if is_users else stack.enter_context(self._load())
            if model.is_encoder or model.is_encoder_decoder:
                raise InputError("the reference model has an encoder; use a decoder-only model")
            self._model = model
            stack.callback(setattr, self, "_model", None)
            yield model

    def _load(self) -> Model:
        if isinstance(self._given, str | os.PathLike):
            with ExitStack() as on_failure:
                options = self._options(self._policy_dtype)
                model = on_failure.enter_context(load(self._given, **options))
                if not self._is_unchanged(model.fingerprint()):
                    raise _lost_reference(f"{self._given} has changed")
                on_failure.pop_all()
            return model
        if self._trainer.is_fsdp_enabled or is_deepspeed_zero3_enabled():
            raise InputError(
                "under FSDP or ZeRO-3 a process may hold only a part of a model's weights; pass "
                "the name of the reference's checkpoint as ref_model"
            )
        source = self._initial_policy() if self._given is None else self._given
        if self._given is not None and not self._is_unchanged(_checksum(source)):
            raise _lost_reference("the weights of ref_model have changed")
        try:
            return from_transformers(source, **self._options(source.dtype))
        except InputError as error:
            raise InputError(
                f"logitpack cannot run the reference model: {error}. Pass another as ref_model, or "
                "use TRL's own trainer"
            ) from error

    def _options(self, dtype: torch.dtype) -> dict[str, Any]:
        """The reference runs where the policy does, and in its precision."""
        accelerator = self._trainer.accelerator
        return {
            "backend": "torch",
            "device": accelerator.device if accelerator.device.type == "cuda" else "cpu",
            "dtype": _MIXED_PRECISION.get(accelerator.mixed_precision, dtype),
            "prefix_cache": 0,  # Rows with one prompt are scored in one call.
        }

    def _is_unchanged(self, digest: object) -> bool:
        if self._digest is None:
            self._digest = digest
        return digest == self._digest

    def _initial_policy(self) -> Any:
        """Once training has changed the policy, only its checkpoint can have those weights."""
        policy = self._trainer.model
        source = _peft_reference(policy) if is_peft_model(policy) else policy
        if self._is_unchanged(_checksum(source)):
            return source
        config, keywords = self._policy_config, self._trainer.args.model_init_kwargs or {}
        lost = _lost_reference("the policy has changed, and no checkpoint has its initial weights")
        if not config.name_or_path or is_peft_model(source):
            raise lost
        hub = {"revision": getattr(config, "_commit_hash", None) or "main"}
        hub |= {name: keywords[name] for name in _HUB_KEYWORDS if name in keywords}
        try:
            saved = type(source).from_pretrained(
                config.name_or_path, config=config, dtype=self._policy_dtype, **hub
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise lost from error
        if not self._is_unchanged(_checksum(saved)):
            raise lost
        return saved


class _Trainer:
    """What the two trainers share. It comes before TRL's class among their bases."""

    _config_class: ClassVar[Any]
    _columns: tuple[str, ...]  # TRL's collator reads the reference's sums under these names.
    _prefixes: tuple[str, ...]  # A batch has ids and masks under each of these.
    _name: str
    accelerator: Any
    args: Any
    data_collator: Any
    eval_dataset: Any
    train_dataset: Any
    model: Any
    processing_class: Any
    compute_ref_log_probs: Any
    _prepare_dataset: Any

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *others: Any,
        **options: Any,
    ) -> None:
        parent: Any = super()
        if not hasattr(parent, "_precompute_ref_logps"):
            raise Error(
                f"logitpack cannot work with trl {trl.__version__}; install trl 1.20 or 1.21"
            )
        if isinstance(model, Model | LogitpackModel):
            raise InputError("logitpack computes no gradients; pass its model as ref_model")
        self._given_reference = _checked_reference(ref_model, model)
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = self._config_class(f"{name.split('/')[-1]}-{self._name}")
        if args.sync_ref_model:
            raise self._needs_trl("sync_ref_model=True changes the reference during training")
        self._check_datasets(train_dataset)
        self._check_datasets(eval_dataset)
        args.precompute_ref_log_probs = True
        # Without a reference, TRL would add an adapter to a PEFT policy, to serve as one.
        is_peft = not isinstance(model, str) and is_peft_model(model)
        unused = _empty_model() if is_peft and ref_model is not None else None

        self._reference: _Reference | None = None
        with self._sharing_one_load():
            datasets = train_dataset, eval_dataset
            parent.__init__(model, unused, args, data_collator, *datasets, *others, **options)
        self.ref_model = self._reference  # Without one, TRL refuses new data after training.

    def evaluate(self, eval_dataset: Any = None, *others: Any, **options: Any) -> Any:
        if self._has_sums(eval_dataset):  # TRL's own method would ask for them again.
            return transformers.Trainer.evaluate(self, eval_dataset, *others, **options)  # type: ignore[arg-type]
        self._check_datasets(eval_dataset)
        return super().evaluate(eval_dataset, *others, **options)  # type: ignore[misc]

    def predict(self, test_dataset: Any, *others: Any, **options: Any) -> Any:
        """TRL's `predict` does not precompute, so its batches would lack the reference."""
        self._check_datasets(test_dataset)
        if "prompt_ids" not in test_dataset.column_names:
            tokenizer = self.processing_class
            test_dataset = self._prepare_dataset(test_dataset, tokenizer, self.args, "test")
        if not self._has_sums(test_dataset):
            test_dataset = self._precompute_ref_logps(test_dataset, "test")
        return super().predict(test_dataset, *others, **options)  # type: ignore[misc]

    def _has_sums(self, dataset: Any) -> bool:
        """Whether it is one that the trainer prepared at the start."""
        named = self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else ()
        return any(dataset is each for each in (self.train_dataset, self.eval_dataset, *named))

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int | None = None) -> Any:
        """`dataset` with the reference's sums as columns. TRL's `batch_size` is too small for us.

        TRL's own method keeps the sums on disk, under a key that covers neither our reference nor
        `max_length` and `ld_alpha`. So it would give one run the sums of another.
        """
        stale = [column for column in self._columns if column in dataset.column_names]
        dataset = dataset.remove_columns(stale)
        batches = self._own_batches(dataset)

        def collated(rows: list[int]) -> Any:
            return self.data_collator([dataset[row] for row in rows])

        found: list[tuple[int, list[float]]] = []
        with self._loaded_reference() as reference:
            for inputs in map(collated, batches):  # A bad row must not show only after hours.
                self._check_batch(reference, inputs)
            about = f"Computing reference log probs for {name} dataset"
            for rows in tqdm(batches, desc=about, disable=self.args.disable_tqdm):
                sums = self.compute_ref_log_probs(reference, collated(rows))
                table = torch.stack(sums[: len(self._columns)], dim=1)  # [rows, columns]
                found += zip(rows, table.tolist(), strict=True)
        by_row = dict(gather_object(found))
        for index, column in enumerate(self._columns):
            values = [by_row[row][index] for row in range(len(dataset))]
            dataset = dataset.add_column(column, np.array(values, np.float32))
        return dataset

    def _own_batches(self, dataset: Any) -> list[list[int]]:
        """This process's share of the rows. Those with one prompt are neighbours."""
        prompts = [hash(tuple(ids)) for ids in dataset.with_format(None)["prompt_ids"]]
        shares = np.array_split(np.argsort(prompts, kind="stable"), self.accelerator.num_processes)
        rows = shares[self.accelerator.process_index].tolist()
        size = self.args.precompute_ref_batch_size or _BATCH_ROWS
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    @contextmanager
    def _sharing_one_load(self) -> Iterator[None]:
        """A reference that is loaded inside this block stays until its end."""
        with ExitStack() as stack:
            self._keep: ExitStack | None = stack
            stack.callback(setattr, self, "_keep", None)
            yield

    @contextmanager
    def _loaded_reference(self) -> Iterator[Model]:
        if self._reference is None:
            self._reference = _Reference(self._given_reference, self)
        with ExitStack() as stack:
            yield (self._keep or stack).enter_context(self._reference.loaded())

    def _token_logprobs(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """For each prefix, [batch, length]. An entry is zero unless its token is a completion's."""
        tables, pairs, places = [], [], []
        for prefix in self._prefixes:
            ids = inputs[f"{prefix}input_ids"].cpu().numpy()
            real = inputs[f"{prefix}attention_mask"].cpu().numpy() != 0
            wanted = inputs[f"{prefix}completion_mask"].cpu().numpy() != 0
            tables.append(table := np.zeros(ids.shape, np.float32))
            for row in range(len(ids)):
                columns = np.flatnonzero(real[row])
                tokens, is_wanted = ids[row, columns], wanted[row, columns]
                scored = np.flatnonzero(is_wanted[1:]) + 1  # Nothing predicts the first token.
                if len(scored):
                    start = scored[0]
                    pairs.append((tokens[:start], tokens[start : scored[-1] + 1]))
                    places.append((table[row], columns[scored], scored - start))
        with self._loaded_reference() as reference:
            self._check_batch(reference, inputs)
            scores = reference.score(pairs)
        for (entries, columns, picked), score in zip(places, scores, strict=True):
            entries[columns] = score.token_logprobs[picked]
        return [torch.from_numpy(table).to(inputs["input_ids"].device) for table in tables]

    def _check_batch(self, reference: Model, inputs: Mapping[str, Tensor]) -> None:
        if others := _OTHER_MODEL_INPUTS & inputs.keys():
            raise InputError(
                f"the collator gives {min(others)}, but logitpack reads only ids and masks; leave "
                f"it out, or use trl.{self._name}Trainer"
            )
        masks = (inputs[f"{prefix}attention_mask"] for prefix in self._prefixes)
        longest, limit = max(int(mask.sum(1).max()) for mask in masks), reference.max_length
        if longest > limit + 1:  # The last token is predicted, and never fed.
            remedy = f"set max_length={limit} in {self._name}Config"
            if longest - 1 <= reference.info["model_limit"]:
                remedy += f", or pass logitpack.load(name, max_length={longest - 1}) as ref_model"
            raise InputError(
                f"a row has {longest} tokens, but the reference model's max_length is {limit}; "
                + remedy
            )

    def _check_datasets(self, given: Any) -> None:
        for dataset in given.values() if isinstance(given, Mapping) else [given]:
            if isinstance(dataset, IterableDataset):
                raise self._needs_trl("an IterableDataset can only be read during training")
            if {"image", "images"} & set(getattr(dataset, "column_names", ())):
                raise self._needs_trl("TRL reads a dataset's images only during training")

    def _needs_trl(self, cause: str) -> InputError:
        return InputError(
            f"{cause}, but logitpack computes the reference log-probabilities beforehand; use "
            f"trl.{self._name}Trainer"
        )


class DPOTrainer(_Trainer, trl.DPOTrainer):  # type: ignore[misc]
    """`trl.DPOTrainer`, with the reference log-probabilities computed before training.

    It takes TRL's arguments, and sets `precompute_ref_log_probs`. `ref_model` may be a checkpoint's
    name, a transformers model, or a model that logitpack has loaded. By default it is the initial
    policy. A model that the trainer loads or copies is freed before training starts.
    """

    _config_class = trl.DPOConfig
    _columns = ("ref_chosen_logps", "ref_rejected_logps")
    _prefixes = ("",)

    def compute_ref_log_probs(
        self, model: Any, inputs: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The sums of the chosen and of the rejected rows, under this trainer's reference."""
        (logprobs,) = self._token_logprobs(inputs)
        if self.ld_alpha is not None:
            # LD-DPO scales the tokens that one completion has beyond the length of the other.
            counts = inputs["completion_mask"][:, 1:].cumsum(1)
            common = torch.minimum(*counts[:, -1:].chunk(2)).repeat(2, 1)
            logprobs[:, 1:] *= torch.where(counts > common, self.ld_alpha, 1.0)
        chosen, rejected = logprobs.sum(1).chunk(2)
        return chosen, rejected


class KTOTrainer(_Trainer, trl.KTOTrainer):  # type: ignore[misc]
    """`trl.KTOTrainer`, with a reference like that of `DPOTrainer`."""

    _config_class = trl.KTOConfig

    @property
    def _columns(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(f"ref_{prefix}logps" for prefix in self._prefixes)

    @property
    def _prefixes(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("", "KL_") if self.calculate_KL else ("",)

    def compute_ref_log_probs(
        self, model: Any, inputs: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """The sums of the completions, and of the mismatched ones if the loss has a KL term."""
        sums = [logprobs.sum(1) for logprobs in self._token_logprobs(inputs)]
        return sums[0], sums[1] if self.calculate_KL else None


def _checked_reference(given: Any, policy: Any) -> Any:
    if isinstance(given, LogitpackModel):
        return given.runtime
    if isinstance(given, torch.nn.Module):
        if given is policy:
            raise InputError("ref_model is the policy itself; leave it out for the initial policy")
        if hasattr(given, "config"):
            return given
    if given is None or isinstance(given, str | os.PathLike | Model):
        return given
    raise InputError(
        "ref_model must be a checkpoint's name, a transformers model or what logitpack.load "
        f"returns, not {type(given).__name__}"
    )


def _empty_model() -> Any:
    """A model that TRL accepts as a reference, and that is never run."""
    config = transformers.GPT2Config(
        vocab_size=1, n_positions=1, n_embd=1, n_layer=0, n_head=1, bos_token_id=0, eos_token_id=0
    )
    with torch.random.fork_rng(devices=[]):  # Training must draw the numbers that it would anyway.
        return transformers.GPT2LMHeadModel(config)


def _peft_reference(policy: Any) -> Any:
    """What TRL runs as a PEFT policy's reference: its "ref" adapter, or else no adapter."""
    config = policy.peft_config.get("ref")
    if policy.active_peft_config.is_prompt_learning:
        if config is not None:
            raise InputError("logitpack cannot run learned prompts; use TRL's own trainer")
        return policy.get_base_model()
    if config is not None:
        try:
            checked_config(config)
        except InputError:  # Merging writes to the weights, so this takes a whole copy.
            merged = copy.deepcopy(policy)
            merged.set_adapter("ref")
            return merged.merge_and_unload()

    # This copy has modules of its own, but the policy's tensors, whose flags PEFT may change.
    trainable = [(weight, weight.requires_grad) for weight in policy.parameters()]
    shared = {id(tensor): tensor for tensor in (*policy.parameters(), *policy.buffers())}
    view = copy.deepcopy(policy, shared)
    try:
        if config is not None:
            view.set_adapter("ref")
            for name in view.peft_config.keys() - {"ref"}:
                view.delete_adapter(name)
            return view
        # PEFT's `unload` would keep the trained copies of `modules_to_save`.
        for name, module in list(view.named_modules()):
            if "original_module" in dict(module.named_children()):
                view.set_submodule(name, module.original_module)
        return view.unload()
    finally:
        for weight, flag in trainable:
            weight.requires_grad_(flag)


def _checksum(model: torch.nn.Module) -> int:
    checksum = 0
    for _, tensor in sorted(model.state_dict().items()):
        if type(tensor) is Tensor and not tensor.is_meta:  # `from_transformers` refuses the others.
            checksum = zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


def _lost_reference(cause: str) -> InputError:
    return InputError(
        f"the reference model is needed for new data, but {cause}; give the data as eval_dataset "
        "when you make the trainer and then use trainer.eval_dataset, or pass a ref_model that "
        "stays as it is"
    )
