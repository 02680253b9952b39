"""The real clients of completions, embeddings and the tokenizer, against the real command."""

import random
from pathlib import Path

import lm_eval
import openai
import pytest
from datasets import Dataset
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager
from lm_eval.utils import RemoteTokenizer
from openai.types import Completion, CreateEmbeddingResponse, Model

import logitpack
from tests.serving.support import SCORING, serve_command, serve_thread
from tests.support.configs import LIMIT
from tests.support.models import reference_outputs, tiny_checkpoint

# The openai package marks the whole completions protocol as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PAIRS = [
    ("the cat sat on the", " mat"),
    ("the cat sat on the", " dog and the rain"),
    ("hello", " wörld 猫"),
    ("dogs bark then " * 40, "the cat ran"),  # longer than the model's limit
]


def instances(kind, arguments):
    return [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]


def harness(server, name, **options):
    return LocalCompletionsAPI(
        base_url=f"{server.url}/v1/completions", model=str(name), max_retries=1, **options
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": 3, "num_concurrent": 4}, {"tokenizer_backend": "huggingface"}],
    ids=str,
)
def test_lm_eval_gets_the_in_process_scores(server, model, folder, options):
    lm = harness(server, folder, max_length=LIMIT + 2, **options)
    assert lm.tokenizer_backend == options.get("tokenizer_backend", "remote")
    (greedy,) = model.generate([[5, 6]], max_new_tokens=4)
    pairs = [*(lm._encode_pair(*pair) for pair in PAIRS), ([5, 6], greedy.token_ids.tolist())]
    with pytest.warns(UserWarning, match="too long"):
        scores = model.score(pairs)
    found = lm.loglikelihood(instances("loglikelihood", PAIRS))
    found += lm._loglikelihood_tokens([(None, *pairs[-1])])
    assert [value for value, _ in found] == pytest.approx(
        [each.logprob for each in scores], abs=1e-3
    )
    assert [flag for _, flag in found] == [each.is_greedy for each in scores]
    assert scores[-1].is_greedy


def test_lm_eval_s_rolling_windows_and_generations_are_those_in_process(server, model, folder):
    lm = harness(server, folder, max_length=LIMIT + 2, batch_size=4)
    text = "the cat sat on the mat while dogs bark " * 20
    (found,) = lm.loglikelihood_rolling(instances("loglikelihood_rolling", [(text,)]))
    assert found == pytest.approx(model.score_documents([text])[0].logprob, abs=1e-2)

    prompts = [lm.tok_encode(context) for context, _ in PAIRS]
    with pytest.warns(UserWarning, match="too long"):
        outs = model.generate(prompts, max_new_tokens=12, stop=["e", "</s>"])
    options = {"until": ["e"], "max_gen_toks": 12, "do_sample": False}
    asked = instances("generate_until", [(context, options) for context, _ in PAIRS])
    assert lm.generate_until(asked) == [out.text for out in outs]


@pytest.mark.slow
@pytest.mark.hub
def test_lm_eval_gets_the_scores_of_its_own_back_end_on_a_real_model():
    name = "distilbert/distilgpt2"
    asked = instances("loglikelihood", [*PAIRS, ("The United States of", " America"), ("", "Hi")])
    expected = HFLM(name, device="cpu", dtype="float32", max_length=64).loglikelihood(asked)
    with serve_command(name, "--max-length", 64) as (server, _):
        found = harness(server, name, max_length=66, num_concurrent=4).loglikelihood(asked)
    assert [value for value, _ in found] == pytest.approx(
        [value for value, _ in expected], abs=5e-3
    )
    assert [flag for _, flag in found] == [flag for _, flag in expected]


def test_openai_parses_completions(client, model, folder):
    (out,) = model.generate(["the cat"], max_new_tokens=5)
    reply = client.completions.create(
        model="any", prompt="the cat", max_tokens=5, temperature=0, logprobs=2, n=2
    )
    Completion.model_validate(reply.to_dict(), strict=True)
    assert reply.model == Path(folder).name
    assert [choice.text for choice in reply.choices] == [out.text] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(out.context_ids), 10)

    reply = client.completions.create(
        model="any", prompt=[5, 6], max_tokens=0, echo=True, logprobs=1
    )
    expected = [None, model.score([([5], [6])])[0].logprob]
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"echo": True, "n": 2}, {"stop": "e"}, {"echo": True, "max_tokens": 0}, SCORING],
    ids=str,
)
def test_a_stream_has_an_event_for_each_token_and_adds_up_to_the_reply(client, options):
    asked = {"model": "any", "prompt": ["the cat", "a\n\ndog"], "seed": 1, "logprobs": 2} | options
    whole = client.completions.create(**asked)
    *chunks, last = client.completions.create(
        **asked, stream=True, stream_options={"include_usage": True, "include_obfuscation": False}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    echoes = len(whole.choices) * asked.get("echo", False)
    assert len(chunks) == echoes + whole.usage.completion_tokens
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        assert [each.finish_reason for each in own] == [None] * len(own[1:]) + [
            choice.finish_reason
        ]
        for field in ("tokens", "token_logprobs", "text_offset"):
            joined = [value for each in own for value in getattr(each.logprobs, field)]
            assert joined == pytest.approx(getattr(choice.logprobs, field), abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_are_the_last_hidden_state_at_unit_length(client, model, folder, options):
    texts = ["the cat sat", "hello"]
    ids = model.tokenizer(texts).input_ids
    states = [reference_outputs(folder, each).hidden_states[-1][0, -1] for each in ids]
    for given in (texts, ids, texts[0]):
        reply = client.embeddings.create(model="any", input=given, **options)
        CreateEmbeddingResponse.model_validate(reply.to_dict(), strict=True)
        assert len(reply.data) == (1 if given == texts[0] else 2)
        assert reply.usage.prompt_tokens == sum(map(len, ids[: len(reply.data)]))
        for each in reply.data:
            state = states[each.index]
            assert each.embedding == pytest.approx((state / state.norm()).tolist(), abs=1e-5)
    for bad in ({"input": "a", "dimensions": 3}, {"input": [5] * (LIMIT + 1)}):
        with pytest.raises(openai.BadRequestError):
            client.embeddings.create(model="any", **bad)


def test_lm_eval_computes_a_few_shot_prefix_once_at_batch_size_1(monkeypatch):
    def noting(self, messages, real=LocalCompletionsAPI.model_call, **options):
        prompts.extend(messages)
        return real(self, messages, **options)

    def questions(**_):
        words = random.Random(0).choices(["cats", "sat", "dog", "ran", "mats", "barks"], k=100)
        rows = [{"text": " ".join(words[at : at + 10]), "gold": at % 4} for at in range(0, 100, 10)]
        return {"dev": Dataset.from_list(rows[:5]), "test": Dataset.from_list(rows[5:])}

    # As in MMLU, every question follows the same five examples, and its choices are letters.
    task = {"task": "letters", "custom_dataset": questions, "output_type": "multiple_choice"}
    task |= {"doc_to_text": "text", "doc_to_target": "gold", "doc_to_choice": list("ABCD")}
    task |= {"test_split": "test", "fewshot_split": "dev", "fewshot_config": {"sampler": "first_n"}}
    prompts = []
    monkeypatch.setattr(LocalCompletionsAPI, "model_call", noting)
    manager = TaskManager(include_defaults=False)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    folder = tiny_checkpoint("llama", max_position_embeddings=512)
    with logitpack.load(folder) as model, serve_thread(model) as server:
        lm = harness(server, folder, max_length=514)
        lm_eval.simple_evaluate(
            lm, tasks=[task], num_fewshot=5, task_manager=manager, bootstrap_iters=0
        )
    distinct = len({tuple(ids[: end + 1]) for ids in prompts for end in range(len(ids))})
    assert sum(map(len, prompts)) > 5 * distinct
    assert model.stats.tokens_computed <= 1.2 * distinct


def test_openai_parses_models_and_errors(client, folder):
    (card,) = client.models.list()
    assert Model.model_validate(card.to_dict(), strict=True).id == Path(folder).name
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="any", prompt="a", temperature=-1)
    assert (caught.value.param, caught.value.type) == ("temperature", "invalid_request_error")


def test_lm_eval_s_remote_tokenizer_equals_the_local_one(server, model):
    remote, local = RemoteTokenizer(f"{server.url}/v1/completions"), model.tokenizer
    text = "the cät , sat </s> 猫\n"
    assert remote.encode(text) == local.encode(text, add_special_tokens=False)
    assert remote.decode(remote.encode(text)) == text
    assert (remote.bos_token_id, remote.eos_token_id) == (local.bos_token_id, local.eos_token_id)
    assert remote.tokenizer_info["chat_template"] == local.chat_template
