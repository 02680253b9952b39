import sys
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.commands.encoders import _packages
from benchmarks.cpu.runner import Outcome
from benchmarks.encoders.contenders import Setting
from benchmarks.encoders.measure import _Sweep
from benchmarks.processes import fresh_process
from logitpack import InputError
from tests.support.models import tiny_encoder


def test_the_sweep_finds_the_fastest_setting_that_agrees():
    by_size, by_graph = {1: 5, 2: 6, 4: 3, 8: 4, 16: 4, 32: 1}, {"plain": 1, "O2": 0.9, "O3": 0.5}

    def call(method, inputs, setting):
        values = np.full(1, 0.002 if setting.graph == "O3" else 0)
        return Outcome(by_size[setting.batch_size] * by_graph[setting.graph], values=values)

    sweep = _Sweep(SimpleNamespace(call=call), ["text"], np.zeros(1))
    assert sweep.search(list(by_graph), list(by_size)) == Setting(4, "O2")
    assert [trial["batch_size"] for trial in sweep.trials()] == [1, 2, 4, 8, 16, 4, 4]


def test_a_process_sees_only_the_packages_of_its_environment(tmp_path):
    with pytest.raises(InputError, match="venv"):
        _packages(tmp_path)
    packages = tmp_path / "lib/python{}.{}/site-packages".format(*sys.version_info)
    packages.mkdir(parents=True)
    (packages / "scipy.py").write_text("raise KeyError('its own')")
    with fresh_process(_packages(tmp_path)) as process:
        load = partial(process.submit, import_module)
        assert isinstance(load("scipy").exception(), KeyError)
        assert isinstance(load("transformers").exception(), ModuleNotFoundError)


@pytest.mark.slow
def test_the_table_against_sentence_transformers(bench, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    library.SentenceTransformer(str(tiny_encoder("bert"))).save(str(tmp_path / "embedder"))
    reranker = tiny_encoder("bert", "ForSequenceClassification")
    text = tmp_path / "text.md"
    text.write_text("# the cat\nthe cat sat on the mat\nhello\n" + "the dog ran " * 200)
    flags = "--beside torch --batch-sizes 1,2 --repeats 1 --threads 1"
    models = "--embedder", tmp_path / "embedder", "--reranker", reranker
    report, table = bench("encoders", text, *models, *flags.split())
    assert list(report["jobs"]) == ["embed", "rerank"]
    for job in report["jobs"].values():
        ours, peer = (row["inputs_per_second"]["median"] for row in job["rows"])
        assert job["inputs"] == 3
        assert job["rows"][1]["gap"] < 1e-4
        assert f"{ours / peer:.2f}x" in table
