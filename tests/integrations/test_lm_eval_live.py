"""A model that changes between calls. `hf` holds the same object, and is the reference."""

import copy
from unittest import mock

import peft
import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM

import logitpack
from logitpack.integrations.lm_eval import LogitpackLM
from tests.integrations.lm_eval_support import ask, assert_same, compare
from tests.support.models import tiny_model, tiny_tokenizer

PAIRS = [("the cat sat", " on the mat"), ("the cat sat", " down"), ("", "dogs bark")]
REQUESTS = {
    "loglikelihood": PAIRS,
    "loglikelihood_rolling": [("the dog ran in the rain",)],
    "generate_until": [("the cat", {"max_gen_toks": 5})],
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def following(model, tokenizer=None, **options):
    tokenizer = tokenizer or tiny_tokenizer()
    theirs = HFLM(model, tokenizer=tokenizer, logits_cache=False)
    return LogitpackLM(model, tokenizer=tokenizer, **options), theirs


def scores(pair):
    return [score for score, _ in compare(pair, "loglikelihood", PAIRS)]


def train(model, **options):
    ids = torch.arange(3, 20)[None]
    model(input_ids=ids, labels=ids).loss.backward()
    trained = [each for each in model.parameters() if each.requires_grad]
    torch.optim.AdamW(trained, lr=0.03, **options).step()


def lora(**options):
    options = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.LoraConfig(**options)


@pytest.mark.parametrize("method", REQUESTS)
def test_each_method_sees_the_present_weights(method):
    model = tiny_model("llama")
    pair = following(model)
    first, before = pair[0].model, compare(pair, method, REQUESTS[method])
    for change in (
        lambda: train(model),
        lambda: train(model, fused=True),
        lambda: model.model.layers[0].mlp.down_proj.weight.data.neg_(),
        lambda: model.load_state_dict(tiny_model("llama", seed=1).state_dict()),
    ):
        change()
        assert before != (before := compare(pair, method, REQUESTS[method]))
    assert pair[0].model is first


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_tied_weights_are_followed(family):
    model = tiny_model(family)
    pair = following(model)
    first, before = pair[0].model, compare(pair, "loglikelihood", PAIRS[:2])
    train(model)
    assert compare(pair, "loglikelihood", PAIRS[:2]) != before
    assert pair[0].model is first


def test_an_update_of_our_copy_stands_until_the_model_changes(tmp_path):
    model, other = tiny_model("llama"), tiny_model("llama", seed=1)
    ours, theirs = following(model)
    cached = CachingLM(ours, str(tmp_path / "answers.db"))
    requests = [Instance("loglikelihood", {}, each, 0) for each in PAIRS]

    def assert_answers_as(reference):
        assert_same(cached.loglikelihood(requests), ask(reference, "loglikelihood", PAIRS))

    assert_answers_as(theirs)
    ours.model.update_weights(other.state_dict())
    assert_answers_as(following(other)[1])
    model.model.norm.weight.data[3] += 1
    assert_answers_as(theirs)


def test_a_wrapped_model_is_followed():
    model = tiny_model("llama")
    ours = LogitpackLM(torch.nn.DataParallel(model), tokenizer=tiny_tokenizer())
    train(model)
    scores((ours, following(model)[1]))


def test_only_what_changed_is_copied():
    model = tiny_model("llama")
    pair = following(model)
    ours = pair[0].model
    with mock.patch.object(ours, "update_weights", wraps=ours.update_weights) as update:
        model.config.use_cache = False
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        scores(pair)
        update.assert_not_called()
        model.model.norm.weight.data[3] += 1
        scores(pair)
        scores(pair)
    assert [list(call.args[0]) for call in update.call_args_list] == [["model.norm.weight"]]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_adapters_are_followed_as_they_are_switched_disabled_and_merged(family):
    torch.manual_seed(0)
    model = peft.get_peft_model(tiny_model(family), lora())
    pair = following(model)
    first, seen = pair[0].model, [scores(pair)]
    train(model)
    seen.append(scores(pair))
    model.add_adapter("other", lora(r=3, use_rslora=True))
    assert scores(pair) == pytest.approx(seen[-1], abs=2e-4)
    for active in (["other"], ["default", "other"]):
        model.base_model.set_adapter(active)
        seen.append(scores(pair))
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        seen.append(scores(pair))
    with model.disable_adapter():
        seen.append(scores(pair))
    assert len({round(each[0], 3) for each in seen}) == len(seen)

    model.merge_adapter()
    assert scores(pair) == pytest.approx(seen[3], abs=1e-3)
    with model.disable_adapter():
        assert scores(pair) == pytest.approx(seen[-1], abs=1e-3)
    assert pair[0].model is first
    model.merge_and_unload()
    assert scores(pair) == pytest.approx(seen[3], abs=1e-3)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"modules_to_save": ["lm_head", "ln_f"]}),
        ("gpt2", {"bias": "all"}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "rank_pattern": {"lm_head": 4}}),
    ],
)
def test_an_adapter_may_come_later_and_train_more_than_projections(family, options):
    base = tiny_model(family)
    pair = following(base)
    before = scores(pair)
    model = peft.get_peft_model(base, lora(**options))
    scores(pair)
    train(model)
    trained = scores(pair)
    with model.disable_adapter():
        assert trained != scores(pair)
    assert before != scores(pair) == pytest.approx(trained, abs=2e-4)


def test_new_tokens_and_generation_settings_are_followed():
    model, tokenizer = tiny_model("llama"), tiny_tokenizer()
    pair = following(model, tokenizer)
    before = scores(pair)
    tokenizer.add_tokens([" on the mat"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    assert scores(pair)[0] > before[0]
    text = compare(pair, "generate_until", REQUESTS["generate_until"])
    model.generation_config.repetition_penalty = 0.01
    assert compare(pair, "generate_until", REQUESTS["generate_until"]) != text


def test_following_compiles_nothing(monkeypatch):
    model = tiny_model("llama")
    pair = following(model, backend="xla", buckets=32, max_length=32)
    scores(pair)
    monkeypatch.setenv("LOGITPACK_NO_COMPILE", "1")
    train(model)
    scores(pair)
    peft.get_peft_model(model, lora())
    scores(pair)


def test_a_saved_adapter_stays_on_as_its_base_trains(tmp_path):
    peft.get_peft_model(tiny_model("llama"), lora()).save_pretrained(tmp_path)
    model = tiny_model("llama")
    ours = LogitpackLM(model, tokenizer=tiny_tokenizer(), peft=str(tmp_path))
    train(model)
    theirs = following(peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path))[1]
    scores((ours, theirs))


def test_old_weights_never_stand_in_for_ones_that_are_refused():
    model = tiny_model("llama")
    pair = following(model)
    before, saved = scores(pair), copy.deepcopy(model.state_dict())
    model.model.norm.weight.data[0] = torch.nan
    for _ in range(2):
        with pytest.raises(logitpack.InputError, match="holds a NaN"):
            ask(pair[0], "loglikelihood", PAIRS)
    model.load_state_dict(saved)
    assert_same(scores(pair), before)
    peft.get_peft_model(model, lora(use_dora=True))
    with pytest.raises(logitpack.InputError, match="use_dora"):
        ask(pair[0], "loglikelihood", PAIRS)


def test_weights_that_are_elsewhere_are_refused():
    model = transformers.AutoModelForCausalLM.from_config(tiny_model("llama").config).to("meta")
    with pytest.raises(logitpack.InputError, match="gather or dequantise"):
        LogitpackLM(model, tokenizer=tiny_tokenizer())
