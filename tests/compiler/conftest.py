import json
import os

import pytest

from tests.standins import neuronx_cc


@pytest.fixture
def compiler_calls(tmp_path, monkeypatch):
    """Puts the stand-in compiler on PATH, and gives a function that lists its compilations."""
    log = tmp_path / "calls.jsonl"
    log.touch()
    monkeypatch.setenv("PATH", str(neuronx_cc.install(tmp_path / "bin").parent), prepend=os.pathsep)
    monkeypatch.setenv("STANDIN_CC_CALLS", str(log))
    monkeypatch.delenv("NEURON_CC_FLAGS", raising=False)
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]
