"""Speeds are made up here, since timings would make the tests flaky. The models really run."""

import os

import pytest
from typer.testing import CliRunner

import logitpack
from logitpack.cli import build_app
from logitpack.loading import plan
from logitpack.tools import tune
from tests.backends.neuron import parity
from tests.backends.neuron.test_faults import PAIRS, Watch
from tests.standins.instance import on_standins
from tests.support.models import tiny_checkpoint


def run(checkpoint, *flags):
    command = ["tune", str(checkpoint), "--max-length=48", *flags]
    return CliRunner().invoke(build_app(), command, catch_exceptions=False).stdout


def test_the_fastest_settings_serve_later_loads_unless_the_user_sets_them(tmp_path, monkeypatch):
    def speed(name, options, workload):
        layout = plan(name, **options).layout
        return {512: 100, 1024: 102, 256: 150}[layout.widest] + 50 * (layout.layers_per_graph == 2)

    def layout(**options):
        options = {"backend": "xla", "max_length": 48, "cache_dir": tmp_path} | options
        found = plan(checkpoint, **options).layout
        return found.widest, found.layers_per_graph

    checkpoint = tiny_checkpoint("llama", num_hidden_layers=3)
    flags = "--backend=xla", f"--cache-dir={tmp_path}"
    monkeypatch.setattr(tune, "_measure", speed)
    assert run(checkpoint, *flags, "--minutes=0").count("skipped: no time left") == 3
    assert layout() == (512, None)

    report = run(checkpoint, *flags)
    assert "packs of 1024 tokens: 102 tokens/s, no faster" in report
    assert "packs of 256 tokens for scoring; 2 layers to a graph for scoring." in report
    assert layout() == (256, 2)
    assert (layout(buckets=[16]), layout(layers_per_graph=1)) == ((16, 2), (256, 1))
    assert layout(dtype="bfloat16") == (512, None)

    assert "layers" not in run(checkpoint, *flags, "--layers-per-graph=1")
    with pytest.raises(logitpack.InputError, match="nothing to tune"):
        run(checkpoint, "--backend=torch")


@pytest.mark.slow
def test_it_runs_on_xla(tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "_SCORED_TOKENS", 96)
    checkpoint = tiny_checkpoint("llama", num_hidden_layers=1)
    assert run(checkpoint, "--backend=xla", f"--cache-dir={tmp_path}").count("tokens/s") == 3
    with logitpack.load(checkpoint, backend="xla", max_length=48, cache_dir=tmp_path) as model:
        parity.check_scores(model, checkpoint, PAIRS)


@pytest.mark.slow
@on_standins()
def test_a_flag_that_gives_wrong_binaries_is_discarded_however_fast(tmp_path):
    watch = Watch(tmp_path, "wrong_mask", "--optlevel=2")
    checkpoint, speeds = tiny_checkpoint("llama", num_hidden_layers=1), iter(range(1, 99))
    tune._timed, tune._SCORED_TOKENS = lambda *_: 2.0 ** next(speeds), 48
    flags = "--dtype=float32", "--tp-degree=2", "--buckets=16", f"--cache-dir={watch.cache}"
    report = run(checkpoint, *flags, "--generate")
    assert report.count("with --optlevel=2: discarded: the binary of") == 2
    assert report.count("tokens/s, kept") == 2

    os.environ["LOGITPACK_NO_COMPILE"] = "1"
    tuning = plan(
        checkpoint, dtype="float32", tp_degree=2, max_length=48, cache_dir=watch.cache
    ).tuning
    assert [flag[:12] for flag in tuning.prefill_flags + tuning.decode_flags] == [
        "--tensorizer"
    ] * 2
    with watch.load(checkpoint) as model:
        parity.check_scores(model, checkpoint, PAIRS)
