"""From a new process to the help text, and to a first score, imports included."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.race.agreement import TOLERANCES
from benchmarks.timing import Seconds, timed
from logitpack.backends.choice import choose
from logitpack.errors import Error

_HELP, _OURS, _HF = "logitpack --help", "first score, logitpack", "first score, hf"


def measure(model: str, options: dict[str, Any], repeats: int) -> dict[str, Any]:
    """An untimed round fills the page cache and the compile cache, and compares the answers."""
    device = choose(options.get("backend", "auto"), options.get("device"))[1]
    _, ours = _first_score("logitpack", model, options)
    like_ours = {"dtype": ours["dtype"], "device": str(device or "cpu")}
    trials: dict[str, Callable[[], float]] = {
        _HELP: lambda: timed(lambda: _python("-m", "logitpack", "--help"))[0],
        _OURS: lambda: _first_score("logitpack", model, options)[0],
    }
    absent = {}
    try:
        _, theirs = _first_score("hf", model, like_ours)
    except Error as error:
        absent["hf"] = str(error)
    else:
        gap = abs(ours["logprob"] - theirs["logprob"]) / ours["tokens"]
        if not gap <= TOLERANCES[ours["dtype"]]:
            raise Error(f"no times, because hf scored {theirs['logprob']} and we {ours['logprob']}")
        trials[_HF] = lambda: _first_score("hf", model, like_ours)[0]
    rounds = [{name: trial() for name, trial in trials.items()} for _ in range(repeats)]
    seconds = {name: asdict(Seconds.of([each[name] for each in rounds])) for name in trials}
    return {"model": model, "dtype": ours["dtype"], "seconds": seconds, "absent": absent}


def _first_score(name: str, model: str, options: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    script, start = Path(__file__).with_name("first_score.py"), time.time()
    output = _python("-P", str(script), name, model, json.dumps(options, default=str))
    answer = json.loads(output.splitlines()[-1])
    return answer["at"] - start, answer


def _python(*arguments: str) -> str:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise Error((done.stderr.splitlines() or [f"Python ended with {done.returncode}"])[-1])
    return done.stdout
