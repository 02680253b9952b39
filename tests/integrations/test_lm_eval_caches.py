"""`--use_cache` and `--cache_requests`. The reference is the same run without them."""

import shutil

import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from sqlitedict import SqliteDict

import logitpack
from logitpack.integrations.lm_eval import LogitpackLM
from tests.integrations.lm_eval_support import (
    REFERENCE,
    WHOLE_TASKS,
    answers,
    ask,
    assert_same,
    interrupted_after_one_answer,
    logged,
)
from tests.support.models import tiny_checkpoint, tiny_model, tiny_tokenizer

pytestmark = WHOLE_TASKS
ROLLING = {"tasks": ["pets_rolling"]}


@pytest.fixture
def cache(tmp_path):
    return {"use_cache": str(tmp_path / "answers")}


@pytest.mark.parametrize(
    "other",
    [
        {"seed": 1},
        {"dtype": "bfloat16"},
        {"quantization": "int8"},
        {"max_length": 24},
        {"add_bos_token": False},
        {"prefix_token_id": 7},
        {"think_end_token": "e"},
    ],
    ids=lambda other: next(iter(other)),
)
def test_two_models_share_a_file_and_each_finds_its_own_answers(other, cache):
    def build(seed=0, **options):
        return LogitpackLM(tiny_checkpoint("llama", "bos", seed=seed), **options)

    first, second = answers(build(), **cache), answers(build(**other), **cache)
    assert first != second == answers(build(**other))
    for options, expected in [({}, first), (other, second)]:
        again = build(**options)
        assert answers(again, **cache) == expected
        assert again.model.stats.forwards == 0


def test_what_lm_eval_stored_itself_is_kept_and_not_read(cache):
    answers(HFLM(str(tiny_checkpoint("llama", seed=1)), **REFERENCE), **ROLLING, **cache)
    with SqliteDict(cache["use_cache"] + "_rank0.db") as file:
        stored = dict(file)
        lm = LogitpackLM(tiny_checkpoint("llama"))
        assert_same(answers(lm, **ROLLING, **cache), answers(lm, **ROLLING))
        assert stored
        assert stored.items() < dict(file).items()


@pytest.mark.parametrize("is_live", [True, False])
def test_one_caching_lm_follows_new_weights(is_live, tmp_path):
    source, tokenizer = tiny_model("llama"), tiny_tokenizer()
    if is_live:
        lm, update = LogitpackLM(source, tokenizer=tokenizer), source.load_state_dict
    else:
        lm = LogitpackLM(logitpack.from_transformers(source, tokenizer))
        update = lm.model.update_weights
    cached, pair = CachingLM(lm, str(tmp_path / "answers.db")), ("the cat", " sat")
    for seed in (0, 0, 1, 1, 2, 0):
        update(tiny_model("llama", seed).state_dict())
        theirs = HFLM(tiny_model("llama", seed), tokenizer=tokenizer)
        found = cached.loglikelihood([Instance("loglikelihood", {}, pair, 0)])
        assert_same(found, ask(theirs, "loglikelihood", [pair]))


def test_a_live_model_resumes_by_its_weights(cache):
    model = tiny_model("llama")
    lm = LogitpackLM(model, tokenizer=tiny_tokenizer())
    first = answers(lm, **ROLLING, **cache)
    model.load_state_dict(tiny_model("llama", seed=1).state_dict())
    ask(lm, "loglikelihood_rolling", [("the cat sat",)])  # The hook of the last run stores this.
    second = answers(lm, **ROLLING, **cache)
    assert_same(second, answers(HFLM(model, tokenizer=tiny_tokenizer()), **ROLLING), 1e-3)
    for seed, expected in enumerate([first, second]):
        again = LogitpackLM(tiny_model("llama", seed), tokenizer=tiny_tokenizer())
        assert answers(again, **ROLLING, **cache) == expected
        assert again.model.stats.forwards == 0


def test_repeats_that_sample_without_do_sample_are_not_read_back(tmp_path):
    cached = CachingLM(LogitpackLM(tiny_checkpoint("llama")), str(tmp_path / "answers.db"))
    arguments = "the cat", {"temperature": 1.0, "max_gen_toks": 8}
    cached.generate_until([Instance("generate_until", {}, arguments, 0, ("pets", 0, 1))])
    for _ in range(2):
        repeats = [Instance("generate_until", {}, arguments, 0, ("pets", 0, 3))] * 3
        assert len(set(cached.generate_until(repeats))) == 3


def test_the_command_keeps_hfs_models_apart_and_resumes(tmp_path, monkeypatch):
    def run(name, *flags, extra=""):
        arguments = f"pretrained={tmp_path / 'model'},softmax_dtype=float64{extra}"
        common = ("--tasks", "pets_choice", "--device", "cpu", "--model_args", arguments)
        return logged(tmp_path / name, "--model", "hf", *common, *flags)

    cache, found = ("--use_cache", tmp_path / "answers"), []
    for index, (seed, extra) in enumerate([(0, ""), (1, ""), (1, ",dtype=bfloat16")]):
        shutil.copytree(tiny_checkpoint("llama", seed=seed), tmp_path / "model", dirs_exist_ok=True)
        with interrupted_after_one_answer(), pytest.raises(AssertionError, match="130"):
            run(f"cut{index}", *cache, extra=extra)
        found.append(run(f"cached{index}", *cache, extra=extra))
        assert found[-1] == run(f"plain{index}", extra=extra)
    assert found[0] != found[1] != found[2]
    monkeypatch.setattr(HFLM, "_model_call", None)
    assert run("again", *cache, "--batch_size", 2) == found[1]


def test_the_fallback_to_hf_keeps_models_apart_too(tmp_path):
    def run(seed):
        arguments = f"pretrained={tiny_checkpoint('llama', seed=seed)},softmax_dtype=float64"
        common = ("--tasks", "pets_choice", "--device", "cpu", "--use_cache", tmp_path / "answers")
        return logged(tmp_path / str(seed), *common, "--model_args", arguments)

    assert run(0) != run(1)


@pytest.mark.parametrize("back_end", ["logitpack", "hf"])
def test_cached_prompts_follow_the_chat_template(back_end, tmp_path, monkeypatch):
    def run(name, extra, *flags):
        arguments = f"pretrained={folder},think_end_token=2{extra}"
        common = ("--tasks", "pets_generation", "--apply_chat_template", "--device", "cpu")
        return logged(
            tmp_path / name, "--model", back_end, "--model_args", arguments, *common, *flags
        )

    monkeypatch.setattr("lm_eval.caching.cache.PATH", str(tmp_path / "requests"))
    folder, tokenizer, found = tmp_path / "model", tiny_tokenizer(), []
    shutil.copytree(tiny_checkpoint("llama"), folder)
    cases = [("a", ""), ("the", ""), ("the", ",enable_thinking=True")]
    for index, (word, extra) in enumerate(cases):
        tokenizer.chat_template = "{{ messages[0].content }}{{ enable_thinking }} " + word
        tokenizer.save_pretrained(folder)
        found.append(run(f"cached{index}", extra, "--cache_requests", "true"))
        assert found[-1] == run(f"plain{index}", extra)
    assert found[0] != found[1] != found[2]
