import json
import signal
import socket
from contextlib import ExitStack, closing

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from logitpack import Error
from logitpack.cli import build_app
from tests.serving.support import SCORING, Client, answer, serve_command, serve_thread, until


@pytest.fixture(scope="module")
def compiled(folder):
    """A server on a back end that compiles, with a key. The last test here ends it."""
    flags = ["--backend", "xla", "--buckets", 16, "--max-length", 32]
    with serve_command(folder, *flags, LOGITPACK_API_KEY="sesame") as (client, process):
        yield Client(client.port, {"Authorization": "Bearer sesame"}), process


@pytest.mark.parametrize("header", [None, "Bearer ", "Bearer sesam", "Basic sesame", "Bearer é"])
def test_all_but_health_needs_the_key(compiled, header):
    stranger = Client(compiled[0].port, header and {"Authorization": header})
    status, reply = stranger.ask("/v1/completions", {"prompt": "a"})
    assert (status, reply["error"]["type"]) == (401, "authentication_error")
    assert stranger.ask("/params")[1].keys() == {"message"}
    assert stranger.ask("/metrics", method="GET")[0] == 401
    assert stranger.ask("/health", method="GET")[0] == 200


def test_nothing_compiles_once_it_listens(compiled):
    client, _ = compiled
    before = client.metric("compilations_total")
    for count in (1, 5, 20):
        client.choices(prompt=["the cat"] * count, **SCORING | {"logprobs": count})
        client.choices(prompt="the cat", n=count, logprobs=count)
    client.choices("/embed", prompt="the cat")
    assert client.metric("compilations_total") == before > 0


def test_sigterm_finishes_work_in_flight_and_takes_no_more(compiled):
    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", client.port)) != 0

    client, process = compiled
    body = json.dumps(SCORING | {"prompt": "the cat"}).encode()
    uploading, idle = client.connect(), client.send("/health", method="GET")
    uploading.request(
        "POST", "/v1/completions", b"", client.headers | {"Content-Length": len(body)}
    )
    calls = client.metric("calls_total")
    running = client.send("/v1/completions", {"prompt": "the", "n": 16, "max_tokens": 24})
    until(lambda: client.metric("calls_total") > calls)
    process.send_signal(signal.SIGTERM)
    until(refuses)
    uploading.send(body)
    assert len(answer(running)[1]["choices"]) == 16
    assert answer(uploading)[0] == 200
    assert process.wait(60) == 0
    idle.close()


def test_shutdown_does_not_wait_for_a_client_that_does_not_read(model, monkeypatch):
    monkeypatch.setattr("logitpack.serving.app._UNREAD_SECONDS_AT_EXIT", 0.1)
    # The reply is far larger than the buffers of both sockets.
    body = json.dumps({"prompt": "the cat", "echo": True, "max_tokens": 0, "n": 2048})
    monkeypatch.setattr("logitpack.serving.replies.TokenText.echo", lambda *_: "a" * 10_000)
    with ExitStack() as connections, serve_thread(model) as client:  # Leaving stops the server.
        for content in (body, body.replace("{", '{"stream": true,')):
            connection = connections.enter_context(closing(client.send("/v1/completions", content)))
            assert connection.sock.recv(12) == b"HTTP/1.1 200"


def test_prometheus_parses_the_metrics(server):
    server.choices(prompt="the cat", **SCORING)
    server.ask("/made/up")
    families = {each.name: each for each in text_string_to_metric_families(server.metrics())}
    assert families["logitpack_forwards"].type == "counter"
    assert families["logitpack_forwards"].samples[0].value > 0
    assert families["logitpack_request_seconds"].type == "histogram"
    labels = [sample.labels for sample in families["logitpack_requests"].samples]
    assert {"route": "/v1/completions", "status": "200"} in labels
    assert {"route": "other", "status": "404"} in labels


def test_bad_flags_show_before_the_model_loads(server):
    for flags, said in [(["--port", server.port], "--port"), (["--api-key", ""], "--api-key")]:
        error = CliRunner().invoke(build_app(), ["serve", "/absent", *map(str, flags)]).exception
        assert isinstance(error, Error)
        assert said in str(error)
