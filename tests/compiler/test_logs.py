import logging
import shutil

import pytest

from logitpack_compiler.cache import CompileCache
from logitpack_compiler.lowering import lower
from logitpack_compiler.neuronx_cc import NeuronxCc, Report, abridged, report_of
from tests.compiler.graphs import layer
from tests.standins.neuronx_cc import write_log


def traffic(moved, percent, subgraph):
    shares = f"1% input load, 2% output write, {percent}% spill/reload"
    return f"DMA optimization Out bytes loaded or saved {moved}, {shares} [{subgraph}]\n"


@pytest.mark.usefixtures("compiler_calls")
def test_a_good_compile_is_reported_then_and_from_the_cache(tmp_path, caplog):
    def report(identity):
        cache = CompileCache(NeuronxCc(), tmp_path, identity)
        return cache.report(*cache.programs([layer()]))

    size = len(lower(layer()).code)
    with caplog.at_level(logging.INFO, "logitpack.compiler"):
        reports = [report(identity) for identity in ("model", "model", "found by its HLO")]
    assert reports == [Report(size * 1024, 0.25, size)] * 3
    figures = f"{size / 1024:.1f} MiB of device memory, spills are 25.0% of traffic, {size:,} instr"
    assert f"compiled layer (1 of 1): {figures}" in caplog.text
    shutil.rmtree(tmp_path / "v1" / "logs")
    assert report("model") is None


@pytest.mark.usefixtures("compiler_calls")
def test_a_compile_that_leaves_no_log_is_no_error(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", f"--logfile={tmp_path / 'elsewhere.txt'}")
    cache = CompileCache(NeuronxCc(), tmp_path, "model")
    assert cache.report(*cache.programs([layer()])) is None
    assert not cache.store.logs.exists()


@pytest.mark.parametrize(
    ("log", "report"),
    [
        ("Total estimated HBM usage is: 1.5GB", Report(3 * 2**29, None, None)),
        ("Total estimated HBM usage is: 80.000MB", Report(80 * 2**20, None, None)),
        ("Total estimated HBM usage is: 256.000B", Report(256, None, None)),
        (traffic(100, 0, "sg0000"), Report(None, 0, None)),
        (traffic(100, 50, "sg0000") + traffic(300, 0, "sg0001"), Report(None, 0.125, None)),
        (traffic(100, "5e-05", "sg0000"), Report(None, 5e-7, None)),
        (traffic(0, "-nan", "sg0000"), None),
        ("Total estimated HBM usage is: unknown\n\xff", None),
    ],
)
def test_each_figure_is_read_by_itself(log, report):
    assert report_of(log.encode("latin-1")) == pytest.approx(report)


def test_a_long_log_keeps_its_ends_and_its_figures(tmp_path):
    path, chatter = tmp_path / "log", "Running a pass\n" * 20_000
    path.write_text(f"the command\n{chatter}")
    write_log(path, 7)
    with path.open("a") as file:
        file.write(f"{chatter}{'x' * 10**6}\nthe end\n")
    kept = abridged(path)
    assert len(kept) < 10_000
    assert kept.startswith(b"the command\n")
    assert kept.endswith(b"the end\n")
    assert b"lines left out]" in kept
    assert report_of(kept) == Report(7 * 1024, 0.25, 7)
