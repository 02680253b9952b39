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

import uvicorn

from logitpack.serving.app import create_app
from logitpack.serving.limits import Limits

SCORING = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}  # as lm-eval sends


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
def serve_thread(model, **limits):
    config = uvicorn.Config(create_app(model, Limits(**limits), None), log_config=None)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield Client(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join(30)


class Held:
    """A model whose calls wait for `release`, so that a test decides what arrives together."""

    def __init__(self, model):
        self._model, self._released = model, threading.Event()
        self.calls = []  # (method, number of prompts)

    def release(self):
        self._released.set()

    def __getattr__(self, name):
        found = getattr(self._model, name)
        if name not in ("score", "generate", "hidden_states"):
            return found

        def call(prompts, **options):
            self.calls.append((name, len(prompts)))
            assert self._released.wait(120)
            return found(prompts, **options)

        return call


@contextmanager
def serve_held(model, **limits):
    """(client, held model), with one prompt already holding up the rest."""
    held = Held(model)
    with serve_thread(held, **limits) as client:
        first = client.send("/embed", {"prompt": [5]})
        until(lambda: held.calls)
        held.calls.clear()
        try:
            yield client, held
        finally:
            held.release()
            assert answer(first)[0] == 200
