"""A new process that gives one score, against one that only imports PyTorch.

A script is timed to its score and to its exit, and the commands to their exit. The one that all are
compared with is `python -c "import torch"`. They take turns, and each round gives one ratio.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.parts.first_score import PAIR
from benchmarks.race.agreement import TOLERANCES
from benchmarks.timing import Seconds, timed
from logitpack.backends.choice import choose
from logitpack.errors import Error

_TORCH = "import torch"


def measure(model: str, options: dict[str, Any], repeats: int, with_hf: bool) -> dict[str, Any]:
    """An untimed round compares the answers, and caches the files, the bytecode and the graphs."""
    ours = _first_score("logitpack", model, options)
    commands: dict[str, Callable[[], Any]] = {
        _TORCH: partial(_python, "-c", _TORCH),
        "logitpack --help": partial(_python, "-m", "logitpack", "--help"),
    }
    scripts = {"logitpack": options}
    if not options:  # The command is timed only with its defaults.
        commands["logitpack score"] = partial(_score_command, model)
        _score_command(model)
    absent = {}
    if with_hf:
        device = choose(options.get("backend", "auto"), options.get("device"))[1]
        like_ours = {"dtype": ours["dtype"], "device": str(device or "cpu")}
        try:
            theirs = _first_score("hf", model, like_ours)["logprob"]
        except Error as error:
            absent["hf"] = str(error)
        else:
            if not abs(ours["logprob"] - theirs) / ours["tokens"] <= TOLERANCES[ours["dtype"]]:
                raise Error(f"no times, because hf scored {theirs} and we {ours['logprob']}")
            scripts["hf"] = like_ours

    def one_round() -> dict[str, float]:
        seconds = {name: timed(command)[0] for name, command in commands.items()}
        for name, own in scripts.items():
            start = time.time()
            seconds[f"first score, {name}"] = _first_score(name, model, own)["at"] - start
            seconds[f"first score and exit, {name}"] = time.time() - start
        return seconds

    rounds = [one_round() for _ in range(repeats)]
    runs = {name: [each[name] for each in rounds] for name in rounds[0]}
    return {
        "model": model,
        "dtype": ours["dtype"],
        "seconds": {name: asdict(Seconds.of(each)) for name, each in runs.items()},
        "over_import_torch": {
            name: [each[name] / each[_TORCH] for each in rounds] for name in runs
        },
        "absent": absent,
    }


def _first_score(name: str, model: str, options: dict[str, Any]) -> Any:
    script = Path(__file__).with_name("first_score.py")
    output = _python("-P", str(script), name, model, json.dumps(options, default=str))
    return json.loads(output.splitlines()[-1])


def _score_command(model: str) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        print(json.dumps({"context": PAIR[0], "continuation": PAIR[1]}), file=file, flush=True)
        _python("-m", "logitpack", "score", model, file.name)


def _python(*arguments: str) -> str:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise Error((done.stderr.splitlines() or [f"Python ended with {done.returncode}"])[-1])
    return done.stdout
