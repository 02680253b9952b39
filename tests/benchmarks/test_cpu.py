from importlib.util import find_spec

import numpy as np
import pytest

from benchmarks.arithmetic import Tree
from benchmarks.contenders.ours import Ours as OursInARace
from benchmarks.contenders.remote import _run
from benchmarks.cpu.llama_cpp import LlamaCpp
from benchmarks.cpu.openvino import OpenVino
from benchmarks.cpu.ours import Ours
from benchmarks.cpu.runner import jobs
from benchmarks.workloads.workload import Workload
from tests.support.models import tiny_checkpoint


def test_no_job_shares_a_token():
    for job in jobs(512).values():
        assert len(Tree.of(job.windows).positions) == sum(len(each.ids) for each in job.windows)


def test_a_timed_run_finds_nothing_in_the_prefix_cache():
    checkpoint, job = str(tiny_checkpoint("llama")), jobs(8)["prefill"]
    runner, racer = Ours(checkpoint, {}), OursInARace(checkpoint, {}, False)
    for _ in range(2):
        runner.time(job, None)
        _run(racer, Workload("one", "loglikelihood", [("the cat sat on the", " mat")]), 1)
    assert runner._model.stats.tokens_cached == racer.stats().tokens_cached == 0


@pytest.mark.parametrize(
    ("package", "build", "name", "tolerance"),
    [
        ("openvino", OpenVino, "documents", 1e-4),
        ("llama_cpp", lambda checkpoint: LlamaCpp(checkpoint, "F32", 16), "prefill", 1e-2),
    ],
)
def test_a_peer_runs_the_same_model(package, build, name, tolerance):
    if not find_spec(package):
        pytest.skip(f"{package} is optional")
    checkpoint, job = str(tiny_checkpoint("llama")), jobs(16)[name]
    expected, peer = Ours(checkpoint, {}).run(job, None), build(checkpoint)
    for setting in peer.settings(job):
        np.testing.assert_allclose(peer.time(job, setting)[1], expected, atol=tolerance)


@pytest.mark.slow
def test_the_table(bench):
    flags = "--length", 16, "--repeats", 1, "--threads", 1, "--peers", "none"
    report, text = bench("cpu", "--model", tiny_checkpoint("llama"), *flags)
    decode = report["jobs"]["decode"]["results"]
    ratio = decode["bfloat16"]["tokens_per_second"] / decode["float32"]["tokens_per_second"]
    (line,) = (each for each in text.splitlines() if "decode in bfloat16" in each)
    assert f"{ratio:.2f}x" in line
    assert report["perplexity"]["int8"] == pytest.approx(report["perplexity"]["float32"], rel=0.05)
