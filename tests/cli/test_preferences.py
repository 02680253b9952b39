import math
import warnings

import pyarrow.parquet as pq
import pytest
import transformers

import logitpack
from tests.jobs.support import run, save
from tests.support.models import (
    reference_logprobs,
    tiny_checkpoint,
    tiny_tokenizer,
)
from tests.support.pooled import classifier

USER = [{"role": "user", "content": "the cat"}]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("sat on the mat", "ran"))
FORMS = [
    {"prompt": USER, "chosen": GOOD, "rejected": BAD},
    {"chosen": USER + GOOD, "rejected": USER + BAD},
    {"prompt": "the cat", "chosen": " sat on the mat", "rejected": " ran"},
    {"chosen": "the cat sat on the mat", "rejected": "the cat ran"},
]
# The join lies after a space, or inside a token of one reply or of both.
JOINS = [
    {"prompt": "the cat ", "chosen": "sat", "rejected": "?"},
    {"prompt": "hello the d", "chosen": "og", "rejected": "x</s>"},
    {"chosen": "the dog ran", "rejected": "the dog rain"},
    {"chosen": "<s>the cat", "rejected": "<s>the cat sat"},
]


def score(tmp_path, rows, *flags, model=None):
    return run(
        "score", model or tiny_checkpoint("llama"), save(tmp_path / "in.jsonl", rows), *flags
    )


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "bos",
        pytest.param(
            "HuggingFaceTB/SmolLM2-135M-Instruct", marks=[pytest.mark.hub, pytest.mark.slow]
        ),
    ],
)
def test_pairs_have_trls_reference_log_probabilities(tmp_path, name):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    name = name if "/" in name else tiny_checkpoint("llama", name)
    rows = score(tmp_path, FORMS + JOINS, "--tokens", "--dtype", "float32", model=name).rows
    model, frozen = (
        transformers.AutoModelForCausalLM.from_pretrained(name).float() for _ in range(2)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    settings = trl.DPOConfig(
        str(tmp_path), use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False
    )
    for form, row in zip(FORMS + JOINS, rows, strict=True):
        data = datasets.Dataset.from_list([form])
        trainer = trl.DPOTrainer(
            model, frozen, settings, train_dataset=data, processing_class=tokenizer
        )
        batch = trainer.data_collator([trainer.train_dataset[0]])
        expected = [each.item() for each in trainer.compute_ref_log_probs(trainer.ref_model, batch)]
        found = [row["score"][reply]["logprob"] for reply in ("chosen", "rejected")]
        assert found == pytest.approx(expected, abs=1e-3)
        for reply in ("chosen", "rejected"):
            assert row["score"][reply]["token_ids"] == trainer.train_dataset[0][f"{reply}_ids"]


def test_rewards_are_those_of_trls_trainer(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model, folder = classifier(labels=("reward",))
    forms = [{"prompt": "Hi", "chosen": " yes", "rejected": " no"}, *FORMS[:2], *JOINS[2:]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    settings = trl.RewardConfig(
        str(tmp_path), use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False
    )
    for form, row in zip(forms, score(tmp_path, forms, model=folder).rows, strict=True):
        data = datasets.Dataset.from_list([form])
        trainer = trl.RewardTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
        batch = trainer.data_collator([trainer.train_dataset[0]])
        expected = model(**batch).logits.flatten().tolist()
        found = [row["score"][reply]["reward"] for reply in ("chosen", "rejected")]
        assert found == pytest.approx(expected, abs=1e-4)


def test_only_preference_rows_get_an_eos_unless_a_flag_says_otherwise(tmp_path):
    rows = [FORMS[2], {"context": "the cat", "continuation": " sat on the mat"}]
    for flags, expected in (([], [1, 0]), (["--add-eos"], [1, 1]), (["--no-add-eos"], [0, 0])):
        pair, plain = (row["score"] for row in score(tmp_path, rows, "--tokens", *flags).rows)
        assert [each["tokens"][-1] == "</s>" for each in (pair["chosen"], plain)] == expected


def test_other_forms_of_a_pair_and_parquet_give_the_same(tmp_path):
    rows = [FORMS[0], FORMS[1] | {"prompt": "the cat", "messages": USER + GOOD}]
    rows += [FORMS[0] | {"prompt": "the cat"}, {"messages": USER + GOOD}]
    *pairs, chat = (row["score"] for row in score(tmp_path, rows).rows)
    for each in pairs:
        assert each["chosen"]["logprob"] == pytest.approx(chat["logprob"], abs=1e-4)
    score(tmp_path, FORMS[:1], "-o", tmp_path / "out.parquet")
    [row] = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert row["score"]["margin"] == pytest.approx(pairs[0]["margin"], abs=1e-4)


def test_a_row_with_a_text_is_still_a_document(tmp_path):
    rows = [{"text": "the cat"}, {"text": "the cat", "messages": USER + GOOD} | FORMS[2]]
    plain, crowded = (row["score"] for row in score(tmp_path, rows).rows)
    assert crowded == pytest.approx(plain)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "why", "chosen": "I a", "rejected": "I b"}, "--context-column question"),
        (FORMS[2] | {"prompt": None}, "has no prompt"),
        (FORMS[2] | {"system": "Be brief."}, "'system' would be ignored"),
        (FORMS[0] | {"rejected": "ran"}, "one reply is a chat"),
        ({"messages": [{"role": "user", "content": "x" * 10_000_001}]}, "over the limit"),
    ],
)
def test_doubtful_rows_are_refused_before_the_model_loads(tmp_path, row, message):
    assert message in score(tmp_path, [row], model=tmp_path).error


def test_labels_get_their_space_and_sum_to_one(tmp_path):
    [row] = score(tmp_path, [{"prompt": "the cat"}], "--labels", "sat, ran").rows
    encode, model = tiny_tokenizer().encode, tiny_checkpoint("llama")
    sat, ran = (
        reference_logprobs(model, encode("the cat"), encode(w)).sum() for w in (" sat", " ran")
    )
    share = 1 / (1 + math.exp(ran - sat))
    assert row["score"]["probabilities"] == pytest.approx(
        {"sat": share, "ran": 1 - share}, rel=1e-3
    )


def test_missing_spaces_are_pointed_out_to_a_program():
    fine = [
        ("他 去了", "商店"),
        ("x = foo bar", "baz"),
        ("The horse ", "raced"),
        (USER, "sat"),
        ([5], [6]),
    ]
    with logitpack.load(tiny_checkpoint("llama")) as model, warnings.catch_warnings():
        warnings.simplefilter("error")
        for pair in fine:
            model.score([pair] * 3)
        with pytest.warns(UserWarning, match="lack their leading space"):
            model.score([("The horse", "raced")] * 3)
