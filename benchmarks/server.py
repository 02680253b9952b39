"""The throughput of `logitpack serve` under many clients, against the same work in process.

The clients send what lm-eval does. That protocol never says where a context ends, so the same work
is to score every position. In process, it is one call that sees all requests at once.
Both sides start each timed run with an empty prefix cache. No route empties it, so each run has a
new server, which first answers other prompts to warm up.
"""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Annotated
from urllib.request import ProxyHandler, Request, build_opener

import typer

import logitpack
from benchmarks.timing import Seconds, timed
from benchmarks.workloads.sources import find

TOLERANCE = 1e-3  # per token, in float32
_open = build_opener(ProxyHandler({})).open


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


def _ask(url: str, prompts: list[list[int]]) -> list[list[float]]:
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    with _open(Request(f"{url}/v1/completions", json.dumps(body).encode())) as reply:
        return [each["logprobs"]["token_logprobs"][1:-1] for each in json.load(reply)["choices"]]


def _total(url: str, name: str) -> float:
    with _open(f"{url}/metrics") as reply:
        (value,) = re.findall(rf"\nlogitpack_{name}_total (\S+)", reply.read().decode())
    return float(value)


def main(
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-135M",
    workload: Annotated[str, typer.Option(help="A shape, file or task.")] = "like_hellaswag",
    limit: Annotated[int, typer.Option(min=1, help="Questions or rows.")] = 40,
    clients: Annotated[int, typer.Option(min=1)] = 32,
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts in a request.")] = 1,
    longest_first: Annotated[bool, typer.Option(help="Send them in lm-eval's order.")] = False,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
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
    with (
        logitpack.load(model, backend="torch", dtype="float32") as local,
        ThreadPoolExecutor(clients) as pool,
    ):
        encoded = local.tokenizer(["".join(pair) for pair in pairs]).input_ids
        prompts = [ids[-local.max_length :] for ids in encoded]
        if longest_first:
            prompts.sort(key=lambda ids: (-len(ids), ids))
        bodies = [prompts[at : at + batch_size] for at in range(0, len(prompts), batch_size)]
        # These start with tokens that start no prompt, so what they leave in the cache is useless.
        unused = (token for token in range(local.vocab_size) if all(token != p[0] for p in prompts))
        others = [[next(unused), *ids[1:]] for ids in prompts[:16]]

        def in_process(given: list[list[int]]) -> list[logitpack.Score]:
            return local.score([(ids[:1], ids[1:]) for ids in given], top_logprobs=1)

        def served(url: str) -> list[list[float]]:
            return [each for reply in pool.map(partial(_ask, url), bodies) for each in reply]

        in_process(others)
        rounds, computed, forwards = [], [0.0, 0.0], [0.0, 0.0]
        for _ in range(repeats):
            local.reset_prefix_cache()
            before = local.stats
            ours = timed(partial(in_process, prompts))
            computed[0] += local.stats.tokens_computed - before.tokens_computed
            forwards[0] += local.stats.forwards - before.forwards
            with running_server(model, "--backend", "torch", "--dtype", "float32") as url:
                _ask(url, others)
                warm = _total(url, "tokens_computed"), _total(url, "forwards")
                rounds.append((ours, timed(partial(served, url))))
                computed[1] += _total(url, "tokens_computed") - warm[0]
                forwards[1] += _total(url, "forwards") - warm[1]

    error = max(
        abs(score.token_logprobs - answer).max()
        for (_, scores), (_, answers) in rounds
        for score, answer in zip(scores, answers, strict=True)
    )
    if not error <= TOLERANCE:
        sys.exit(f"the server's log-probabilities are up to {error:.2g} off those in process")
    times = [Seconds.of([seconds for seconds, _ in side]) for side in zip(*rounds, strict=True)]
    print(f"{model}, {workload}: {len(prompts)} prompts, {sum(map(len, prompts)):,} tokens")
    sides = zip(("in process", "server"), times, computed, forwards, strict=True)
    for name, seconds, tokens, count in sides:
        runs = ", ".join(f"{each:.2f}" for each in seconds.runs)
        print(
            f"{name:<10} {seconds.median:6.2f} s ({runs}); "
            f"{tokens / repeats:,.0f} tokens computed in {count / repeats:.0f} forwards"
        )
    print(
        f"With {clients} clients the server has {times[0].median / times[1].median:.0%} of the "
        f"throughput. The answers differ by at most {error:.1e}."
    )


if __name__ == "__main__":
    typer.run(main)
