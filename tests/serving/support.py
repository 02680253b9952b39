"""Servers on loopback: the real command, or the same application on a thread."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import uvicorn

from logitpack.serving import Limits, Settings
from logitpack.serving.app import Access, Server, create_app
from tests.support.configs import VOCAB

SCORING = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}  # as lm-eval sends
ENDLESS = {"temperature": 0, "logit_bias": {"2": -100}}  # The EOS is never chosen.


def until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


class Client:
    def __init__(self, port, headers=None):
        self.port, self.url, self.headers = port, f"http://127.0.0.1:{port}", headers or {}

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send(self, path, body=None, method="POST"):
        """The connection, on which the reply is still to come."""
        connection = self.connect()
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, content, self.headers)
        return connection

    def ask(self, path, body=None, method="POST"):
        return answer(self.send(path, body, method))

    def choices(self, path="/v1/completions", **body):
        status, reply = self.ask(path, body)
        assert status == 200, reply
        return reply["choices"]

    def metrics(self):
        with closing(self.send("/metrics", method="GET")) as connection:
            return connection.getresponse().read().decode()

    def metric(self, name):
        found = re.search(rf"^logitpack_{re.escape(name)} (\S+)$", self.metrics(), re.MULTILINE)
        return float(found[1]) if found else 0

    def await_queue(self, prompts):
        until(lambda: self.metric("queued_prompts") == prompts)

    def await_tasks(self, count):
        until(lambda: self.metric("waiting_tasks") == count)


def answer(connection):
    """(status, body), which must be strict JSON."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    with closing(connection):
        response = connection.getresponse()
        return response.status, json.loads(response.read(), parse_constant=refuse)


@contextmanager
def serve_command(*arguments, **variables):
    """(client, process)"""
    command = [sys.executable, "-m", "logitpack", "serve", "--port", "0", *map(str, arguments)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log, env=os.environ | variables)

        def port():
            said = Path(log.name).read_text()
            assert process.poll() is None, said
            return re.search(r"listening at http://127\.0\.0\.1:(\d+)\n", said)

        try:
            yield Client(int(until(port)[1])), process
            assert "Traceback" not in Path(log.name).read_text(), Path(log.name).read_text()
        finally:
            process.kill()
            process.wait()


@contextmanager
def serve_thread(model, settings=None, **limits):
    app = create_app(model, Limits(**limits), settings or Settings(), Access())
    config = uvicorn.Config(app, log_config=None)
    server = Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or replies wait 40 ms
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield Client(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join(30)
            assert not thread.is_alive(), "the server did not stop"


class Steps:
    """Stands before the engine's steps, so that a test decides what arrives between them."""

    def __init__(self, step):
        self._step, self._permits, self._is_free = step, threading.Semaphore(0), False
        self.begun = self.allowed = 0

    def __call__(self):
        self.begun += 1
        assert self._is_free or self._permits.acquire(timeout=120)
        return self._step()

    def await_next(self):
        until(lambda: self.begun > self.allowed)

    def allow(self, count=1):
        """Return once these steps are done, and the engine waits to take another."""
        self.allowed += count
        self._permits.release(count)
        self.await_next()

    def release(self):
        self._is_free = True
        self._permits.release()


@contextmanager
def serve_stepwise(model, **limits):
    """(client, steps). The engine takes no step until the test allows it."""
    engine = model._client.engine
    model.reset_prefix_cache()
    steps = Steps(engine.step)
    with mock.patch.object(engine, "step", steps), serve_thread(model, **limits) as client:
        try:
            yield client, steps
        finally:
            steps.release()


@contextmanager
def serve_held(model, **limits):
    """(client, steps), with the step of one prompt of one token holding up the rest."""
    with serve_stepwise(model, **limits) as (client, steps):
        first = client.send("/embed", {"prompt": [VOCAB - 2]})
        steps.await_next()
        try:
            yield client, steps
        finally:
            steps.release()
            assert answer(first)[0] == 200


def next_event(response):
    line, blank = response.readline(), response.readline()
    assert (line[:6], blank) == (b"data: ", b"\n")
    return None if line == b"data: [DONE]\n" else json.loads(line[6:])


def openai_client(server):
    import openai

    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def assert_aborted(model, client, steps, path):
    """The one request to `path`, whose client has left, ends within a forward."""
    client.await_queue(0)
    before = model.stats.forwards
    steps.release()
    until(lambda: not model._client.engine.has_requests)
    assert model.stats.forwards - before <= 1
    assert client.metric(f'requests_total{{route="{path}",status="499"}}') == 1
