"""Puts the same requests to lm-eval's `hf` back end and to ours."""

import json
import shutil
from pathlib import Path
from unittest import mock

import lm_eval
import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.model import CacheHook
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from logitpack.integrations.lm_eval import LogitpackLM
from tests.jobs.support import run
from tests.support.models import tiny_checkpoint

FOLDER = Path(__file__).parent / "tasks"
TASKS = ["pets_choice", "pets_generation", "pets_rolling"]
WHOLE_TASKS = [
    pytest.mark.usefixtures("quick_harness"),
    pytest.mark.filterwarnings("ignore:.*lost the start"),
]
REFERENCE = {"dtype": "float32", "logits_cache": False, "device": "cpu", "batch_size": 1}


def both(folder, **arguments):
    return LogitpackLM(str(folder), **arguments), HFLM(str(folder), **arguments | REFERENCE)


def ask(lm, method, arguments):
    requests = [
        Instance(method, {}, each, 0, ("pets", index, 1)) for index, each in enumerate(arguments)
    ]
    return getattr(lm, method)(requests, disable_tqdm=True)


def assert_same(ours, theirs, tolerance=2e-4):
    """Answers of any method. A score is a sum, and float32 in `hf`."""
    assert len(ours) == len(theirs) > 0
    for own, other in zip(ours, theirs, strict=True):
        if isinstance(other, str):
            assert own == other
        elif isinstance(other, float):
            assert own == pytest.approx(other, abs=tolerance, rel=1e-6)
        else:
            assert own[0] == pytest.approx(other[0], abs=tolerance, rel=1e-6)
            assert own[1] is other[1]


def compare(pair, method, arguments):
    ours, theirs = (ask(lm, method, arguments) for lm in pair)
    assert_same(ours, theirs)
    return ours


def counts(lm):
    return {name: n for name, n in lm.get_model_info()["logitpack"]["requests"].items() if n}


def edited_llama(folder, filename, **changes):
    shutil.copytree(tiny_checkpoint("llama"), folder, dirs_exist_ok=True)
    path = folder / filename
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def answers(model, arguments=None, tasks=TASKS, **options):
    manager = TaskManager(include_path=FOLDER)
    results = lm_eval.simple_evaluate(
        model, arguments, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options
    )
    samples = [sample for task in tasks for sample in results["samples"][task]]
    return [answer for sample in samples for repeats in sample["resps"] for answer in repeats]


def evaluate(folder, *arguments):
    """The command's outcome, and its results if it saved any."""
    outcome = run("eval", *arguments, "--include_path", FOLDER, "--output_path", folder)
    saved = [json.loads(path.read_text()) for path in folder.rglob("results_*.json")]
    return outcome, saved[0] if saved else None


def logged(folder, *arguments):
    """The answers that the command gives, with a list of repeats for each request."""
    outcome, _ = evaluate(folder, *arguments, "--log_samples")
    assert outcome.error is None
    lines = [
        n for path in sorted(folder.rglob("samples_*")) for n in path.read_bytes().splitlines()
    ]
    return [repeats for line in lines for repeats in json.loads(line)["resps"]]


def interrupted_after_one_answer():
    store = CacheHook.add_partial

    def add_partial(hook, *entry):
        store(hook, *entry)
        hook.dbdict.commit()
        raise KeyboardInterrupt

    return mock.patch.object(CacheHook, "add_partial", add_partial)
