"""Our trainers beside TRL's own, which run their reference model at every step."""

import gc
import json
import os
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
import transformers

import logitpack
from logitpack import InputError
from logitpack.integrations.transformers import AutoModelForCausalLM
from tests.support.models import tiny_checkpoint, tiny_encoder, tiny_model, tiny_tokenizer

trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))
ours = pytest.importorskip("logitpack.integrations.trl")

PAIRS = [
    {"prompt": "the cat sat on the mat and", "chosen": " the dog ran", "rejected": " hello"},
    {"prompt": "hello world", "chosen": " dogs bark", "rejected": " the rain ran in the dog"},
    {"prompt": "while the dog ran in the", "chosen": " rain", "rejected": " mat then the cat sat"},
    {"prompt": "dogs", "chosen": " bark in the rain while the cat sat", "rejected": " sat on"},
    {"prompt": "then the cat", "chosen": " sat", "rejected": " ran"},
    {"prompt": "in the rain the dog", "chosen": " sat on the mat", "rejected": " hello world"},
]
NEW_PAIRS = [row | {"prompt": "and " + row["prompt"]} for row in PAIRS[:3]]
CHATS = [
    {
        key: [{"role": "user" if key == "prompt" else "assistant", "content": row[key]}]
        for key in row
    }
    for row in PAIRS
]
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "disable_tqdm": True,
    "gradient_checkpointing": False,
    "dataloader_pin_memory": False,
    "save_strategy": "no",
    "logging_steps": 1,
    "max_steps": 4,
    "learning_rate": 3e-3,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "pad_to_multiple_of": None,
}
CLOSE = {"atol": 1e-3, "rtol": 0}
both_methods = pytest.mark.parametrize("method", ["DPO", "KTO"])


def policy():
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint("llama"))


def other_checkpoint():
    return tiny_checkpoint("llama", seed=1)


def other_model():
    return transformers.AutoModelForCausalLM.from_pretrained(other_checkpoint())


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options)


def trained_adapter(**options):
    torch.manual_seed(0)
    model = peft.get_peft_model(policy(), lora(**options))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    return model


def data(rows=PAIRS):
    return datasets.Dataset.from_list(rows)


@pytest.fixture
def make(tmp_path):
    def make(library, method="DPO", model=None, ref_model=None, settings=None, **options):
        config = getattr(trl, f"{method}Config")(str(tmp_path), **SETTINGS | (settings or {}))
        options.setdefault("train_dataset", data())
        options.setdefault("processing_class", tiny_tokenizer())
        return getattr(library, f"{method}Trainer")(model or policy(), ref_model, config, **options)

    return make


def figures(log):
    """The loss, and the rewards, which show an error that the two sides of a pair would cancel."""
    return {key: value for key, value in log.items() if "loss" in key or "rewards/" in key}


def train(trainer, **options):
    trainer.train(**options)
    return [figures(log) for log in trainer.state.log_history]


def assert_same(found, expected):
    assert len(found) == len(expected) > 0
    for one, other in zip(found, expected, strict=True):
        # A margin of zero may round to either side.
        wanted = {key: value for key, value in other.items() if "accuracies" not in key}
        assert wanted
        assert {key: one[key] for key in wanted} == pytest.approx(wanted, abs=1e-3)


def assert_same_sums(trainer, stock):
    batch = stock.data_collator(list(stock.train_dataset))
    expected = stock.compute_ref_log_probs(stock.ref_model, batch)
    columns = [name for name in trainer.train_dataset.column_names if name.startswith("ref_")]
    stored = [torch.tensor(list(trainer.train_dataset[name])) for name in columns]
    torch.testing.assert_close(stored, [each for each in expected if each is not None], **CLOSE)
    torch.testing.assert_close(
        trainer.compute_ref_log_probs(trainer.ref_model, batch), tuple(expected), **CLOSE
    )


@both_methods
def test_training_gives_the_losses_of_trl(make, method):
    options = {
        "settings": {"eval_strategy": "steps", "eval_steps": 2},
        "eval_dataset": {"new": data(NEW_PAIRS), "old": data()},
    }
    expected = train(make(trl, method, ref_model=other_model(), **options))
    trainer = make(ours, method, ref_model=other_checkpoint(), **options)
    assert_same(train(trainer), expected)
    assert trainer.args.precompute_ref_log_probs
    # The comparison can tell one reference from another.
    assert abs(train(make(ours, method))[0]["loss"] - expected[0]["loss"]) > 0.01


@both_methods
def test_the_default_reference_is_the_initial_policy_even_for_later_data(make, method):
    name = str(tiny_checkpoint("llama"))
    found, expected = (
        [
            figures(trainer.evaluate(data(NEW_PAIRS))),
            *train(trainer),
            figures(trainer.evaluate(data(NEW_PAIRS))),
            figures(trainer.evaluate({"a": data(NEW_PAIRS), "b": trainer.train_dataset})),
        ]
        for trainer in (make(library, method, name) for library in (ours, trl))
    )
    assert_same(found, expected)
    assert abs(expected[-2]["eval_loss"] - expected[0]["eval_loss"]) > 0.01


@both_methods
def test_predict_has_the_reference(make, method):
    options = {"ref_model": other_model(), "eval_dataset": data(NEW_PAIRS)}
    trainer, stock = make(ours, method, **options), make(trl, method, **options)
    expected = figures(stock.predict(stock.eval_dataset).metrics)
    for dataset in (stock.eval_dataset, trainer.eval_dataset, data(NEW_PAIRS)):
        assert_same([figures(trainer.predict(dataset).metrics)], [expected])


def test_every_kind_of_reference(make):
    stock = make(trl, ref_model=other_model())
    with logitpack.load(other_checkpoint()) as loaded:
        for reference in (str(other_checkpoint()), other_model(), loaded):
            assert_same_sums(make(ours, ref_model=reference), stock)
        assert_same_sums(make(ours, ref_model=AutoModelForCausalLM(loaded)), stock)
        assert loaded.score([([3], [4])])  # It is the user's, so it stays open.


@pytest.mark.parametrize(
    ("method", "settings", "rows"),
    [
        ("DPO", {"ld_alpha": 0.3}, PAIRS),
        ("DPO", {"max_length": 6, "ld_alpha": 0.0}, PAIRS),
        ("DPO", {"max_length": 5, "truncation_mode": "keep_end", "ld_alpha": 0.5}, PAIRS),
        ("DPO", {"padding_free": True, "pad_to_multiple_of": 16}, CHATS),
        ("DPO", {"precompute_ref_batch_size": 4}, [*PAIRS, PAIRS[0] | {"prompt": ""}]),
        ("KTO", {"max_length": 6, "precompute_ref_batch_size": 5}, PAIRS),
        ("KTO", {"loss_type": "apo_zero_unpaired"}, CHATS),
    ],
)
def test_settings_that_change_the_sums(make, method, settings, rows):
    options = {"ref_model": other_model(), "settings": settings, "train_dataset": data(rows)}
    assert_same_sums(make(ours, method, **options), make(trl, method, **options))


def test_a_collator_may_pad_on_the_left_and_skip_tokens(make):
    def collate(rows):
        batch = trl.trainer.dpo_trainer.DataCollatorForPreference(0)(rows)
        batch["completion_mask"][:, 1::3] = 0
        order = batch["attention_mask"].argsort(stable=True)
        return {key: value.gather(1, order) for key, value in batch.items()}

    options = {"ref_model": other_model(), "data_collator": collate}
    assert_same_sums(make(ours, **options), make(trl, **options))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"peft_config": lora(modules_to_save=["norm"])},
        lambda: {"model": trained_adapter(modules_to_save=["norm"])},
        lambda: {"model": trained_adapter(use_dora=True)},
        lambda: {"model": trained_adapter(), "ref_model": other_model()},
        lambda: {
            "peft_config": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        },
    ],
    ids=["new", "trained", "dora", "with a reference", "prompt tuning"],
)
def test_peft_policies(make, options):
    trainers = [make(library, settings={"max_steps": 2}, **options()) for library in (ours, trl)]
    found, expected = ([*train(each), figures(each.evaluate(data(NEW_PAIRS)))] for each in trainers)
    assert_same(found, expected)
    flags = [{k: v.requires_grad for k, v in each.model.named_parameters()} for each in trainers]
    assert flags[0] == flags[1]


@pytest.mark.parametrize("options", [{"bias": "all"}, {"layer_replication": [(0, 2), (1, 2)]}])
def test_a_peft_policy_with_a_reference_of_its_own_gains_no_adapter(make, options):
    found, expected = (
        make(library, model=trained_adapter(**options), ref_model=other_model())
        for library in (ours, trl)
    )
    assert list(found.model.peft_config) == ["default"]
    assert_same(train(found), train(expected))


def test_the_policy_and_the_reference_may_both_be_names(make):
    trainer = make(ours, model=str(tiny_checkpoint("llama")), ref_model=str(other_checkpoint()))
    assert_same_sums(trainer, make(trl, ref_model=other_model()))


def test_the_trainers_own_data_needs_no_reference_later(make):
    trainer = make(ours, model=tiny_model("llama", seed=2), eval_dataset=data(NEW_PAIRS))
    trainer.train()  # No checkpoint has this policy's initial weights.
    loss = trainer.evaluate()["eval_loss"]
    assert trainer.evaluate(trainer.eval_dataset)["eval_loss"] == loss
    assert trainer.predict(trainer.eval_dataset).metrics["test_loss"] == pytest.approx(loss)


def test_resuming_keeps_the_initial_policy_as_the_reference(make, tmp_path):
    stock = make(trl, settings={"save_strategy": "steps", "save_steps": 2})
    expected = [*train(stock)[:4], figures(stock.evaluate(data(NEW_PAIRS)))]
    trainer = make(ours)
    found = train(trainer, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))[:4]
    assert_same([*found, figures(trainer.evaluate(data(NEW_PAIRS)))], expected)


def test_new_data_is_refused_once_the_reference_is_gone(make, tmp_path):
    folder = shutil.copytree(other_checkpoint(), tmp_path / "saved")
    settings, reference = {"max_steps": 1}, other_model()
    trainers = {
        "no checkpoint": make(ours, model=tiny_model("llama"), settings=settings),
        "initial weights": make(ours, model=str(folder), settings=settings),
        "saved has changed": make(ours, ref_model=folder, settings=settings),
        "ref_model have changed": make(ours, ref_model=reference, settings=settings),
    }
    for trainer in trainers.values():
        trainer.train()
    trainers["no checkpoint"].model.save_pretrained(folder)
    reference.load_state_dict(policy().state_dict())
    for cause, trainer in trainers.items():
        for call in (trainer.evaluate, trainer.predict):
            with pytest.raises(InputError, match=f"{cause}.*as eval_dataset"):
                call(data(NEW_PAIRS))


def test_runs_on_one_saved_dataset_share_no_sums(make, tmp_path):
    stale = data().add_column("ref_chosen_logps", [0.0] * len(PAIRS))
    for name, dataset in (("plain", data()), ("stale", stale)):
        dataset.save_to_disk(tmp_path / name)
    plain, stale = (datasets.load_from_disk(tmp_path / name) for name in ("plain", "stale"))
    make(trl, settings={"precompute_ref_log_probs": True}, train_dataset=plain)
    for dataset, settings in ((plain, {}), (plain, {"ld_alpha": 0.5}), (stale, {})):
        options = {"ref_model": other_model(), "settings": settings}
        assert_same_sums(make(ours, train_dataset=dataset, **options), make(trl, **options))


@pytest.mark.parametrize(("method", "uses"), [("DPO", 2), ("KTO", 4)])
def test_a_prompt_is_computed_once(make, method, uses):
    rows = [row | {"prompt": row["prompt"] + " the cat" * 20} for row in PAIRS]
    with logitpack.load(other_checkpoint(), prefix_cache=0) as loaded:
        settings = {"precompute_ref_batch_size": 2}
        dataset = make(ours, method, None, loaded, settings, train_dataset=data(rows)).train_dataset
        prompts = sum(map(len, {tuple(ids) for ids in dataset["prompt_ids"]}))
        assert prompts / 2 < loaded.stats.tokens_computed < prompts + uses * 8 * len(rows)


def test_the_trainers_own_copy_is_made_once_and_freed(make, monkeypatch):
    made = []

    def recorded(*arguments, **options):
        model = logitpack.from_transformers(*arguments, **options)
        made.append((weakref.ref(model), model.info["dtype"]))
        return model

    monkeypatch.setattr(ours, "from_transformers", recorded)
    trainer = make(ours, settings={"bf16": True}, eval_dataset=data(NEW_PAIRS))
    trainer.evaluate()
    gc.collect()
    assert [(model(), dtype) for model, dtype in made] == [(None, "bfloat16")]


def test_a_row_is_never_cut_to_fit_the_reference(make):
    stock = make(trl, ref_model=other_model())
    longest = stock.data_collator(list(stock.train_dataset))["input_ids"].shape[1]
    with logitpack.load(other_checkpoint(), max_length=longest - 1) as loaded:
        assert_same_sums(make(ours, ref_model=loaded), stock)
    with logitpack.load(other_checkpoint(), max_length=longest - 2) as loaded:
        with pytest.raises(InputError, match=f"a row has {longest} tokens.*set max_length="):
            make(ours, ref_model=loaded, settings={"precompute_ref_batch_size": 1})
        assert loaded.stats.tokens_computed == 0


@pytest.mark.slow
def test_a_row_may_be_longer_than_the_length_that_logitpack_starts_with(make):
    rows = [PAIRS[0] | {"prompt": " the cat" * 4200}]
    name = str(tiny_checkpoint("llama", max_position_embeddings=16384))
    options = {"model": name, "settings": {"max_length": None}, "train_dataset": data(rows)}
    trainer = make(ours, **options)
    assert len(trainer.train_dataset[0]["prompt_ids"]) > 8192
    assert_same_sums(trainer, make(trl, **options))


@both_methods
def test_what_cannot_be_precomputed_is_refused(make, method):
    stream, images = data().to_iterable_dataset(), data([PAIRS[0] | {"images": []}])
    for cause, options in [
        ("sync_ref_model", {"settings": {"sync_ref_model": True}}),
        ("IterableDataset", {"train_dataset": stream}),
        ("IterableDataset", {"eval_dataset": {"a": stream}}),
        ("images", {"train_dataset": images}),
        ("position_ids", {"data_collator": lambda rows: {"position_ids": None}}),
    ]:
        with pytest.raises(InputError, match=f"{cause}.*use trl.{method}Trainer"):
            make(ours, method, **options)
    with pytest.raises(InputError, match="IterableDataset"):
        make(ours, method).evaluate(stream)


def test_a_wrong_reference_is_refused(make, monkeypatch):
    model = policy()
    for reference, message in [
        (model, "the policy itself"),
        (3, "not int"),
        (tiny_checkpoint("t5"), "has an encoder"),
        (tiny_encoder("bert", "ForMaskedLM"), "has an encoder"),
    ]:
        with pytest.raises(InputError, match=message):
            make(ours, model=model, ref_model=reference)
    monkeypatch.setattr(ours, "is_deepspeed_zero3_enabled", lambda: True)
    with pytest.raises(InputError, match=r"ZeRO-3.*name of the reference's checkpoint"):
        make(ours)


@both_methods
def test_trls_own_trainers_point_our_model_to_ours(make, method):
    model = AutoModelForCausalLM.from_pretrained(other_checkpoint())
    with model.runtime, pytest.raises(InputError, match=r"from logitpack\.integrations\.trl"):
        make(trl, method, ref_model=model)


def test_accelerate_may_still_wrap_the_forward_of_our_model(make):
    accelerator = make(trl, settings={"bf16": True}).accelerator
    model, ids = AutoModelForCausalLM.from_pretrained(other_checkpoint()), torch.tensor([[3, 4]])
    with model.runtime:
        prepared = accelerator.prepare_model(model, evaluation_mode=True)
        assert "forward" in vars(prepared)
        assert prepared(ids).logits.shape[:2] == ids.shape


_WORKER = """
import json, sys
import datasets, trl
from logitpack.integrations.trl import KTOTrainer

policy, reference, folder, rows, settings = sys.argv[1:]
config = trl.KTOConfig(folder, ddp_backend="gloo", **json.loads(settings))
data = datasets.Dataset.from_list(json.loads(rows))
trainer = KTOTrainer(policy, reference, config, train_dataset=data)
assert trainer.accelerator.num_processes == 2
trainer.train()
trainer.train_dataset.to_json(f"{folder}/{trainer.accelerator.process_index}.jsonl")
"""


@pytest.mark.slow
def test_each_of_two_processes_gets_all_the_sums(make, tmp_path):
    (script := tmp_path / "worker.py").write_text(_WORKER)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = [tiny_checkpoint("llama"), other_checkpoint(), tmp_path]
    arguments += map(json.dumps, (PAIRS, SETTINGS))
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launch, script, *arguments], check=True, env=variables, timeout=240)
    stock = make(trl, "KTO", ref_model=other_model())
    expected = stock.compute_ref_log_probs(
        stock.ref_model, stock.data_collator(list(stock.train_dataset))
    )
    for rank in range(2):
        rows = list(map(json.loads, (tmp_path / f"{rank}.jsonl").read_text().splitlines()))
        found = [
            torch.tensor([row[name] for row in rows]) for name in ("ref_logps", "ref_KL_logps")
        ]
        torch.testing.assert_close(found, list(expected), **CLOSE)
