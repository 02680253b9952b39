"""The examples of docs/server.md, with a tiny model and our own tasks in place of theirs."""

import json
import re
import shlex
import subprocess
import sys
from functools import partialmethod
from pathlib import Path

import pytest
from lm_eval.__main__ import cli_evaluate
from lm_eval.tasks import TaskManager

from tests.jobs.support import run
from tests.serving.test_manifest import CLIENT_PYTHON
from tests.support.configs import LIMIT

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def examples(language, server):
    page = (ROOT / "docs" / "server.md").read_text().replace("http://127.0.0.1:8000", server.url)
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def commands(program, server):
    lines = "".join(examples("sh", server)).replace("\\\n", "").splitlines()
    return [shlex.split(line) for line in lines if line.startswith(program)]


def test_curl(server):
    ((_, url, _, body),) = commands("curl", server)
    assert server.ask(url.removeprefix(server.url), body)[1]["choices"][0]["text"]


def test_the_openai_client(server, capsys):
    names = {}
    for example in examples("python", server):
        if "Manifest" not in example:
            exec(example, names)
            assert capsys.readouterr().out
    names["client"].close()


@pytest.mark.skipif(not CLIENT_PYTHON, reason=".ci/manifest makes the client's environment")
def test_the_manifest_client(server):
    (example,) = (each for each in examples("python", server) if "Manifest" in each)
    assert subprocess.run([CLIENT_PYTHON, "-c", example], check=False).returncode == 0


@pytest.mark.parametrize(("index", "task"), [(0, "pets_choice"), (1, "pets_generation")])
@pytest.mark.parametrize("is_ours", [True, False], ids=["logitpack eval", "lm_eval"])
def test_lm_eval(server, folder, monkeypatch, tmp_path, index, task, is_ours):
    # Indexing its own tasks and listing packages would take most of the time.
    only_ours = partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", only_ours)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    words = commands("logitpack eval", server)[index][2:]
    words[words.index("--tasks") + 1] = task
    words[-1] = re.sub(r"HuggingFaceTB/[^,]*", str(folder), words[-1])
    words[-1] = words[-1].replace("2050", str(LIMIT + 2))
    more = ["--include_path", ROOT / "tests/integrations/tasks", "--output_path", tmp_path]
    if is_ours:
        run("eval", *words, *more)
    else:
        monkeypatch.setattr(sys, "argv", ["lm_eval", *words, *map(str, more)])
        cli_evaluate()
    (path,) = tmp_path.rglob("results*.json")
    assert json.loads(path.read_text())["n-samples"][task]["effective"] == 4
