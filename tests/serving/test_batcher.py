import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import logitpack
from tests.serving.support import SCORING, answer, serve_held, serve_thread, until
from tests.support.configs import VOCAB
from tests.support.models import tiny_model, tiny_tokenizer


def assert_alike(one, other):
    if isinstance(one, dict):
        one, other = list(one.items()), list(other.items())
    if isinstance(one, list | tuple):
        for pair in zip(one, other, strict=True):
            assert_alike(*pair)
    else:
        assert one == (pytest.approx(other, abs=1e-4) if isinstance(one, float) else other)


def prompts(count, length=60):
    return np.random.default_rng(count).integers(3, VOCAB, (count, length)).tolist()


def test_32_clients_each_get_the_answer_of_their_request_alone(server):
    rng, stems = random.Random(0), prompts(4, 40)
    kinds = [
        ("/v1/completions", SCORING),
        ("/v1/completions", SCORING | {"logprobs": 5}),
        ("/v1/completions", {"max_tokens": 5, "temperature": 0, "logprobs": 2, "echo": True}),
        ("/v1/completions", {"max_tokens": 3, "seed": 3, "n": 2, "top_p": 0.9, "stop": "e"}),
        ("/completions", {"max_tokens": 4, "seed": 1}),
        ("/score_sequence", {}),
        ("/embed", {}),
        ("/v1/completions", {"max_tokens": -1}),
    ]
    requests = [
        (path, body | {"prompt": [*rng.choice(stems)[: rng.randint(1, 40)], rng.randrange(VOCAB)]})
        for path, body in kinds * 16
    ]

    def ask(request):
        status, reply = server.ask(*request)
        return status, reply.get("choices", reply)

    alone = list(map(ask, requests))
    assert [status for status, _ in alone] == ([200] * 7 + [400]) * 16
    with ThreadPoolExecutor(32) as clients:
        assert_alike(list(clients.map(ask, requests)), alone)


def test_requests_that_wait_together_share_a_pack(model):
    (stem,) = prompts(1, 30)
    with serve_held(model) as (client, held):
        before = model.stats
        bodies = [SCORING | {"prompt": [*stem, last]} for last in range(32)]
        connections = [client.send("/v1/completions", body) for body in bodies]
        client.await_tasks(32)
        held.release()
        assert {answer(each)[0] for each in connections} == {200}
        assert held.calls == [("score", 32)]
        assert model.stats.tokens_computed - before.tokens_computed == 1 + 30 + 32


def test_a_prompt_that_gives_nan_fails_only_its_own_request():
    source = tiny_model("llama", tie_word_embeddings=False)
    source.get_input_embeddings().weight.data[9] = float("nan")
    bodies = [SCORING | {"prompt": [[4, 5], [4, last, 6]]} for last in (8, 9, 10)]
    with (
        logitpack.from_transformers(source, tiny_tokenizer()) as model,
        serve_held(model) as (client, held),
    ):
        connections = [client.send("/v1/completions", body) for body in bodies]
        client.await_tasks(6)
        held.release()
        first, (status, reply), last = map(answer, connections)
        assert status == 500
        assert reply["error"]["message"].startswith("prompt 1: the model gave a NaN")
        assert_alike(first[1]["choices"], client.choices(**bodies[0]))
        assert_alike(last[1]["choices"], client.choices(**bodies[2]))


def test_a_failure_that_names_no_prompt_is_traced_to_its_request(model, monkeypatch):
    def score(pairs, real=model.score, **options):
        if any(context[0] == 9 for context, _ in pairs):
            raise MemoryError
        return real(pairs, **options)

    monkeypatch.setattr(model, "score", score)
    with serve_held(model) as (client, held):
        connections = [client.send("/score_sequence", {"prompt": [i, 4]}) for i in (8, 9, 10)]
        client.await_tasks(3)
        held.release()
        assert [answer(each)[0] for each in connections] == [200, 500, 200]


def test_a_client_that_leaves_the_queue_costs_nothing(model):
    with serve_held(model) as (client, held):
        connection = client.send("/v1/completions", SCORING | {"prompt": prompts(50)})
        client.await_tasks(50)
        connection.close()
        client.await_queue(1)
        held.release()
        client.choices(prompt=[5], **SCORING)
        assert held.calls == [("score", 1)]
        assert client.metric('requests_total{route="/v1/completions",status="499"}') == 1


@pytest.mark.parametrize(
    ("method", "options"), [("score", SCORING), ("generate", {"max_tokens": 2, "temperature": 0})]
)
def test_a_client_that_leaves_a_call_ends_it_and_others_go_on(model, monkeypatch, method, options):
    real = getattr(model, method)

    def call(given, **more):
        if len(given) > 1:
            leaver.close()
            client.await_queue(1)
        return real(given, **more)

    stayer_body = options | {"prompt": [VOCAB - 1] * 20}  # it sorts last
    with serve_held(model) as (client, held):
        monkeypatch.setattr(model, method, call)
        leaver = client.send("/v1/completions", options | {"prompt": prompts(1000)})
        stayer = client.send("/v1/completions", stayer_body)
        client.await_tasks(1001)
        before = model.stats.tokens_computed
        held.release()
        _, reply = answer(stayer)
        assert model.stats.tokens_computed - before < 60_000 / 5
        assert_alike(reply["choices"], client.choices(**stayer_body))


def test_a_client_that_leaves_during_its_upload_is_forgotten(model):
    with serve_thread(model) as client:
        connection = client.connect()
        connection.request("POST", "/embed", b'{"prompt"', {"Content-Length": "100"})
        connection.close()
        until(lambda: client.metric('requests_total{route="/embed",status="499"}'))
        assert client.choices("/embed", prompt="the cat")
