"""The real clients of /v1/completions, against the real command."""

import openai
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from openai.types import Completion, Model

from tests.serving.support import serve_command
from tests.support.configs import LIMIT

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


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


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
    assert reply.model == str(folder)
    assert [choice.text for choice in reply.choices] == [out.text] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(out.context_ids), 10)

    reply = client.completions.create(
        model="any", prompt=[5, 6], max_tokens=0, echo=True, logprobs=1
    )
    expected = [None, model.score([([5], [6])])[0].logprob]
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)


def test_openai_parses_streams(client):
    asked = {"model": "any", "prompt": ["the cat", "a\n\ndog"], "seed": 1, "echo": True}
    whole = client.completions.create(**asked)
    *chunks, last = client.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert [chunk.choices[0] for chunk in chunks] == whole.choices
    assert (last.choices, last.usage) == ([], whole.usage)


def test_openai_parses_models_and_errors(client, folder):
    (card,) = client.models.list()
    assert Model.model_validate(card.to_dict(), strict=True).id == str(folder)
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="any", prompt="a", temperature=-1)
    assert (caught.value.param, caught.value.type) == ("temperature", "invalid_request_error")
