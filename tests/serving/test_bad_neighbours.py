"""What one client sends must not slow the others, or fail them. Work is counted, never timed."""

import json
import select
import sys
import threading

import pytest

import logitpack
from logitpack.text.tokenizer import Tokenizer
from tests.serving.support import ENDLESS, answer, serve_held, serve_stepwise, serve_thread, until
from tests.support.models import tiny_checkpoint

MANY = 300_000
MESSAGE = {"role": "user", "content": "a"}
HUGE = [
    ("/v1/completions", lambda: {"prompt": [""] * MANY}, 413),
    ("/v1/completions", lambda: {"prompt": [5] * MANY}, 400),
    ("/v1/completions", lambda: {"prompt": [[[]] * MANY]}, 400),
    ("/v1/completions", lambda: {"prompt": "a", "stop": ["a"] * MANY}, 413),
    ("/v1/completions", lambda: {"prompt": "a", "stop_token_ids": [5] * MANY}, 413),
    ("/v1/completions", lambda: {"prompt": "a", "logit_bias": dict.fromkeys(range(MANY), 1)}, 413),
    ("/v1/completions", lambda: dict.fromkeys(range(MANY), 1), 400),
    ("/v1/completions", lambda: {"prompt": "a", "stream_options": dict.fromkeys(range(MANY))}, 413),
    ("/v1/chat/completions", lambda: {"messages": [MESSAGE] * MANY}, 413),
    ("/v1/chat/completions", lambda: {"messages": [{"content": [{"text": ""}] * MANY}]}, 413),
    ("/v1/chat/completions", lambda: {"messages": [MESSAGE], "tools": [{}] * MANY}, 413),
    ("/v1/chat/completions", lambda: {"messages": [calling(json.dumps({"a": [[]] * MANY}))]}, 413),
    ("/v1/embeddings", lambda: {"input": [[]] * MANY}, 413),
    ("/score_sequence", lambda: {"prompt": [5] * MANY}, 200),
    ("/completions", lambda: {"prompt": [5] * MANY}, 200),
    ("/embed", lambda: {"prompt": [5] * MANY}, 200),
    ("/tokenize", lambda: {"prompt": "a " * MANY}, 200),
    ("/detokenize", lambda: {"tokens": [5] * MANY}, 413),
]


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}


def test_a_huge_body_is_not_walked_in_python(model, monkeypatch):
    """Python holds the GIL between calls, so these slow the engine on whichever thread they run."""

    def profile(frame, event, _):
        calls[0] += event in ("call", "c_call")

    calls = [0]
    monkeypatch.setattr("logitpack.serving.requests._PAUSE_PER_SECOND", 0)
    threading.setprofile(profile)
    try:
        with serve_thread(model) as client:
            client.ask("/embed", {"prompt": "a"})
            for case, (path, body, status) in enumerate(HUGE):
                content = json.dumps(body()).encode()
                calls[0] = 0
                assert client.ask(path, content)[0] == status, case
                assert calls[0] < MANY / 5, case
    finally:
        threading.setprofile(None)


@pytest.mark.parametrize("path", ["/v1/completions", "/completions"])
def test_an_extreme_penalty_is_refused_and_others_are_untouched(model, path):
    body = {"prompt": [5, 6], "max_tokens": 9, "temperature": 0}
    with serve_held(model) as (client, held):
        other = client.send("/v1/completions", body)
        status, reply = client.ask(path, body | {"temperature": 1, "repetition_penalty": 1e-320})
        assert (status, "repetition_penalty" in str(reply)) == (400, True)
        held.release()
        assert answer(other)[1]["choices"] == client.choices(**body)


def test_a_long_bias_costs_a_step_no_more_calls_than_a_short_one():
    def calls_for(entries, tokens):
        bias = dict.fromkeys(range(3, 3 + entries), -1.0) | {2: -100}
        count = [0]
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            model.generate([[5]], max_new_tokens=tokens, temperature=1, logit_bias=bias)
        finally:
            sys.setprofile(None)
        return count[0]

    with logitpack.load(tiny_checkpoint("llama", None, vocab_size=50_010), prefix_cache=0) as model:
        calls_for(1, 2)
        short, long = (calls_for(n, 22) - calls_for(n, 2) for n in (1, 50_000))
    assert long <= short


def test_many_long_samples_are_refused_if_the_reply_could_not_be_held():
    folder = tiny_checkpoint("llama", max_position_embeddings=2**15)
    with logitpack.load(folder) as model, serve_thread(model) as client:
        for path, body in [
            ("/v1/completions", {"prompt": "a"}),
            ("/v1/completions", {"prompt": "a", "stream": True}),
            ("/v1/chat/completions", {"messages": [MESSAGE]}),
            ("/completions", {"prompt": "a"}),
        ]:
            status, reply = client.ask(path, body | {"n": 2048, "max_tokens": 30_000})
            assert (status, "ask for fewer" in str(reply)) == (413, True)
        assert client.metric("calls_total") == 0


def test_a_short_generation_does_not_wait_for_many_long_ones(model):
    with serve_stepwise(model) as (client, steps):
        long = client.send(
            "/v1/completions", ENDLESS | {"prompt": [5], "n": 2048, "max_tokens": 90}
        )
        steps.allow(6)
        short = client.send("/v1/completions", ENDLESS | {"prompt": [7], "max_tokens": 3})
        client.await_tasks(2048 + 1)
        steps.allow(10)
        client.await_tasks(2048)
        assert answer(short)[0] == 200
        long.close()


def test_large_bodies_wait_out_a_pause_and_are_bounded_together(model, monkeypatch):
    monkeypatch.setattr("logitpack.serving.requests._PAUSE_PER_SECOND", 10**9)
    large, medium = (json.dumps({"prompt": "a"}).ljust(n).encode() for n in (2**20, 2**16))
    with serve_thread(model, body_mib=1) as client:
        assert client.ask("/embed", large)[0] == 200
        waiting = client.send("/embed", large)
        assert client.ask("/embed", medium)[0] == 200
        assert client.choices("/embed", prompt="a")
        assert not select.select([waiting.sock], [], [], 0)[0]
        waiting.close()
        until(lambda: client.metric('requests_total{route="/embed",status="499"}') == 1)

        monkeypatch.setattr("logitpack.serving.requests._HELD_BODIES", 1)
        both = [client.send("/embed", large) for _ in range(2)]
        (refused, *_), _, _ = select.select([each.sock for each in both], [], [], 120)
        assert refused.recv(12) == b"HTTP/1.1 429"
        assert client.ask("/embed", json.dumps({"prompt": "a"}).ljust(2**15 - 1).encode())[0] == 200
        for each in both:
            each.close()


def test_stalled_uploads_leave_room_for_smaller_bodies(model, monkeypatch):
    monkeypatch.setattr("logitpack.serving.requests._HELD_BODIES", 1)
    with serve_thread(model, body_mib=1) as client:
        stalled = [client.connect() for _ in range(2)]
        for each in stalled:
            each.request("POST", "/embed", b" " * (2**20 - 9), {"Content-Length": str(2**20)})
        assert select.select([each.sock for each in stalled], [], [], 120)[0]
        assert client.ask("/embed", json.dumps({"prompt": "a"}).ljust(2**16).encode())[0] == 200
        for each in stalled:
            each.close()


def test_a_long_tokenisation_holds_up_nobody_and_ends_when_its_client_leaves(model, monkeypatch):
    def encode(tokenizer, text, real=Tokenizer.encode):
        if len(text) > 10**5:
            sizes.append(len(text))
            assert released.wait(120)
        return real(tokenizer, text)

    sizes, released = [], threading.Event()
    monkeypatch.setattr(Tokenizer, "encode", encode)
    with serve_thread(model) as client:
        slow = [client.send("/tokenize", {"prompt": "the cat " * 2**18}) for _ in range(8)]
        until(lambda: len(sizes) == 8)
        assert client.ask("/embed", json.dumps({"prompt": "a"}).ljust(2**21).encode())[0] == 200
        for each in slow:
            each.close()
        until(lambda: client.metric('requests_total{route="/tokenize",status="499"}') == 8)
        released.set()
    assert len(sizes) <= 2 * 8  # A chunk is found with the start of the next. Each text has 16.
