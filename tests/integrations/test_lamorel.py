"""`Caller`, with heads that index their inputs as lamorel's own examples do."""

import functools
import re
import runpy
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import logitpack
from logitpack.integrations.lamorel import BaseModuleFunction, BaseUpdater, Caller
from tests.support.models import (
    auto_class,
    reference_logprobs,
    reference_model,
    reference_outputs,
    tiny_checkpoint,
    tiny_model,
)

CONTEXTS = ["the cat sat on the", "a", "hello world and the dog"]
CANDIDATES = [[" mat", " rain while dogs bark", ""], ["nd"], [" ran", " sat on the cat"]]
close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=1e-4)


def config(family, **llm_args):
    llm_args = {
        "model_type": "seq2seq" if family == "t5" else "causal",
        "model_path": str(tiny_checkpoint(family, "bos")),
        "pretrained": True,
        "minibatch_size": 4,
        "pre_encode_inputs": True,
        "load_in_4bit": False,
        "parallelism": {"use_gpu": False, "model_parallelism_size": 1},
    } | llm_args
    return {"distributed_setup_args": {"n_rl_processes": 1}, "llm_args": llm_args}


@functools.cache
def plain_caller(family):
    return Caller(config(family))


def reference(family):
    return reference_model(tiny_checkpoint(family, "bos"))


def encode(text):
    return plain_caller("gpt2").runtime.tokenizer.encode(text, add_special_tokens=False)


def expected_scores(model, context, candidates):
    ids = encode(context)
    sums = [reference_logprobs(model, ids, encode(c)).sum() if c else 0.0 for c in candidates]
    return torch.tensor(sums, dtype=torch.float32)


class Head(BaseModuleFunction):
    """Runs `read(outputs, minibatch, contexts, column of the context's last token)`."""

    def __init__(self, read, pre_encoded=True):
        super().__init__()
        self.read, self.pre_encoded = read, pre_encoded

    def initialize(self):
        width = self.llm_config.to_dict()[self.llm_config.attribute_map["hidden_size"]]
        self.layer = torch.nn.Linear(width, 2).to(self.device)

    def forward(self, forward_outputs, minibatch, tokenized_contexts, scale=1):
        at_start = self.pre_encoded or self.llm_config.is_encoder_decoder
        column = 0 if at_start else len(tokenized_contexts[0]["input_ids"])
        return scale * self.read(forward_outputs, minibatch, tokenized_contexts, column)


def states_of(outputs):
    return outputs["hidden_states" if "hidden_states" in outputs else "decoder_hidden_states"]


def own_score(outputs, minibatch, contexts, column):
    targets = minibatch.get("decoder_input_ids", minibatch["input_ids"])[:, column + 1 :]
    logprobs = outputs["logits"][:, column:-1].log_softmax(-1).gather(2, targets[..., None])[..., 0]
    return (logprobs * (targets != 0)).sum(1)


def last_state(outputs, minibatch, contexts, column):
    return states_of(outputs)[-1][:, column]


def every_state(outputs, minibatch, contexts, column):
    return torch.stack(states_of(outputs), dim=1)[:, :, column]


def context_ids(outputs, minibatch, contexts, column):
    return torch.tensor([[each["input_ids"], each["attention_mask"]] for each in contexts])


def test_a_head_on_a_multimodal_model_is_given_the_text_halfs_config():
    class Width(BaseModuleFunction):
        def initialize(self):
            self.width = self.llm_config.hidden_size

    head = Width()
    caller = Caller(config("gemma3"), custom_module_functions={"width": head})
    (scores,) = caller.score(CONTEXTS[:1], CANDIDATES[:1])
    close(scores, expected_scores(reference("gemma3"), CONTEXTS[0], CANDIDATES[0]))
    assert head.width == 48


@pytest.mark.parametrize("pre_encoded", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_scores_and_heads_match_transformers(family, pre_encoded):
    reads = [own_score, last_state, every_state, context_ids]
    heads = {read.__name__: Head(read, pre_encoded) for read in reads}
    caller = Caller(config(family, pre_encode_inputs=pre_encoded), custom_module_functions=heads)
    results = caller.score(CONTEXTS, CANDIDATES, additional_module_function_keys=list(heads))
    for context, candidates, result in zip(CONTEXTS, CANDIDATES, results, strict=True):
        close(result["__score"], expected_scores(reference(family), context, candidates))
        close(result["own_score"], result["__score"])
        alone = reference_outputs(reference(family), encode(context), family == "t5" and [7])
        wanted = torch.stack(states_of(alone))[:, 0, -1].expand(len(candidates), -1, -1)
        close(result["every_state"], wanted)
        close(result["last_state"], wanted[:, -1])
        for ids, mask in result["context_ids"]:
            assert ids[mask == 1].tolist() == encode(context)


def test_no_candidates_means_one_empty_one_and_only_what_is_read_is_computed():
    head = Head(lambda outputs, *_: outputs.logits[:, -1], pre_encoded=False)
    caller = Caller(config("gpt2", pre_encode_inputs=False), custom_module_functions={"next": head})
    results = caller.custom_module_fns(["next"], contexts=CONTEXTS, scale=2)
    for context, result in zip(CONTEXTS, results, strict=True):
        close(
            result["next"], 2 * reference_outputs(reference("gpt2"), encode(context)).logits[:, -1]
        )
    assert caller.runtime.stats.forwards == 1


def test_a_context_is_computed_once_for_all_its_candidates():
    caller = Caller(config("gpt2"), custom_module_functions={"value": Head(last_state)})
    caller.custom_module_fns(["value"], CONTEXTS[:1], candidates=[[" mat", " dog", " rain"]])
    fed = len(encode(CONTEXTS[0])) + len(encode(" mat dog rain"))
    assert caller.runtime.stats.tokens_computed <= fed


@pytest.mark.parametrize(("family", "key"), [("t5", "n_positions"), ("bloom", "seq_length")])
def test_a_context_beyond_the_length_in_the_config_is_read_whole(family, key):
    folder = tiny_checkpoint(family, "bos", **{key: 512})
    caller, context = Caller(config(family, model_path=str(folder))), "q" * 200 + "z" * 512
    [scores] = caller.score([context], CANDIDATES[2:])
    close(scores, expected_scores(reference_model(folder), context, CANDIDATES[2]))
    assert not torch.allclose(scores, caller.score([context[-512:]], CANDIDATES[2:])[0], atol=1e-3)
    assert len(caller.generate([context], min_new_tokens=2, max_new_tokens=2)[0][0]["tokens"]) == 2


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_pretrained_false_draws_the_weights_that_lamorel_draws(family, tmp_path):
    settings = transformers.AutoConfig.from_pretrained(tiny_checkpoint(family, "bos"))
    for part in (settings, plain_caller(family).runtime.tokenizer):
        part.save_pretrained(tmp_path)
    torch.manual_seed(7)
    drawn, state = auto_class(settings).from_config(settings).eval(), torch.get_rng_state()
    caller = Caller(config(family, model_path=str(tmp_path), pretrained=False, seed=7))
    assert torch.equal(torch.get_rng_state(), state)
    [scores] = caller.score(CONTEXTS[:1], CANDIDATES[:1])
    close(scores, expected_scores(drawn, CONTEXTS[0], CANDIDATES[0]))


def test_id_zero_is_scored_like_any_other():
    assert encode("<pad>") == [0]
    [scores] = plain_caller("gpt2").score(["the cat"], [[" sat<pad>"]])
    close(scores, expected_scores(reference("gpt2"), "the cat", [" sat<pad>"]))


@pytest.mark.filterwarnings("ignore:logitpack's decoder lacks beam search")
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_generate_matches_each_context_alone(family, beams):
    model, prompts = reference(family), [torch.tensor([encode(text)]) for text in CONTEXTS]
    eos = int(model.generate(prompts[0], max_new_tokens=2, use_cache=False)[0, -1])
    options = {"max_new_tokens": 6, "eos_token_id": eos, "num_beams": beams, "use_cache": False}
    results = plain_caller(family).generate(CONTEXTS, return_logprobs=True, **options)
    for prompt, [result] in zip(prompts, results, strict=True):
        alone = model.generate(prompt, **options, return_dict_in_generate=True, output_scores=True)
        tokens = alone.sequences[0, 1 if family == "t5" else prompt.shape[1] :]
        assert result["tokens"].tolist() == tokens.tolist()
        logprobs = reference_logprobs(model, prompt[0], tokens)
        np.testing.assert_allclose(result["tokens_logprob"], logprobs, atol=1e-4)
        assert result["text_logprob"] == pytest.approx(logprobs.sum(), abs=1e-3)
        if beams > 1:
            assert result["beam_score"] == pytest.approx(alone.sequences_scores.item(), abs=1e-4)


def test_samples_carry_the_models_own_probabilities_and_follow_the_seed():
    options = {"do_sample": True, "temperature": 3.0, "num_return_sequences": 3, "max_length": 20}
    state = torch.get_rng_state()
    runs = [Caller(config("gpt2", seed=seed)).generate(CONTEXTS, **options) for seed in (5, 5, 6)]
    assert torch.equal(state, torch.get_rng_state())
    first, again, other = ([[each["text"] for each in own] for own in run] for run in runs)
    assert first == again != other
    assert [len(set(texts)) for texts in first] == [3, 3, 3]
    for context, samples in zip(CONTEXTS, runs[0], strict=True):
        for sample in samples:
            wanted = np.exp(
                reference_logprobs(reference("gpt2"), encode(context), sample["tokens"])
            )
            np.testing.assert_allclose(sample["tokens_probability"], wanted, rtol=1e-3)
            np.testing.assert_allclose(sample["text_probability"], wanted.prod(dtype=float), 1e-2)


def test_a_row_ends_at_its_stop_string():
    caller = plain_caller("gpt2")
    whole = [own[0]["tokens"].tolist() for own in caller.generate(CONTEXTS, max_new_tokens=12)]
    pieces = [caller.runtime.tokenizer.decode(token) for token in whole[0]]
    stop = next(filter(str.isascii, pieces))
    [result], *_ = caller.generate(CONTEXTS, max_new_tokens=12, stop_strings=[stop])
    assert result["tokens"].tolist() == whole[0][: pieces.index(stop) + 1] != whole[0]


def test_new_weights_change_the_scores():
    caller, trained = Caller(config("gpt2")), tiny_model("gpt2", seed=1)
    caller.score(CONTEXTS, CANDIDATES)
    caller.update_weights(trained.state_dict())
    close(
        caller.score(CONTEXTS, CANDIDATES)[0], expected_scores(trained, CONTEXTS[0], CANDIDATES[0])
    )


def test_gradients_are_refused_with_the_remedy():
    caller = plain_caller("gpt2")
    for attempt in [
        lambda: caller.score(CONTEXTS, CANDIDATES, require_grad=True),
        lambda: caller.update(CONTEXTS, CANDIDATES),
        lambda: Caller(config("gpt2"), custom_updater=BaseUpdater()),
    ]:
        with pytest.raises(logitpack.InputError, match="update_weights"):
            attempt()


def test_the_config_may_be_read_by_attribute():
    llm_args = types.SimpleNamespace(**config("gpt2")["llm_args"])
    assert Caller(types.SimpleNamespace(llm_args=llm_args), max_length=20).runtime.max_length == 20


@pytest.mark.parametrize(
    ("llm_args", "named"),
    [
        ({"load_in_4bit": "no"}, "load_in_4bit"),
        ({"pretrained": "no"}, "pretrained"),
        ({"model_type": "seq2seq"}, "set model_type to causal"),
        ({"model_path": None}, "lamorel_args"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_named(llm_args, named):
    with pytest.raises(logitpack.InputError, match=named):
        Caller(config("gpt2", **llm_args))


def test_load_in_4bit_rounds_the_weights():
    assert Caller(config("gpt2", load_in_4bit=True)).runtime.info["quantization"] == "int4"


@pytest.mark.parametrize(
    ("keys", "contexts", "candidates", "message"),
    [
        (["__score"], ["a"], [" b", " c"], "1 contexts but 2 lists"),
        (["__score"], ["a"], [" b"], "must be a list"),
        (["__score"], ["a", ""], [["b"], ["c"]], "request 1: the context has no tokens"),
        (["__score"], ["a", "b"], [["b"], []], "request 1: it has no candidates"),
        (["__score"], ["a", "b"], [["b", "c"], ["z" * 99]], "request 1: .*max_length"),
        (["__score"], ["a", "z" * 96], [["b"], ["zz"]], "request 1: a context of 96 tokens"),
        (["__score"], ["a\ud800"], [["b"]], "surrogate"),
        ([["state"]], ["a"], None, "is not in"),
        (["state"], ["a", "z" * 99], [["bz", "c"], ["d"]], "request 1: .*max_length"),
        (["value"], ["a"], None, "'value' is not in"),
        (["scalar"], ["a"], None, "must return a tensor with 1 rows"),
        (["attention"], ["a"], None, "attentions"),
    ],
)
def test_bad_requests_are_named(keys, contexts, candidates, message):
    heads = {
        "state": Head(last_state),
        "scalar": Head(lambda *_: torch.tensor(1.0)),
        "attention": Head(lambda outputs, *_: outputs["attentions"]),
    }
    caller = Caller(config("gpt2"), custom_module_functions=heads)
    with pytest.raises(logitpack.InputError, match=message):
        caller.custom_module_fns(keys, contexts, candidates=candidates)


def test_the_example_ranks_actions_and_fits_its_value_head(monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples" / "rank_actions.py"
    monkeypatch.setattr("sys.argv", [example.name, str(tiny_checkpoint("llama"))])
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"(\S+) -> (\S+)", printed).groups())
    assert after < before
    first, second = re.search(r"hall: value \S+\n +(\d+)% .*\n +(\d+)% ", printed).groups()
    assert int(first) >= int(second)
    assert int(first) + int(second) == 100
