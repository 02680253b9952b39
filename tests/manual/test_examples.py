"""Runs each page's `python` and `sh` blocks in order, as a reader would, with tiny models.

A block that cannot run here follows a line `<!-- not run: REASON -->`.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import openai
import pytest
import typer
from lm_eval.__main__ import cli_evaluate
from lm_eval.tasks import TaskManager

import logitpack
from logitpack.cli import build_app
from tests.integrations.lm_eval_support import FOLDER
from tests.jobs.support import run
from tests.manual.pages import PAGES, ROOT, blocks, example
from tests.serving.support import serve_command, serve_thread
from tests.support.models import tiny_checkpoint, tiny_encoder
from tests.support.pooled import classifier

ADDRESS = "http://127.0.0.1:8000"
OUTPUT_LANGUAGES = {"text", "json"}
# Only these go to a shell, so that a block that lacks its mark cannot install or start anything.
FILE_TOOLS = {"cat", "cp", "echo", "mkdir"}
# tests/integrations/test_ray.py runs this one, on the cluster that it starts.
RAY_EXAMPLE = example("docs/ray.md", "ray.init()")
TASKS = {"arc_easy": "choice", "hellaswag": "choice", "gsm8k": "generation"}
# A command runs over a line that ends in a backslash, and to the end of a here-document.
COMMAND = re.compile(r"^[^#\n](?:.*<<'EOF'\n(?:.*\n)*?EOF$|(?:.*\\\n)*.*)", re.MULTILINE)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def tiny_models():
    llama = tiny_checkpoint("llama", "bos", max_position_embeddings=2048)
    head = "ForSequenceClassification"
    return {
        "sentence-transformers/all-MiniLM-L6-v2": tiny_encoder("bert"),
        "cross-encoder/ms-marco-MiniLM-L6-v2": tiny_encoder("bert", head, num_labels=1),
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": tiny_encoder(
            "distilbert", head
        ),
        "distilbert/distilroberta-base": tiny_encoder("roberta", "ForMaskedLM"),
        "Qwen/Qwen3-Reranker-0.6B": llama,
        "HuggingFaceTB/SmolLM2-135M": llama,
        "HuggingFaceTB/SmolLM2-135M-Instruct": llama,
        "meta-llama/Meta-Llama-3-8B": llama,
        "openai-community/gpt2": tiny_checkpoint("gpt2", n_positions=1024),
        "my-reward-model": classifier(labels=("reward",))[1],
    }


@pytest.fixture
def _workplace(tmp_path, monkeypatch):
    """A folder with the examples, in which each hub id is the path of a tiny model."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for name, folder in tiny_models().items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOGITPACK_CACHE_DIR", str(tmp_path / "compile-cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    tasks = shutil.copytree(FOLDER, tmp_path / "tasks")
    for name, kind in TASKS.items():
        (tasks / f"{name}.yaml").write_text(f"include: {kind}.yaml\ntask: {name}\n")
    index = TaskManager.__init__

    def index_only_ours(manager, *_, **options):
        index(manager, **options | {"include_path": tasks, "include_defaults": False})

    monkeypatch.setattr(TaskManager, "__init__", index_only_ours)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # It is slow.


def split_command(command):
    """The variables and the arguments of a `logitpack` command, or None for any other."""
    found = re.fullmatch(r"((?:\w+=\S+ )*)logitpack (.*)", command, re.DOTALL)
    if found is None:
        return None
    variables = dict(each.split("=", 1) for each in shlex.split(found[1]))
    words = subprocess.check_output(["bash", "-c", rf"printf '%s\0' {found[2]}"], text=True)
    return variables, words.split("\0")[:-1]


def value_of(flag, arguments):
    return arguments[arguments.index(flag) + 1]


class Reader(ExitStack):
    """Follows one page. Its names and its server last until the end of the page."""

    def __init__(self):
        super().__init__()
        self.names, self.server = {}, None

    def follow(self, block):
        if block.language == "python":
            # The blank lines make a traceback give the page's own line numbers.
            code = "\n" * block.line + self.localised(block.code)
            exec(compile(code, ROOT / block.page, "exec"), self.names)
            for value in self.names.values():
                if isinstance(value, logitpack.Model | openai.OpenAI):
                    self.callback(value.close)
        else:
            for command in COMMAND.findall(block.code):
                self.run_command(self.localised(command))

    def localised(self, code):
        if ADDRESS not in code:
            return code
        assert self.server, "the page has started no server"
        return code.replace(ADDRESS, self.server.url)

    def run_command(self, command):
        program = command.split()[0]
        if parts := split_command(command):
            self.run_logitpack(*parts)
        elif program == "curl":
            _, url, _, body = shlex.split(command)
            assert self.server.ask(url.removeprefix(self.server.url), body)[0] == 200
        else:
            assert program in FILE_TOOLS, f"mark the block that has {command!r} as not run"
            subprocess.run(["bash", "-ec", command], check=True)

    def run_logitpack(self, variables, arguments):
        if arguments[0] == "serve":
            self.server, _ = self.enter_context(serve_command(*arguments[1:], **variables))
            return
        with mock.patch.dict(os.environ, variables):
            outcome = run(*arguments)
        assert outcome.error is None, outcome.notes
        if "-o" in arguments:
            output = Path(value_of("-o", arguments))
            assert list(output.iterdir()) if output.is_dir() else output.read_bytes()
        elif arguments[0] == "eval":
            # The table's title names the back end, so a fallback to `hf` would show.
            backend = value_of("--model", arguments) if "--model" in arguments else "logitpack"
            assert re.search(rf"^{backend} \(", outcome.out, re.MULTILINE)
            assert f"|{value_of('--tasks', arguments)}" in outcome.out
        elif arguments[0] != "cache":
            assert outcome.out


def runnable(page):
    return [
        block
        for block in blocks(page)
        if block.language in ("python", "sh") and not block.not_run and block.code != RAY_EXAMPLE
    ]


@pytest.mark.usefixtures("_workplace")
@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)])
def test_the_examples_run(page):
    with Reader() as reader:
        for block in runnable(page):
            reader.follow(block)


@pytest.mark.parametrize("page", PAGES)
def test_every_other_block_is_output_or_is_marked_and_parses(page):
    for block in blocks(page):
        where = f"{page}:{block.line}"
        if not block.not_run:
            assert block.language in {"python", "sh", *OUTPUT_LANGUAGES}, where
        elif block.language == "python":
            compile(block.code, where, "exec")
        elif block.language == "sh":
            subprocess.run(["bash", "-n", "-c", block.code], check=True)
            for _, arguments in filter(None, map(split_command, COMMAND.findall(block.code))):
                parse(arguments)


@pytest.mark.usefixtures("_workplace")
def test_lm_evals_own_command_works_with_the_server(monkeypatch, capsys):
    commands = COMMAND.findall(example("docs/clients.md", "--model local-completions"))
    with logitpack.load("HuggingFaceTB/SmolLM2-135M") as model, serve_thread(model) as client:
        for command in commands:
            _, (_, *arguments) = split_command(command.replace(ADDRESS, client.url))
            monkeypatch.setattr(sys, "argv", ["lm_eval", *arguments])
            cli_evaluate()
            assert f"|{value_of('--tasks', arguments)}" in capsys.readouterr().out


def parse(arguments):
    """Check a command's flags and their values, without running it."""
    command = typer.main.get_command(build_app())
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context(command.name, arguments)


def test_a_misspelt_flag_does_not_parse():
    with pytest.raises(Exception, match="No such option"):
        parse(["cache", "prune", "--older-then", "30"])
