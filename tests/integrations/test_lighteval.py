"""Real lighteval, which .ci/lighteval installs."""

import json
import math
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest

pytest.importorskip("lighteval")

import shlex

from lighteval.main_custom import app
from lighteval.models.custom.custom_model import CustomModelConfig
from lighteval.models.model_input import GenerationParameters
from lighteval.models.transformers.transformers_model import (
    TransformersModel,
    TransformersModelConfig,
)
from lighteval.tasks.registry import Registry
from lighteval.tasks.requests import Doc
from typer.testing import CliRunner

import logitpack
from logitpack.integrations import lighteval as model_file
from tests.integrations.tasks.pets import QUESTIONS
from tests.manual.pages import example
from tests.support.configs import LIMIT
from tests.support.hub import TOKEN, local_hub
from tests.support.models import (
    BOS,
    reference_logprobs,
    tiny_checkpoint,
    tiny_encoder,
    tiny_tokenizer,
)

PLAIN = ",override_chat_template=false"
TASKS = Path(__file__).parent / "tasks" / "lighteval_tasks.py"


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """lighteval's own tasks download files as they are imported."""
    for loader in ("_load_from_files", "_load_from_subdirs"):
        monkeypatch.setattr(Registry, loader, staticmethod(lambda *_: {}))
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setenv("HOME", str(tmp_path))


def create(folder, options="", **config):
    name = f"{folder}{options}"
    return model_file.LogitpackModel(
        CustomModelConfig(model_name=name, model_definition_file_path="", **config)
    )


def docs(**fields):
    shared = {"task_name": "pets|0", "generation_size": 10, "stop_sequences": ["a"]} | fields
    return [
        Doc(query=row["question"], choices=row["choices"], gold_index=0, id=str(index), **shared)
        for index, row in enumerate(QUESTIONS)
    ]


def their_model(folder, **config):
    fixed = {"dtype": "float32", "batch_size": 1, "override_chat_template": False}
    model = TransformersModel(TransformersModelConfig(model_name=str(folder), **fixed | config))
    model._cache = None
    return model


def with_generation_config(folder, **settings):
    shutil.copytree(tiny_checkpoint("llama"), folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | settings))
    return folder


def texts(model, asked):
    return [response.text for response in model.greedy_until(asked)]


def long_doc(tokens, **fields):
    """In the tiny tokenizer, each digit is a token."""
    [doc] = docs(stop_sequences=[], **fields)[:1]
    doc.query = "".join(random.Random(0).choices("0123456789", k=tokens))
    return [doc]


@pytest.mark.parametrize(("tokenizer", "chat"), [("plain", False), ("bos", False), ("bos", True)])
def test_answers_equal_those_of_its_transformers_back_end(tokenizer, chat):
    folder = tiny_checkpoint("llama", tokenizer)
    ours = create(folder, "" if chat else ",override_chat_template=false", system_prompt="hi")
    theirs = their_model(folder, override_chat_template=chat, system_prompt="hi")

    for own, other in zip(ours.loglikelihood(docs()), theirs.loglikelihood(docs()), strict=True):
        assert own.logprobs == pytest.approx(other.logprobs, abs=1e-4)
        assert own.argmax_logits_eq_gold == other.argmax_logits_eq_gold
        assert own.input_tokens == other.input_tokens.tolist()
        # lighteval 0.13.0 lists only as many choices as the longest has tokens.
        listed = own.output_tokens[: max(map(len, own.output_tokens))]
        assert listed == [row[row >= 0].tolist() for row in other.output_tokens]
        assert len(own.output_tokens) == len(other.logprobs)
    for own, other in zip(ours.greedy_until(docs()), theirs.greedy_until(docs()), strict=True):
        assert (own.text, own.input_tokens) == (other.text, other.input_tokens)


@pytest.mark.filterwarnings("ignore:logitpack's decoder lacks")
@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.1},
        {"repetition_penalty": 0.5, "do_sample": True, "temperature": 0.6, "max_new_tokens": 3},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": list(range(100, 300))},
        {"num_beams": 3},
    ],
)
def test_the_checkpoints_generation_config_counts_as_in_its_back_end(settings, tmp_path):
    folder = with_generation_config(tmp_path, **settings)
    asked = docs(generation_size=24, stop_sequences=[])[:3]
    usual = texts(create(tiny_checkpoint("llama"), PLAIN), asked)
    assert texts(create(folder, PLAIN), asked) == texts(their_model(folder), asked) != usual
    off = "".join(f",{name}=None" for name in settings.keys() & model_file.GENERATION_SETTINGS)
    assert texts(create(folder, PLAIN + off), asked) == usual


@pytest.mark.parametrize("least", [{}, {"min_new_tokens": 6}, {"min_length": 12}])
def test_only_the_tokenizers_eos_ends_an_answer(least, tmp_path):
    asked, tokenizer = long_doc(5), tiny_tokenizer()
    [usual] = create(tiny_checkpoint("llama"), PLAIN).greedy_until(asked)[0].output_tokens
    folder = with_generation_config(tmp_path, eos_token_id=usual[0], **least)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(usual[2])
    tokenizer.save_pretrained(folder)
    [own], [other] = (m.greedy_until(asked) for m in (create(folder, PLAIN), their_model(folder)))
    assert own.output_tokens == [ids.tolist() for ids in other.output_tokens]
    assert len(own.output_tokens[0]) >= 6 if least else own.output_tokens == [usual[:3]]


def test_sampling_takes_top_k_from_the_checkpoint(tmp_path):
    sampler = create(with_generation_config(tmp_path, top_k=1), ",temperature=5")
    assert texts(sampler, docs()) == texts(create(tiny_checkpoint("llama")), docs())


def test_a_prompt_near_8192_tokens_gets_its_whole_answer():
    narrow = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = tiny_checkpoint("llama", max_position_embeddings=32768, **narrow)
    ours, theirs = create(folder, PLAIN), their_model(folder)
    assert ours.max_length == theirs.max_length == 32768
    [own], [other] = (m.greedy_until(long_doc(8150, generation_size=100)) for m in (ours, theirs))
    assert own.output_tokens == [other.output_tokens[0].tolist()]
    assert len(own.output_tokens[0]) == 100


def test_a_long_request_is_scored_whole_or_refused(monkeypatch):
    monkeypatch.setattr("logitpack.backends.sizing.DEFAULT_MAX_LENGTH", 32)
    folder, asked = tiny_checkpoint("llama"), long_doc(70)
    [own], [other] = (m.loglikelihood(asked) for m in (create(folder, PLAIN), their_model(folder)))
    assert own.logprobs == pytest.approx(other.logprobs, abs=1e-4)

    monkeypatch.setattr("logitpack.backends.sizing.total_memory", lambda _: 0)
    model = create(folder, PLAIN)
    for method, length in [
        (model.loglikelihood, 70),
        (model.loglikelihood_rolling, 70),
        (model.greedy_until, 70),
        (model.greedy_until, 28),
    ]:
        with pytest.raises(logitpack.InputError, match=f"max_length=32, where .* allows {LIMIT}"):
            method(long_doc(length))


@pytest.mark.filterwarnings("ignore:.* requests ")
@pytest.mark.parametrize("tokenizer", ["plain", "bos"])
def test_long_input_is_cut_as_in_its_back_end(tokenizer):
    folder = tiny_checkpoint("llama", tokenizer)
    pair = create(folder, PLAIN + ",max_length=24"), their_model(folder, max_length=24)
    for length in (20, 22, 23, 24, 25, 40):
        [own], [other] = (model.loglikelihood(long_doc(length)) for model in pair)
        assert own.logprobs == pytest.approx(other.logprobs, abs=1e-4)
        assert own.input_tokens == other.input_tokens.tolist()
        [own], [other] = (model.greedy_until(long_doc(length)) for model in pair)
        assert own.input_tokens == other.input_tokens
        assert own.output_tokens == [other.output_tokens[0].tolist()]
    with pytest.warns(UserWarning, match="lost the start of their context, to fit max_length=24"):
        pair[0].loglikelihood(long_doc(40))


@pytest.fixture
def _pets(tmp_path, monkeypatch):
    (tmp_path / "pets").mkdir()
    (tmp_path / "pets" / "test.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    monkeypatch.setenv("PETS", str(tmp_path / "pets"))


@pytest.mark.usefixtures("_pets")
def test_the_manuals_example_runs(tmp_path):
    assignment, command = example("docs/lm-eval.md", "lighteval custom").splitlines()
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    path = subprocess.check_output(
        f'{assignment}; echo "$FILE"', shell=True, env=variables, text=True
    )
    folder = tiny_checkpoint("llama", max_position_embeddings=2048)
    ours = {"HuggingFaceTB/SmolLM2-135M": folder, "$FILE": path.strip(), "gsm8k": "pets_generation"}
    for named, own in ours.items():
        command = command.replace(named, str(own))
    arguments = [
        *shlex.split(command)[2:],
        "--custom-tasks",
        TASKS,
        "--output-dir",
        tmp_path,
    ]
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    [file] = tmp_path.rglob("results_*.json")
    assert "em" in json.loads(file.read_text())["results"]["pets_generation|0"]


def test_the_token_and_the_revision_reach_the_model_and_the_tokenizer(tmp_path):
    with local_hub(tmp_path / "hub") as hub:
        hub.denial = "GatedRepo"
        hub.push("tests/tiny", tiny_checkpoint("llama"), "7")
        hub.push("tests/tokenizer", tiny_checkpoint("llama"))
        hub.push("tests/tokenizer", tiny_checkpoint("llama", "bos"), "7")
        model = create("tests/tiny", f",tokenizer=tests/tokenizer,revision=7,token={TOKEN}")
    assert model.tok_encode("the")[0] == BOS


@pytest.mark.usefixtures("_pets")
@pytest.mark.parametrize("by_import", [False, True])
def test_the_custom_command_runs_every_kind_of_task(by_import, tmp_path):
    path = Path(model_file.__file__)
    if by_import:
        path = tmp_path / "model.py"
        path.write_text("from logitpack.integrations.lighteval import LogitpackModel\n")
    folder, encode = tiny_checkpoint("llama"), tiny_tokenizer().encode
    arguments = [
        *(f"{folder},buckets=[8,32],override_chat_template=False", path),
        *("pets_choice,pets_pmi,pets_generation,pets_rolling", "--custom-tasks", TASKS),
        *("--output-dir", tmp_path / "out", "--save-details"),
    ]
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    def details(task):
        [file] = (tmp_path / "out").rglob(f"details_{task}*.parquet")
        rows = pyarrow.parquet.read_table(file).to_pylist()
        assert len(rows) == len(QUESTIONS)
        return [(row["doc"], row["model_response"]) for row in rows]

    def logprob(context, choice):
        rest = context[len(context.rstrip()) :] + choice
        return reference_logprobs(folder, encode(context.rstrip()), encode(rest)).sum()

    for task, others in (("pets_choice", []), ("pets_pmi", ["then"])):
        for doc, response in details(task):
            expected = [logprob(a, b) for a in [doc["query"], *others] for b in doc["choices"]]
            assert response["logprobs"] == pytest.approx(expected, abs=1e-4)
    assert any(response["text"][0] for _, response in details("pets_generation"))

    [file] = (tmp_path / "out").rglob("results_*.json")
    found = json.loads(file.read_text())["results"]["pets_rolling|0"]["bits_per_byte"]
    queries = [row["question"] for row in QUESTIONS]
    nats = -sum(reference_logprobs(folder, [BOS], encode(text)).sum() for text in queries)
    assert found == pytest.approx(nats / math.log(2) / len("".join(queries).encode()), rel=1e-5)


def test_an_encoder_sees_its_end_token():
    folder = tiny_checkpoint("t5")
    model = create(folder, ",override_chat_template=False")
    [response] = model.loglikelihood(docs()[:1])
    assert response.input_tokens == model.tokenizer.encode(QUESTIONS[0]["question"])
    expected = [
        reference_logprobs(folder, response.input_tokens, ids).sum()
        for ids in response.output_tokens
    ]
    assert response.logprobs == pytest.approx(expected, abs=1e-4)


def test_samples_differ_and_a_seed_repeats_them():
    model = create(tiny_checkpoint("llama"), ",temperature=1,seed=3")
    first, second = (model.greedy_until(docs(num_samples=3)[:1])[0].text for _ in range(2))
    assert first == second
    assert len(set(first)) == 3


@pytest.mark.parametrize("size", [None, -1, 32768])
def test_a_large_or_open_budget_ends_at_max_length(size):
    model = create(tiny_checkpoint("llama"), ",max_length=32")
    with pytest.warns(UserWarning, match="1 of 1 requests had their answer cut short"):
        [response] = model.greedy_until(docs(generation_size=size)[:1])
    assert response.input_tokens == model.tokenizer.encode(response.input)
    assert len(response.input_tokens + response.output_tokens[0]) == 32


def test_one_stop_string_is_not_read_letter_by_letter():
    folder, asked = tiny_checkpoint("llama"), docs(stop_sequences=[])[:1]
    [whole] = create(folder).greedy_until(asked)
    stop = f"{whole.text[0]} and more"
    [found] = create(folder, f",stop_tokens={stop!r}").greedy_until(asked)
    assert found.text == whole.text != [""]


def test_mistakes_are_named():
    folder = tiny_checkpoint("llama")
    with pytest.raises(logitpack.InputError, match="no option tp;"):
        create(folder, ",tp=2")
    with pytest.raises(logitpack.InputError, match="no option presence_penalty;"):
        create(folder, generation_parameters=GenerationParameters(presence_penalty=0.1))
    model, asked = create(folder), docs()
    with pytest.raises(logitpack.InputError, match="temperature="):
        model.greedy_until(docs(num_samples=2))
    asked[2].choices = ["cat", "." * (LIMIT + 1)]
    with pytest.raises(logitpack.InputError, match=r"task pets\|0, document 2: the continuation"):
        model.loglikelihood(asked)


def test_an_encoder_is_refused():
    with pytest.raises(logitpack.InputError, match="is an encoder"):
        create(tiny_encoder("bert", "ForMaskedLM"))
