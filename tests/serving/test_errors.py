import json
import random

import pytest

from logitpack.serving import openai, replies, requests
from logitpack.text.tokenizer import Tokenizer
from tests.serving.support import SCORING, answer, serve_held, serve_thread
from tests.support.configs import LIMIT, VOCAB

MALFORMED = [
    (b"", "not JSON"),
    (b'{"prompt": "a"', "not JSON"),
    (b'{"prompt": "\xff"}', "not JSON"),
    (rb'{"prompt": "\ud83d"}', "not JSON"),
    (b"[" * 10_000, "not JSON"),
    (b'["a"]', "JSON object"),
    (b'{"prompt": "a", "temperature": NaN}', "temperature"),
    ({}, "prompt: Field required"),
    ({"prompt": []}, "prompt: give at least one prompt"),
    ({"prompt": 5}, "a string or a list of token ids"),
    ({"prompt": [1, "a"]}, "a string or a list of token ids"),
    ({"prompt": [[1.0]]}, "a string or a list of token ids"),
    ({"prompt": [[True]]}, "a string or a list of token ids"),
    ({"prompt": [[4], [VOCAB]]}, f"prompt 1: it has token id {VOCAB}"),
    ({"prompt": [-1]}, "token id -1"),
    ({"prompt": [2**80]}, "prompt 0"),
    ({"prompt": "a", "max_tokens": "4"}, "max_tokens"),
    ({"prompt": [4], "max_tokens": LIMIT}, "max_length"),
    ({"prompt": "a", "top_p": 1.5}, "top_p"),
    ({"prompt": "a", "n": 0}, "n: "),
    ({"prompt": "a", "stop": [3]}, "stop"),
    ({"prompt": "a", "min_p": 2}, "min_p"),
    ({"prompt": "a", "presence_penalty": 3}, "presence_penalty"),
    ({"prompt": "a", "logit_bias": {"the": 1}}, "logit_bias"),
    ({"prompt": "a", "logit_bias": {str(VOCAB): 1}}, "logit_bias: this model's ids are 0 to"),
    ({"prompt": "a", "stop_token_ids": [-1]}, "stop_token_ids"),
    ({"prompt": "a", "typical_p": 0.1}, "typical_p: this server has no such option"),
    ({"prompt": "a", "suffix": "b"}, "option; leave it out"),
    ({"promt": "a"}, "promt: this server has no such option"),
]


@pytest.mark.parametrize(("body", "said"), MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_request_gets_400_in_its_protocol_s_form(server, body, said):
    status, reply = server.ask("/v1/completions", body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert said in reply["error"]["message"]
    status, reply = server.ask("/completions", body)
    assert status == 400
    assert said in reply["message"]


@pytest.mark.parametrize(
    ("name", "neutral", "lacking"),
    [
        ("suffix", None, "end"),
        ("best_of", 1, 2),
        ("num_beams", 1, 4),
        ("logprobs", 100, 101),
        ("prompt_logprobs", 100, 101),
        ("prompt_logprobs", 0, -1),
        ("truncate_prompt_tokens", -1, 0),
        ("truncate_prompt_tokens", 1, 10**6),
        ("logprob_token_ids", [], [5]),
        ("cache_salt", "a", ""),
        ("tools", [], [{"type": "function"}]),
        ("functions", [], [{"name": "f"}]),
        ("function_call", "none", "auto"),
        ("modalities", ["text"], ["text", "audio"]),
        ("response_format", {"type": "text"}, {"type": "json_object"}),
        ("min_tokens", 0, 1),
        ("ignore_eos", False, True),
        ("use_beam_search", False, True),
        ("bad_words", [], ["cat"]),
        ("allowed_token_ids", None, [5]),
        ("structured_outputs", None, {"choice": ["a"]}),
        ("prompt_embeds", None, "AAAA"),
    ],
)
def test_options_that_we_lack_are_refused_by_name(server, name, neutral, lacking):
    assert server.choices(prompt="a", max_tokens=1, **{name: neutral})
    status, reply = server.ask("/v1/completions", {"prompt": "a", name: lacking})
    assert (status, reply["error"]["param"]) == (400, name)


def test_no_mix_of_values_is_the_server_s_fault(server):
    rng = random.Random(0)
    numbers = [0, 1, 2, -1, 0.5, 1e-320, 1e308, 10**30]
    values = [None, True, *numbers, "", "a", [], [[]], [3], ["a"], {}]
    paths = ["/v1/completions"] * 6 + ["/completions", "/score_sequence", "/embed", "/tokenize"]
    names, statuses = list(openai.CompletionRequest.model_fields.keys() - {"stream"}), set()
    for _ in range(250):
        body = {"prompt": "the", "max_tokens": 2} | rng.choice([{}, SCORING])
        path = rng.choice(paths)
        if path != "/v1/completions":
            body = {"prompt": rng.choice(values)}
        body |= {name: rng.choice(values) for name in rng.sample(sorted(names), rng.randint(0, 2))}
        status, reply = server.ask(path, body)
        assert status in (200, 400, 413), (path, body, reply)
        statuses.add(status)
    assert {200, 400} <= statuses


def test_a_request_that_is_too_long_is_told_sizes_that_work(server):
    status, reply = server.ask("/v1/completions", {"prompt": [5] * (LIMIT - 2), "max_tokens": 9})
    assert status == 400
    assert "ask for 7 fewer" in reply["error"]["message"]
    assert f"--max-length {LIMIT + 7}" in reply["error"]["message"]
    [choice] = server.choices(prompt=[5] * (LIMIT - 2), max_tokens=9 - 7)
    assert not choice["truncated"]


def test_unknown_routes_and_ids(server):
    assert server.ask("/v1/responses", {})[0] == 404
    assert server.ask("/embed", method="GET") == (405, {"message": "this server has no GET /embed"})
    status, reply = server.ask("/completions", {"model": "any", "prompt": "a"})
    assert (status, "base_url with /v1" in reply["message"]) == (400, True)
    for tokens in ([-1], [2**80], [True], [1.0], [[5]], "a"):
        status, reply = server.ask("/detokenize", {"tokens": tokens})
        assert (status, "tokens" in reply["error"]["message"]) == (400, True)


def test_a_body_that_is_declared_too_large_is_refused_unread(server):
    connection = server.connect()
    connection.request("POST", "/v1/completions", b"", {"Content-Length": str((32 << 20) + 1)})
    status, reply = answer(connection)
    assert status == 413
    assert "--max-body-mib 33" in reply["error"]["message"]


def test_limits_answer_while_the_model_is_busy(model, monkeypatch):
    with serve_held(model, body_mib=1, prompts=4, queue=6) as (client, held):
        full = json.dumps({"prompt": [[5]] * 4}).ljust(1 << 20).encode()
        waiting = client.send("/embed", full)
        client.await_queue(5)
        assert client.ask("/embed", full + b" ")[0] == 413
        assert client.ask("/embed", iter([full, b" "]))[0] == 413  # in chunks, without a length
        assert client.ask("/embed", {"prompt": [[5]] * 5})[0] == 413
        assert client.ask("/v1/completions", {"prompt": [5], "n": 5})[0] == 413
        monkeypatch.setattr(replies, "MAX_REPLY_NUMBERS", 5)
        assert client.ask("/v1/completions", SCORING | {"prompt": [5, 6]})[0] == 413
        monkeypatch.undo()

        response = client.send("/v1/completions", {"prompt": [5], "n": 2}).getresponse()
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert json.load(response)["error"]["type"] == "rate_limit_error"
        assert client.ask("/health", method="GET") == (200, {"status": "ok"})

        held.release()
        assert answer(waiting)[0] == 200
        client.await_queue(0)
        assert len(client.choices(prompt=[5], n=4)) == 4


def test_a_stalled_upload_times_out(model, monkeypatch):
    monkeypatch.setattr(requests, "_UPLOAD_SECONDS", 0.05)
    with serve_thread(model) as client:
        connection = client.connect()
        connection.request("POST", "/embed", b"{", {"Content-Length": "100"})
        assert answer(connection)[0] == 408


def test_a_huge_prompt_is_refused_or_cut_without_being_tokenised(model, monkeypatch):
    def counting(self, texts, real=Tokenizer._encode_batch):
        sizes.extend(map(len, texts))
        return real(self, texts)

    sizes, text = [], "the cat sat " * 250_000
    monkeypatch.setattr(Tokenizer, "_encode_batch", counting)
    with serve_thread(model) as client:
        for path, body in [
            ("/v1/completions", {"prompt": text}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}),
            ("/v1/embeddings", {"input": text}),
        ]:
            status, reply = client.ask(path, body)
            assert status == 400
            assert "max_length" in reply["error"]["message"]
        for path in ("/completions", "/embed", "/score_sequence"):
            assert client.choices(path, prompt=text)[0]["truncated"]
    assert sum(sizes) < 50_000
