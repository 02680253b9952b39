import tomllib
from pathlib import Path

from typer.testing import CliRunner

from logitpack.cli import build_app


def test_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    result = CliRunner().invoke(build_app(), ["--version"])
    assert (result.exit_code, result.output) == (0, f"logitpack {project['version']}\n")
