"""lm-eval and the commands give a masked model's scores, and other adapters refuse the model."""

import pytest
import transformers

import logitpack
from logitpack import InputError
from logitpack.integrations import lamorel, transformers_neuronx
from logitpack.integrations.lm_eval import LogitpackLM
from logitpack.integrations.transformers import AutoModelForCausalLM
from tests.integrations.lm_eval_support import WHOLE_TASKS, answers, ask, counts, evaluate
from tests.integrations.tasks.pets import MINIMAL_PAIRS
from tests.jobs.support import run, save
from tests.support.minicons import conditional_logprobs, masked_logprobs
from tests.support.models import encoder_tokenizer, reference_encoder, tiny_encoder

pytestmark = WHOLE_TASKS
SENTENCES = [sentence for pair in MINIMAL_PAIRS for sentence in pair.values()]


def folder():
    return tiny_encoder("roberta", "ForMaskedLM")


def minicons(texts):
    return pytest.approx([masked_logprobs(folder(), text).sum() for text in texts], abs=2e-4)


def test_the_score_command_gives_minicons_values_for_minimal_pairs(tmp_path):
    columns = ("--choices-column", "sentence_good", "--choices-column", "sentence_bad")
    rows = run("score", folder(), save(tmp_path / "pairs.jsonl", MINIMAL_PAIRS), *columns).rows
    found = [choice["logprob"] for row in rows for choice in row["score"]["choices"]]
    assert found == minicons(SENTENCES)


def test_a_preference_row_scores_each_reply_after_the_prompt(tmp_path):
    row = {"prompt": "the cat", "chosen": " vandalised it", "rejected": " vanished"}
    [found] = run("score", folder(), save(tmp_path / "replies.jsonl", [row])).rows
    for reply in ("chosen", "rejected"):
        expected = conditional_logprobs(folder(), row["prompt"], row[reply]).sum()
        assert found["score"][reply]["logprob"] == pytest.approx(expected, abs=2e-4)


def test_lm_eval_gives_minicons_values_for_minimal_pairs_and_caches_them(tmp_path):
    first, second = LogitpackLM(folder()), LogitpackLM(folder())
    options = {"tasks": ["pets_minimal_pairs"], "use_cache": str(tmp_path / "answers")}
    for lm in (first, second):
        assert [logprob for logprob, _ in answers(lm, **options)] == minicons(SENTENCES)
    assert second.model.stats.forwards == 0


def test_lm_eval_scores_contexts_and_documents_of_a_model_in_memory():
    lm = LogitpackLM(reference_encoder(folder(), "ForMaskedLM"), tokenizer=encoder_tokenizer())
    [(found, _)] = ask(lm, "loglikelihood", [("the cat", " vandalised it")])
    expected = conditional_logprobs(folder(), "the cat", " vandalised it").sum()
    assert found == pytest.approx(expected, abs=2e-4)
    assert ask(lm, "loglikelihood_rolling", [(text,) for text in SENTENCES]) == minicons(SENTENCES)
    assert counts(lm) == {}


def test_lm_eval_counts_the_requests_that_did_not_fit():
    lm = LogitpackLM(folder(), max_length=8)
    with pytest.warns(UserWarning, match="1 of 2 requests .* window"):
        ask(lm, "loglikelihood_rolling", [(SENTENCES[0],), ("a",)])
    with pytest.warns(UserWarning, match="lost the start"):
        ask(lm, "loglikelihood", [(SENTENCES[0], " a")])
    assert counts(lm) == {"windowed": 1, "truncated": 1}


@pytest.mark.parametrize(
    "argument", [{"add_bos_token": False}, {"prefix_token_id": 5}, {"backend": "causal"}]
)
def test_lm_eval_refuses_a_decoders_arguments(argument):
    with pytest.raises(InputError, match="masked"):
        LogitpackLM(folder(), **argument)


def test_generation_is_refused_and_does_not_fall_back_to_hf(tmp_path):
    model = ("--model_args", f"pretrained={folder()}", "--device", "cpu")
    outcome, results = evaluate(tmp_path, *model, "--tasks", "pets_generation")
    assert "is an encoder, so it cannot generate" in outcome.notes
    assert "hf would mistake for a decoder" in outcome.error
    assert results is None
    assert "is an encoder, so it cannot generate" in run("generate", folder(), "the cat").error


def test_hf_is_not_given_a_masked_model_that_logitpack_lacks(tmp_path):
    transformers.ElectraConfig().save_pretrained(tmp_path / "electra")
    encoder_tokenizer().save_pretrained(tmp_path / "electra")
    model = ("--model_args", f"pretrained={tmp_path / 'electra'}", "--device", "cpu")
    outcome, _ = evaluate(tmp_path, *model, "--tasks", "pets_minimal_pairs")
    assert "hf would mistake for a decoder" in outcome.error


@pytest.mark.parametrize(
    "load",
    [
        AutoModelForCausalLM.from_pretrained,
        lambda name: AutoModelForCausalLM(logitpack.load(name)),
        lambda name: lamorel.Caller({"llm_args": {"model_path": name, "model_type": "causal"}}),
        transformers_neuronx.NeuronAutoModelForCausalLM.from_pretrained,
    ],
    ids=["transformers", "a loaded model", "lamorel", "transformers_neuronx"],
)
def test_an_adapter_for_decoders_refuses_at_load(load):
    with pytest.raises(InputError, match="is an encoder"):
        load(str(folder()))
