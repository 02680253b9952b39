"""`generate_until` and chat templates, against `hf`."""

import copy

import pytest
import torch

import logitpack
from logitpack.integrations.lm_eval import LogitpackLM
from tests.integrations.lm_eval_support import (
    ask,
    both,
    compare,
    counts,
    edited_llama,
)
from tests.support.configs import LIMIT
from tests.support.models import (
    generating_checkpoint,
    reference_logits,
    tiny_checkpoint,
    tiny_tokenizer,
)

PROMPTS = ["the cat sat ", "<s>the dog ran", "hello world\n"]
BRIEF = {"max_gen_toks": 8}
SAMPLED = BRIEF | {"do_sample": True, "temperature": 1.0}


def with_each_prompt(*options):
    return [(prompt, each) for each in options for prompt in PROMPTS]


def greedy_ids(lm, prompt=PROMPTS[0]):
    return lm.model.generate([prompt], max_new_tokens=8)[0].token_ids.tolist()


@pytest.mark.parametrize(("family", "tokenizer"), [("llama", "bos"), ("t5", "plain")])
@pytest.mark.usefixtures("hf_keeps_t5s_head")
def test_each_request_has_its_own_options(family, tokenizer):
    pair = both(generating_checkpoint(family, tokenizer))
    [text] = ask(pair[0], "generate_until", [(PROMPTS[0], BRIEF)])
    stop = next(each for each in text[2:] if each.isascii())
    requests = with_each_prompt(
        BRIEF,
        BRIEF | {"until": stop},
        BRIEF | {"until": ["never", stop], "num_beams": 1},
        BRIEF | {"until": [""]},
        BRIEF | {"repetition_penalty": 3.0},
        BRIEF | {"do_sample": False, "temperature": 0.7, "top_p": 0.5},
        BRIEF | {"temperature": 0.7, "top_k": 1},
        BRIEF | {"max_length": 12},
        BRIEF | {"eos_token_id": greedy_ids(pair[0])[2]},
        BRIEF | {"eos_token_id": greedy_ids(pair[0])[2], "min_new_tokens": 4},
        BRIEF | {"eos_token_id": greedy_ids(pair[0])[2], "min_length": 9},
        {"max_new_tokens": 3},
    )
    untouched = copy.deepcopy(requests)
    texts = compare(pair, "generate_until", requests)
    assert texts[len(PROMPTS)] == text.split(stop)[0] != text
    assert requests == untouched  # the result cache is keyed on them


@pytest.mark.parametrize("truncation", [False, True])
def test_a_long_prompt_is_cut_as_in_hf(truncation, tmp_path):
    folder = edited_llama(tmp_path, "tokenizer_config.json", model_max_length=30)
    pair = both(folder, max_length=24, truncation=truncation)
    with pytest.warns(UserWarning, match="1 of 1 requests lost the start"):
        compare(pair, "generate_until", [(" ".join(map(str, range(30))), BRIEF)])


def test_the_checkpoints_generation_config_counts_as_in_hf(tmp_path):
    plain = LogitpackLM(tiny_checkpoint("llama"))
    usual = ask(plain, "generate_until", with_each_prompt(BRIEF))
    for own in (
        {"repetition_penalty": 0.3, "do_sample": True, "temperature": 0.6, "min_p": 0.1},
        {"eos_token_id": [2, greedy_ids(plain)[3]]},
        {"max_new_tokens": 12},
    ):
        pair = both(edited_llama(tmp_path, "generation_config.json", **own))
        assert compare(pair, "generate_until", with_each_prompt(BRIEF)) != usual


@pytest.mark.parametrize("named_in", ["config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("options", [BRIEF, BRIEF | {"min_new_tokens": 6}])
def test_an_eos_that_the_generation_config_lacks_counts_as_in_hf(named_in, options, tmp_path):
    plain = LogitpackLM(tiny_checkpoint("llama"))
    token = greedy_ids(plain)[2]
    eos = {"eos_token_id": token, "eos_token": plain.tokenizer.convert_ids_to_tokens(token)}
    key = "eos_token_id" if named_in == "config.json" else "eos_token"
    folder = edited_llama(tmp_path, named_in, **{key: eos[key]})
    (folder / "generation_config.json").write_text('{"bos_token_id": 1}')
    compare(both(folder), "generate_until", with_each_prompt(options))


def test_an_answer_that_hf_would_make_longer_is_counted(tmp_path):
    lm = LogitpackLM(
        edited_llama(tmp_path, "generation_config.json", max_new_tokens=50), max_length=16
    )
    with pytest.warns(UserWarning, match="stopped generating at max_length=16"):
        ask(lm, "generate_until", [(PROMPTS[0], BRIEF)])
    assert counts(lm) == {"shortened": 1}


def test_by_default_an_answer_that_hf_would_make_longer_is_refused(tmp_path):
    lm = LogitpackLM(
        edited_llama(tmp_path, "generation_config.json", max_new_tokens=500, min_new_tokens=500)
    )
    with pytest.raises(logitpack.InputError, match=f"document 0: .*reached max_length={LIMIT}"):
        ask(lm, "generate_until", [(PROMPTS[0], BRIEF | {"until": ["never"]})])


def test_thinking_is_cut_off_as_in_hf():
    folder = tiny_checkpoint("llama")
    plain = LogitpackLM(folder)
    [text] = ask(plain, "generate_until", [(PROMPTS[0], BRIEF)])
    token = greedy_ids(plain)[3]
    for end in (token, str(token), next(each for each in text if each.isalpha())):
        pair = both(folder, think_end_token=end, enable_thinking=True)
        assert compare(pair, "generate_until", with_each_prompt(BRIEF))[0] != text
    with pytest.raises(logitpack.InputError, match="enable_thinking"):
        ask(pair[0], "loglikelihood", [("the", " cat")])


def test_repeats_differ_and_the_harness_seed_reproduces_them():
    lm = LogitpackLM(tiny_checkpoint("llama"))
    runs = []
    for seed in (1234, 1234, 5):
        torch.manual_seed(seed)
        runs.append(ask(lm, "generate_until", [(PROMPTS[0], SAMPLED)] * 4))
    assert len(set(runs[0])) == 4
    assert runs[0] == runs[1] != runs[2]


def test_sampling_keeps_the_best_fifty_tokens_as_transformers_does():
    folder, tokenizer = tiny_checkpoint("llama"), tiny_tokenizer()
    best = reference_logits(folder, tokenizer.encode("the cat"))[-1].topk(50).indices
    allowed = {tokenizer.decode([token], skip_special_tokens=True) for token in best.tolist()}
    lm, hot = LogitpackLM(folder), SAMPLED | {"max_gen_toks": 1, "temperature": 100.0}
    torch.manual_seed(0)
    assert set(ask(lm, "generate_until", [("the cat", hot)] * 60)) <= allowed
    assert set(ask(lm, "generate_until", [("the cat", hot | {"top_k": 0})] * 60)) - allowed


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_gen_toks": LIMIT}, f"max_gen_toks={LIMIT} leaves no room"),
        ({}, "max_gen_toks=256 leaves no room"),
        ({"max_gen_toks": 0}, "none to generate"),
        ({"max_gen_toks": "2k"}, "max_gen_toks must be a number"),
        (BRIEF | {"temperature": "hot"}, "temperature must be a number"),
        (BRIEF | {"num_beams": 4}, "the task asks for num_beams=4.*--gen_kwargs num_beams=1"),
        (BRIEF | {"frequency_penalty": 1}, "no generation option frequency_penalty"),
        (BRIEF | {"do_sample": True}, "needs a temperature"),
        (SAMPLED | {"typical_p": 0.5}, "typical_p=0.5"),
        (SAMPLED | {"top_p": 2}, "top_p must be"),
        (SAMPLED | {"top_p": 0}, "top_p must be"),
    ],
)
def test_an_impossible_request_is_named_before_any_work(options, reason):
    lm = LogitpackLM(tiny_checkpoint("llama"))
    with pytest.raises(logitpack.InputError, match=f"task pets, document 1: .*{reason}"):
        ask(lm, "generate_until", [("the cat", BRIEF), ("the dog", options)])
    assert lm.model.stats.forwards == 0


def test_a_checkpoint_that_wants_beams_is_refused_unless_overruled(tmp_path):
    pair = both(edited_llama(tmp_path, "generation_config.json", num_beams=4))
    with pytest.raises(logitpack.InputError, match="the checkpoint asks for num_beams=4"):
        ask(pair[0], "generate_until", with_each_prompt(BRIEF))
    compare(pair, "generate_until", with_each_prompt(BRIEF | {"num_beams": 1}))


@pytest.mark.parametrize("add_generation_prompt", [True, False])
def test_chat_templates_render_as_in_hf(add_generation_prompt):
    ours, theirs = both(tiny_checkpoint("llama"), chat_template_args={"mood": "glad"})
    ours.tokenizer.chat_template = theirs.tokenizer.chat_template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
        "{{ mood }}" + ours.tokenizer.chat_template
    )
    history = [
        {"role": role, "content": f"I am {role}"} for role in ("system", "user", "assistant")
    ]
    with pytest.warns(UserWarning, match="system messages are left out"):
        text = ours.apply_chat_template(history, add_generation_prompt)
    assert text == theirs.apply_chat_template(history, add_generation_prompt)
    assert text.startswith("gladuser: I am user")
    assert ours.chat_template(True) == theirs.chat_template(True)
    assert ours.tokenizer_name.startswith(f"{theirs.tokenizer_name}-")
    ours.tokenizer.chat_template = None
    with pytest.raises(logitpack.InputError, match="no chat template"):
        ours.apply_chat_template(history)
