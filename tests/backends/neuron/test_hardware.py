"""Tests for a real Inferentia2. Each claims cores in its own process, so run them serially."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import pytest

import logitpack
from logitpack.backends.devices.neuron import visible_cores
from tests.backends.neuron import parity

SMOLLM = "HuggingFaceTB/SmolLM2-135M"

pytestmark = pytest.mark.skipif(
    visible_cores() < 2,
    reason="needs an inf2 instance: the Neuron back ends have not yet run on hardware",
)


def check_smollm(backend, tp_degree):
    options = {"dtype": "float32", "max_length": 512, "buckets": [128]}
    with logitpack.load(SMOLLM, backend=backend, tp_degree=tp_degree, **options) as model:
        parity.check_scores(model, SMOLLM, parity.TEXT_PAIRS, 1e-3)
        parity.check_scores(model, SMOLLM, parity.branching_pairs(model.vocab_size, 512), 1e-3)
        parity.check_greedy_generation(model, SMOLLM, ["Until 1988, Germany was"], tolerance=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_selftest_passes(dtype, tmp_path):
    command = [sys.executable, "-m", "logitpack", "selftest", "--backend=neuron", "--dtype", dtype]
    command += ["--report", tmp_path / "report.json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.hub
@pytest.mark.parametrize(
    ("backend", "tp_degree"), [("neuron", 1), ("neuron", 2), ("torch-neuronx", 1)]
)
def test_a_real_checkpoint_matches_transformers(backend, tp_degree):
    if backend == "torch-neuronx" and not find_spec("torch_neuronx"):
        pytest.skip("needs torch-neuronx")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(check_smollm, backend, tp_degree).result()
