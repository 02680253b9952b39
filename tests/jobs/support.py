"""Rows, and ways to run the command line: in this process, or in one that may be killed."""

import csv
import functools
import io
import json
import logging
import multiprocessing
import os
import resource
import signal
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

import typer

from logitpack import cli

_SLOW_IMPORTS = [
    "logitpack.loading",
    "logitpack.jobs.run",
    "pandas",
    "pydantic.main",
    "pydantic.type_adapter",
    "rich.progress",
    "torch._dynamo",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt2.configuration_gpt2",
    "unittest.mock",
]

# Text that a careless reader would trim, convert or split.
PAIRS = [
    {"id": "007", "context": "the cat sat on", "continuation": " the mat"},
    {"id": "NA", "context": "the cat sat on", "continuation": " the dog "},
    {"id": "1e3", "context": '  she said "no", then; left', "continuation": "007"},
    {"id": "", "context": "one\n\ntwo\tthree", "continuation": "NA"},
    {"id": "null", "context": "", "continuation": " café 東京 🙂"},
]


def many_rows(count):
    return [
        {"id": number, "context": f"the cat {number // 3}", "continuation": f" sat {number}"}
        for number in range(count)
    ]


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def save(path, content):
    content = as_jsonl(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@dataclass
class Outcome:
    out: str
    notes: str
    error: str | None  # the message with which the command failed

    @property
    def rows(self):
        assert self.error is None
        return [json.loads(line) for line in self.out.splitlines()]


@functools.cache
def _command(build_app=cli.build_app):
    """Typer takes as long to read the commands' signatures as a tiny job takes to run."""
    return typer.main.get_command(build_app())


def run(*arguments, stdin=b""):
    out, notes = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    logger = logging.getLogger("logitpack")
    with (
        mock.patch.multiple(
            sys,
            argv=["logitpack", *map(str, arguments)],
            stdin=io.TextIOWrapper(io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin),
        ),
        mock.patch.multiple(logger, handlers=[], propagate=True),
        mock.patch.object(cli, "build_app", _command),
        mock.patch.object(warnings, "formatwarning"),
        redirect_stdout(out),
        redirect_stderr(notes),
    ):
        try:
            cli.main()
        except SystemExit as exit:
            error = str(exit.code) if exit.code else None
    return Outcome(out.buffer.getvalue().decode(), notes.getvalue(), error)


def run_apart(*arguments, kill_at=None, room=None):
    """Run in a new process, and return its exit status and error.

    It gets SIGKILL just before its `kill_at`-th sync, rename or removal of a file in the working
    folder, and can write no file beyond `room` bytes.
    """
    context = multiprocessing.get_context("forkserver")  # so that torch is imported only once
    context.set_forkserver_preload(_SLOW_IMPORTS)
    errors = context.SimpleQueue()
    process = context.Process(target=_run_doomed, args=(arguments, kill_at, room, errors))
    process.start()
    process.join()
    return process.exitcode, None if errors.empty() else errors.get()


def _run_doomed(arguments, kill_at, room, errors):
    steps = 0

    def step():
        nonlocal steps
        steps += 1
        if steps == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, details):
        if event in ("os.rename", "os.remove") and _is_here(details[0]):
            step()

    sync = os.fsync
    os.fsync = lambda descriptor: (step(), sync(descriptor))
    sys.addaudithook(audit)
    if room is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    errors.put(run(*arguments).error)


def _is_here(path):
    return os.path.exists(path) and os.path.abspath(path).startswith(os.getcwd() + os.sep)
