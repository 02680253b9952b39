"""What one badly behaved client costs the other clients of `logitpack serve`.

Well-behaved clients take turns to score a prompt and to generate eight tokens, with a pause between
requests. They run alone, and then beside a client that sends one kind of bad body again and again.
Every answer is compared with transformers'. That is on a copy of the model in which one token's
embedding is NaN, so that a prompt can ask for a NaN.
"""

import http.client
import json
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import transformers
import typer

from benchmarks.server import TOLERANCE, running_server

_NEW_TOKENS = 8
_MIB = 2**20


class _Question(NamedTuple):
    body: bytes
    logprobs: np.ndarray  # transformers' answer


def _post(url: str, path: str, body: bytes, patience: float = 600) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=patience)
    with closing(connection):
        connection.request("POST", path, body)
        response = connection.getresponse()
        return response.status, response.read()


@torch.no_grad()
def _question(model: Any, ids: list[int], generates: bool) -> _Question:
    body = {"prompt": ids, "logprobs": 0, "temperature": 0}
    body |= {"max_tokens": _NEW_TOKENS} if generates else {"max_tokens": 0, "echo": True}
    whole = list(ids)
    for _ in range(_NEW_TOKENS if generates else 0):
        whole.append(int(model(torch.tensor([whole])).logits[0, -1].argmax()))
        if whole[-1] == model.config.eos_token_id:
            break
    rows = model(torch.tensor([whole[:-1]])).logits[0].log_softmax(-1)
    logprobs = rows[range(len(rows)), whole[1:]].numpy()
    return _Question(json.dumps(body).encode(), logprobs[len(ids) - 1 :] if generates else logprobs)


def _bad_bodies(vocab: int, poison: int) -> dict[str, tuple[str, dict[str, Any]]]:
    path, chat, short = "/v1/completions", "/v1/chat/completions", {"prompt": [5, 6, 7]}
    message = {"role": "user", "content": "a"}
    return {
        "`repetition_penalty` of 1e-320": (path, short | {"repetition_penalty": 1e-320}),
        "Short prompts that give NaN": (path, {"prompt": [5, poison, 7], "max_tokens": 1}),
        "`n` of 2,048, `max_tokens` of 1,000": (path, short | {"n": 2048, "max_tokens": 1000}),
        "`logit_bias` of 1 entry": (path, short | {"logit_bias": {5: 1}}),
        "`logit_bias` of 50,000 entries": (
            path,
            short | {"logit_bias": dict.fromkeys(range(min(vocab, 50_000)), 1)},
        ),
        "31 MiB of ids": (path, {"prompt": [5] * (31 * _MIB // 3)}),
        "31 MiB of messages": (chat, {"messages": [message] * (31 * _MIB // 34)}),
    }


def _latencies(
    url: str, questions: list[_Question], clients: int, pause: float, seconds: float
) -> list[float]:
    deadline = time.monotonic() + seconds

    def client(number: int) -> list[float]:
        rng, latencies = random.Random(number), []
        time.sleep(rng.uniform(0, pause))
        while (started := time.monotonic()) < deadline:
            question = rng.choice(questions)
            status, reply = _post(url, "/v1/completions", question.body)
            latencies.append(time.monotonic() - started)
            if status != 200:
                sys.exit(f"a well-behaved client got status {status}: {reply[:200]!r}")
            found = json.loads(reply)["choices"][0]["logprobs"]["token_logprobs"]
            found = [each for each in found if each is not None]
            is_whole = len(found) == len(question.logprobs)
            if not is_whole or not abs(question.logprobs - found).max() <= TOLERANCE:
                sys.exit(f"a well-behaved client got {found}, and not {question.logprobs}")
            time.sleep(rng.uniform(0, 2 * pause))
        return latencies

    with ThreadPoolExecutor(clients) as pool:
        return [each for own in pool.map(client, range(clients)) for each in own]


def _misbehave(url: str, path: str, body: bytes, seconds: float, outcomes: Counter[str]) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        try:
            outcomes[f"got {_post(url, path, body, left)[0]}"] += 1
        except TimeoutError:
            outcomes["left"] += 1


def main(
    model: Annotated[str, typer.Argument()] = "distilbert/distilgpt2",
    clients: Annotated[int, typer.Option(min=1)] = 50,
    pause: Annotated[float, typer.Option(help="A client's mean pause, in seconds.")] = 5.0,
    seconds: Annotated[float, typer.Option(help="For each kind of bad body.")] = 30.0,
    only: Annotated[str, typer.Option(help="Run the rows whose names hold this text.")] = "",
) -> None:
    """Measure the latency of well-behaved clients, on the torch back end in float32."""
    source = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    vocab, rng = source.config.vocab_size, np.random.default_rng(0)
    poison = vocab // 2
    head = source.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.clone())
    source.config.tie_word_embeddings = False
    source.get_input_embeddings().weight.data[poison] = torch.nan
    prompts = rng.integers(3, poison, (40, 24)).tolist()
    questions = [_question(source, ids, index % 2 == 1) for index, ids in enumerate(prompts)]

    with tempfile.TemporaryDirectory() as folder:
        source.save_pretrained(folder)
        # The questions repeat, so a prefix cache would answer them without a forward.
        flags = "--backend", "torch", "--dtype", "float32", "--prefix-cache", "0"
        print("| The other client sends | Answers | Median, ms | 95th percentile | Most | It |")
        print("|---|---|---|---|---|---|")
        for name, bad in {"Nothing": None, **_bad_bodies(vocab, poison)}.items():
            if only not in name:
                continue
            outcomes = Counter[str]()
            with running_server(folder, *flags, quiet=True) as url:
                threads = []
                if bad:
                    arguments = url, bad[0], json.dumps(bad[1]).encode(), seconds, outcomes
                    threads.append(threading.Thread(target=_misbehave, args=arguments))
                    threads[0].start()
                found = _latencies(url, questions, clients, pause, seconds)
                for thread in threads:
                    thread.join()
            figures = statistics.median(found), np.percentile(found, 95), max(found)
            cells = [name, len(found), *(f"{1000 * each:,.0f}" for each in figures)]
            cells.append(", ".join(f"{what} ({count})" for what, count in outcomes.items()))
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
