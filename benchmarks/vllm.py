"""`logitpack serve` against vLLM's CPU build, on the same requests for `prompt_logprobs`.

Give it the path of a `vllm` program, which can be in an environment of its own. vLLM inherits this
process's variables, so set LD_PRELOAD as its manual advises. Both servers get all of our cores.
vLLM's scheduler polls beside its worker, so on few cores also try them in one process: set
VLLM_ENABLE_V1_MULTIPROCESSING=0, and OMP_NUM_THREADS to the number of cores.

There are two cases: prompts with a shared start, sent one at a time, and prompts that share
nothing, sent by several clients. The servers take turns, and each round gives one ratio. Every
round has new first tokens, so it shares nothing with earlier ones and pays for the start once.
"""

import json
import os
import shlex
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import psutil
import transformers
import typer

from benchmarks.server import TOLERANCE, Clients, Prompts, running_server, variants, with_range
from benchmarks.workloads.generated import WORDS

_REQUEST = {"prompt_logprobs": 1, "max_tokens": 1, "temperature": 0}
_ENDING = 24  # This many tokens follow a shared start.
_IDLE_SHARE = 0.05  # A server that takes less of a core than this is idle.


class _Case(NamedTuple):
    name: str
    prompts: Prompts
    clients: int


class _Turn(NamedTuple):
    seconds: float
    logprobs: np.ndarray  # These are of the prompts' own tokens, end to end.
    ranks: np.ndarray


@contextmanager
def _running_vllm(program: Path, *arguments: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = unused.getsockname()
    cores = sorted(os.sched_getaffinity(0))
    defaults = {
        # Left alone, vLLM keeps one core from its threads.
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        "VLLM_CPU_KVCACHE_SPACE": "2",
    }
    private = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": address[0], "GLOO_SOCKET_IFNAME": "lo"}
    command = [str(program), "serve", *arguments, "--host", address[0], "--port", str(address[1])]
    variables = defaults | dict(os.environ) | private
    with subprocess.Popen(command, stdout=sys.stderr, env=variables) as process:
        try:
            while not _is_listening(address):
                if process.poll() is not None:
                    sys.exit(f"vLLM ended with status {process.returncode}; its log is above")
                time.sleep(0.5)
            yield f"http://{address[0]}:{address[1]}"
        finally:
            process.terminate()


def _is_listening(address: tuple[str, int]) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def _servers_cpu_seconds() -> float:
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system
    return total


def _wait_until_idle(interval: float = 0.5, tries: int = 60) -> None:
    """vLLM polls for a second after its last request, which would slow the other server."""
    for _ in range(tries):
        before = _servers_cpu_seconds()
        time.sleep(interval)
        if abs(_servers_cpu_seconds() - before) < _IDLE_SHARE * interval:
            return
    sys.exit("a server keeps computing without a request, so the other cannot be timed fairly")


def _own_tokens(prompts: Prompts, choices: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """The log-probability and the rank of every token but each prompt's first."""
    entries = [
        position[str(token)]
        for ids, choice in zip(prompts, choices, strict=True)
        for token, position in zip(ids[1:], choice["prompt_logprobs"][1:], strict=True)
    ]
    logprobs = np.array([each["logprob"] for each in entries])
    return logprobs, np.array([each["rank"] for each in entries])


def _take_turn(url: str, prompts: Prompts, clients: int) -> _Turn:
    _wait_until_idle()
    # The connections are new, because a server closes those that wait through the other's turn.
    with ExitStack() as cleanup:
        requests = [{"prompt": ids} | _REQUEST for ids in prompts]
        replies = Clients(url, clients, cleanup).complete(requests)
    return _Turn(replies.seconds, *_own_tokens(prompts, replies.choices))


def _race(urls: list[str], case: _Case, rounds: list[Prompts]) -> list[list[_Turn]]:
    """Each server's turns. The first round only warms up, and the order changes every round."""
    turns: dict[str, list[_Turn]] = {url: [] for url in urls}
    for url in urls:
        _take_turn(url, rounds[0][: case.clients + 1], case.clients)
    for number, prompts in enumerate(rounds[1:]):
        for url in reversed(urls) if number % 2 else urls:
            turns[url].append(_take_turn(url, prompts, case.clients))
    return list(turns.values())


def _report(case: _Case, ours: list[_Turn], theirs: list[_Turn], tolerance: float) -> str:
    rounds = list(zip(ours, theirs, strict=True))
    error = np.max([abs(own.logprobs - other.logprobs) for own, other in rounds])
    if not error <= tolerance:
        sys.exit(f"{case.name}: the servers' log-probabilities are up to {error:.2g} apart")
    tokens = sum(map(len, case.prompts))
    lines = [f"{case.name}: {len(case.prompts)} prompts, {tokens:,} tokens"]
    for name, turns in ("logitpack", ours), ("vLLM", theirs):
        seconds = [each.seconds for each in turns]
        rate = tokens / statistics.median(seconds)
        lines.append(f"{name:<10} {with_range(seconds, '.2f')} s; {rate:,.0f} tokens a second")
    ratios = [other.seconds / own.seconds for own, other in rounds]
    gaps = np.concatenate([abs(own.ranks - other.ranks) for own, other in rounds])
    lines.append(f"logitpack is {with_range(ratios, '.2f')} times as fast.")
    lines.append(
        f"Log-probabilities differ by at most {error:.1e}. "
        f"{np.mean(gaps == 0):.2%} of the ranks are equal, and the largest gap is {gaps.max()}."
    )
    return "\n".join(lines)


def _cases(words: list[int], start: int, shared: int, length: int, clients: int) -> list[_Case]:
    rng = np.random.default_rng(0)

    def draw(count: int) -> list[int]:
        return [words[index] for index in rng.integers(len(words), size=count)]

    common = draw(start)
    together = [common + draw(_ENDING) for _ in range(shared)]
    # `variants` replaces the first tokens, which only need to differ.
    apart = [[number, *draw(length - 1)] for number in range(4 * clients)]
    return [
        _Case(f"A shared start of {start:,} tokens, one request at a time", together, 1),
        _Case(f"Nothing shared, from {clients} clients", apart, clients),
    ]


def main(
    vllm: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="vLLM's program.")],
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-135M",
    start: Annotated[int, typer.Option(min=1, help="Tokens in the shared start.")] = 1000,
    shared: Annotated[int, typer.Option(min=1, help="Prompts that share it.")] = 10,
    length: Annotated[int, typer.Option(min=2, help="Tokens in an unshared prompt.")] = 128,
    clients: Annotated[int, typer.Option(min=1, help="Each sends four unshared prompts.")] = 8,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
    vllm_dtype: Annotated[str, typer.Option(help="Only float32 must agree with us.")] = "float32",
    vllm_flags: Annotated[str, typer.Option(help="More flags for `vllm serve`.")] = "",
) -> None:
    """Time both servers by turns. logitpack runs on the torch back end in float32."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    words = tokenizer(" " + " ".join(WORDS), add_special_tokens=False).input_ids
    cases = _cases(words, start, shared, length, clients)
    # The cases get their first tokens together, so that neither meets the other's in a cache.
    everything = [ids for case in cases for ids in case.prompts]
    fresh = list(variants(everything, repeats + 1, len(tokenizer)))
    rounds = [each[:shared] for each in fresh], [each[shared:] for each in fresh]
    tolerance = TOLERANCE if vllm_dtype == "float32" else np.inf

    with ExitStack() as cleanup:
        flags = ["--dtype", vllm_dtype, "--disable-log-stats", "--disable-uvicorn-access-log"]
        peer = _running_vllm(vllm.absolute(), model, *flags, *shlex.split(vllm_flags))
        theirs = cleanup.enter_context(peer)
        server = running_server(model, "--backend", "torch", "--dtype", "float32", quiet=True)
        ours = cleanup.enter_context(server)
        version = json.loads(Clients(theirs, 1, cleanup).ask("GET", "/version"))["version"]
        print(f"{model}, against vLLM {version} in {vllm_dtype}", flush=True)
        for case, prompts in zip(cases, rounds, strict=True):
            own, other = _race([ours, theirs], case, prompts)
            print(f"\n{_report(case, own, other, tolerance)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
