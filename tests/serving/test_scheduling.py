"""Requests of different clients share the engine, and do not disturb each other."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import logitpack
from tests.serving.support import (
    ENDLESS,
    SCORING,
    answer,
    assert_aborted,
    next_event,
    serve_held,
    serve_stepwise,
    serve_thread,
    until,
)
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
        for path, body in kinds * 8
    ]

    def ask(request):
        status, reply = server.ask(*request)
        return status, reply.get("choices", reply)

    alone = list(map(ask, requests))
    assert [status for status, _ in alone] == ([200] * 7 + [400]) * 8
    with ThreadPoolExecutor(32) as clients:
        assert_alike(list(clients.map(ask, requests)), alone)


def test_requests_that_wait_together_share_a_pack(model):
    (stem,) = prompts(1, 30)
    with serve_held(model) as (client, held):
        before = model.stats
        bodies = [SCORING | {"prompt": [*stem, last]} for last in range(32)]
        connections = [client.send("/v1/completions", body) for body in bodies]
        client.await_tasks(1 + 32)
        held.release()
        assert {answer(each)[0] for each in connections} == {200}
        assert model.stats.forwards - before.forwards == 1 + 1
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
        client.await_tasks(1 + 6)
        held.release()
        first, (status, reply), last = map(answer, connections)
        assert status == 500
        assert reply["error"]["message"].startswith("prompt 1: the model gave a NaN")
        assert_alike(first[1]["choices"], client.choices(**bodies[0]))
        assert_alike(last[1]["choices"], client.choices(**bodies[2]))


def test_a_failed_step_ends_a_stream_with_an_error_and_the_server_goes_on(model, monkeypatch):
    def fail():
        raise logitpack.Error("the device was lost")

    with serve_stepwise(model) as (client, steps), monkeypatch.context() as patch:
        connection = client.send("/v1/completions", ENDLESS | {"prompt": [5], "stream": True})
        steps.allow(3)
        patch.setattr(steps, "_step", fail)
        steps.release()
        response = connection.getresponse()
        while "error" not in (event := next_event(response)):
            assert event["choices"][0]["finish_reason"] is None
        assert event["error"]["message"] == "the device was lost"
        assert response.read() == b""
        connection.close()
        assert client.ask("/v1/completions", {"prompt": [5], "stream": True})[0] == 500
        patch.undo()
        assert client.choices(prompt=[5], **SCORING)


@pytest.mark.parametrize("steps_before", [3, 4])
def test_a_short_score_waits_at_most_two_forwards_behind_a_generation(model, steps_before):
    with serve_stepwise(model) as (client, steps):
        long = client.send("/v1/completions", ENDLESS | {"prompt": prompts(4, 9), "max_tokens": 50})
        steps.allow(steps_before)
        short = client.send("/v1/completions", SCORING | {"prompt": [7, 8, 9]})
        client.await_tasks(4 + 1)
        before = model.stats.forwards
        steps.allow(3)  # the step that was under way, at most one more, and its own
        assert answer(short)[0] == 200
        assert model.stats.forwards - before <= 3
        assert client.metric("waiting_tasks") == 4
        steps.release()
        assert answer(long)[1]["usage"]["completion_tokens"] == 4 * 50


@pytest.mark.parametrize(
    ("path", "prompt"),
    [
        ("/v1/completions", {"prompt": "the"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "the"}]}),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_aborts_even_a_lone_generation(model, path, prompt, stream):
    with serve_stepwise(model) as (client, steps):
        connection = client.send(path, ENDLESS | prompt | {"max_tokens": 60, "stream": stream})
        steps.allow(3)
        if stream:  # Tokens arrive while the rest are still to be generated.
            with connection.getresponse() as response:
                assert [next_event(response)["choices"][0]["index"] for _ in range(2)] == [0, 0]
        connection.close()
        assert_aborted(model, client, steps, path)


@pytest.mark.parametrize("options", [SCORING, {"max_tokens": 2, "temperature": 0}])
def test_a_client_that_leaves_costs_nothing_more_and_others_go_on(model, options):
    stayer_body = options | {"prompt": [VOCAB - 1] * 20}
    with serve_stepwise(model) as (client, steps):
        leaver = client.send("/v1/completions", options | {"prompt": prompts(200)})
        steps.allow(2)
        stayer = client.send("/v1/completions", stayer_body)
        client.await_queue(201)
        leaver.close()
        client.await_queue(1)
        before = model.stats.tokens_computed
        steps.release()
        _, reply = answer(stayer)
        until(lambda: not model._client.engine.has_requests)
        assert model.stats.tokens_computed - before <= 64 + 21  # one step was under way
        assert_alike(reply["choices"], client.choices(**stayer_body))


def test_a_client_that_leaves_during_its_upload_is_forgotten(model):
    with serve_thread(model) as client:
        connection = client.connect()
        connection.request("POST", "/embed", b'{"prompt"', {"Content-Length": "100"})
        connection.close()
        until(lambda: client.metric('requests_total{route="/embed",status="499"}'))
        assert client.choices("/embed", prompt="the cat")
