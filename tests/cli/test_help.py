import subprocess
import sys
import tomllib
from pathlib import Path

import typer
from typer.testing import CliRunner

from logitpack.cli import build_app


def test_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    result = CliRunner().invoke(build_app(), ["--version"])
    assert (result.exit_code, result.output) == (0, f"logitpack {project['version']}\n")


def test_help_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "logitpack", "score", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "pyarrow", "jax"}


def test_every_flag_has_help():
    commands = typer.main.get_command(build_app()).commands
    for command in [*commands.values(), *commands["cache"].commands.values()]:
        assert [each.name for each in command.params if not each.help] == []
