"""The throughput of `logitpack serve` under many clients, against the same work in process.

The clients send what lm-eval does. That protocol never says where a context ends, so the same work
is to score every position. In process, it is one call that sees all requests at once. Each
request also asks for one new token, which only the server computes, so it cannot reach 100%.

The two sides take turns, and each round gives one ratio. The first round is not timed. No route
empties the prefix cache, so each round changes the prompts' first tokens: they share as much with
each other as before, and nothing with earlier rounds.

The clients share the server's cores. So they write their bodies before the clock starts and parse
the replies after it stops, and each keeps its connection open. The CPU time that they still take is
measured. To set it aside, it is divided by the number of cores and taken off the server's time,
as if the server could have used all of them meanwhile. The ratio is given both ways.
"""

import http.client
import json
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import typer

import logitpack
from benchmarks.timing import timed
from benchmarks.workloads.sources import find

TOLERANCE = 1e-3  # per token, in float32
_LM_EVAL = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}

Prompts = list[list[int]]


class _Run(NamedTuple):
    seconds: float
    tokens_computed: float
    forwards: float
    logprobs: list[list[float]]
    client_seconds: float = 0  # This is CPU time.


class Replies(NamedTuple):
    seconds: float
    client_seconds: float  # This is CPU time.
    choices: list[dict[str, Any]]


@contextmanager
def running_server(*arguments: str, quiet: bool = False) -> Iterator[str]:
    command = [sys.executable, "-m", "logitpack", "serve", "--port", "0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            for line in process.stderr:
                if found := re.search(r"listening at (\S+)", line):
                    break
                sys.stderr.write(line)
            else:
                sys.exit("the server did not start")
            read = list if quiet else sys.stderr.writelines
            threading.Thread(target=read, args=[process.stderr]).start()
            yield found[1]
        finally:
            process.terminate()
            process.wait()


class Clients:
    """Each sends its next request as soon as it has a reply."""

    def __init__(self, url: str, count: int, cleanup: ExitStack) -> None:
        self._pool = cleanup.enter_context(ThreadPoolExecutor(count))
        self._idle = SimpleQueue[http.client.HTTPConnection]()
        for _ in range(count):
            connection = http.client.HTTPConnection(url.removeprefix("http://"))
            self._idle.put(cleanup.enter_context(closing(connection)))

    def complete(self, requests: list[dict[str, Any]]) -> Replies:
        bodies = [json.dumps(each).encode() for each in requests]
        post = partial(self.ask, "POST", "/v1/completions")
        started = time.process_time()
        seconds, replies = timed(lambda: list(self._pool.map(post, bodies)))
        client_seconds = time.process_time() - started
        choices = [each for reply in replies for each in json.loads(reply)["choices"]]
        return Replies(seconds, client_seconds, choices)

    def ask(self, method: str, path: str, body: bytes | None = None) -> bytes:
        connection = self._idle.get()
        try:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            reply = response.read()
        finally:
            self._idle.put(connection)
        if response.status != 200:
            sys.exit(f"the server answered with status {response.status}: {reply[:200]!r}")
        return reply

    def total(self, name: str) -> float:
        metrics = self.ask("GET", "/metrics").decode()
        (value,) = re.findall(rf"\nlogitpack_{name}_total (\S+)", metrics)
        return float(value)


def _served(clients: Clients, prompts: Prompts, batch_size: int) -> _Run:
    batches = (prompts[at : at + batch_size] for at in range(0, len(prompts), batch_size))
    tokens, forwards = clients.total("tokens_computed"), clients.total("forwards")
    replies = clients.complete([{"prompt": batch} | _LM_EVAL for batch in batches])
    return _Run(
        replies.seconds,
        clients.total("tokens_computed") - tokens,
        clients.total("forwards") - forwards,
        [each["logprobs"]["token_logprobs"][1:-1] for each in replies.choices],
        replies.client_seconds,
    )


def _in_process(model: logitpack.Model, prompts: Prompts) -> _Run:
    model.reset_prefix_cache()
    before, pairs = model.stats, [(ids[:1], ids[1:]) for ids in prompts]
    seconds, scores = timed(lambda: model.score(pairs, top_logprobs=1))
    return _Run(
        seconds,
        model.stats.tokens_computed - before.tokens_computed,
        model.stats.forwards - before.forwards,
        [each.token_logprobs.tolist() for each in scores],
    )


def variants(prompts: Prompts, count: int, vocab: int) -> Iterator[Prompts]:
    """The prompts `count` times, with first tokens that no other time has."""
    places = {token: place for place, token in enumerate({ids[0] for ids in prompts})}
    least = vocab // 2  # Lower ids include special tokens and lone bytes.
    if least + count * len(places) > vocab:
        sys.exit("the vocabulary is too small to keep the rounds apart; lower --repeats")
    for number in range(count):
        yield [[least + number * len(places) + places[ids[0]], *ids[1:]] for ids in prompts]


def with_range(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main(
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-135M",
    workload: Annotated[str, typer.Option(help="A shape, file or task.")] = "like_hellaswag",
    limit: Annotated[int, typer.Option(min=1, help="Questions or rows.")] = 40,
    clients: Annotated[int, typer.Option(min=1)] = 32,
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts in a request.")] = 1,
    longest_first: Annotated[bool, typer.Option(help="Send them in lm-eval's order.")] = False,
    repeats: Annotated[int, typer.Option(min=1)] = 7,
) -> None:
    """Time scoring over HTTP and in process, by turns, on the torch back end in float32."""
    pairs = [
        pair
        for each in find(workload, limit)
        if each.kind == "loglikelihood"
        for pair in each.requests
    ]
    if not pairs:
        sys.exit(f"{workload} has no pairs to score")
    with ExitStack() as cleanup:
        local = cleanup.enter_context(logitpack.load(model, backend="torch", dtype="float32"))
        encoded = local.tokenizer(["".join(pair) for pair in pairs]).input_ids
        prompts = [ids[-local.max_length :] for ids in encoded]
        if longest_first:
            prompts.sort(key=lambda ids: (-len(ids), ids))
        server = running_server(model, "--backend", "torch", "--dtype", "float32")
        remote = Clients(cleanup.enter_context(server), clients, cleanup)
        _, *rounds = [
            (_in_process(local, each), _served(remote, each, batch_size))
            for each in variants(prompts, repeats + 1, local.vocab_size)
        ]

    error = np.max(
        [
            abs(np.subtract(*answers)).max()
            for own, served in rounds
            for answers in zip(own.logprobs, served.logprobs, strict=True)
        ]
    )
    if not error <= TOLERANCE:
        sys.exit(f"the server's log-probabilities are up to {error:.2g} off those in process")
    print(f"{model}, {workload}: {len(prompts)} prompts, {sum(map(len, prompts)):,} tokens")
    for name, runs in zip(("in process", "server"), zip(*rounds, strict=True), strict=True):
        print(
            f"{name:<10} {with_range([each.seconds for each in runs], '.2f')} s; "
            f"{statistics.mean(each.tokens_computed for each in runs):,.0f} tokens computed in "
            f"{statistics.mean(each.forwards for each in runs):.0f} forwards"
        )
    cores = torch.get_num_threads()
    plain = [own.seconds / served.seconds for own, served in rounds]
    net = [own.seconds / (served.seconds - served.client_seconds / cores) for own, served in rounds]
    spent = with_range([served.client_seconds for _, served in rounds], ".3f")
    print(f"With {clients} clients the server has {with_range(plain, '.0%')} of the throughput.")
    print(f"With their {spent} s of CPU time set aside, it has {with_range(net, '.0%')}.")
    print(f"The answers differ by at most {error:.1e}.")


if __name__ == "__main__":
    typer.run(main)
