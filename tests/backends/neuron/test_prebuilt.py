"""A cache built on one host runs on another that has no compiler, and perhaps another torch."""

import os
import subprocess
import sys

import pytest

import logitpack
from logitpack_compiler.neuronx_cc import NeuronxCc
from tests.backends.neuron import parity
from tests.standins.instance import call, environment
from tests.support.configs import VOCAB
from tests.support.models import tiny_checkpoint

BUILD_HOST_PYTHON = os.environ.get("LOGITPACK_TEST_OTHER_PYTHON")


def run_without_a_compiler(folder, cache_dir):
    assert NeuronxCc().version is None
    options = {"dtype": "float32", "max_length": 48, "buckets": [16], "cache_dir": cache_dir}
    model = logitpack.load(folder, backend="neuron", tp_degree=2, **options)
    pairs = parity.branching_pairs(VOCAB, 48)
    parity.check_scores(model, folder, pairs)
    if not model.is_encoder_decoder:
        parity.check_logits(model, folder, pairs[-1][0])
    parity.check_greedy_generation(model, folder, [context for context, _ in pairs[:4]])
    return model.stats.compilations


@pytest.mark.skipif(not BUILD_HOST_PYTHON, reason="run by .ci/floor")
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_cache_built_under_another_torch_is_used(family, tmp_path):
    ask = ["-c", "from importlib.metadata import version; print(version('torch'))"]
    pythons = (BUILD_HOST_PYTHON, sys.executable)
    assert len({subprocess.check_output([python, *ask]) for python in pythons}) == 2

    folder = tiny_checkpoint(family)
    command = [BUILD_HOST_PYTHON, "-m", "logitpack", "compile", folder, "--target=inf2"]
    command += ["--generate", "--tp-degree=2", "--dtype=float32", "--max-length=48", "--buckets=16"]
    subprocess.run([*command, "--cache-dir", tmp_path], env=environment(cores=0), check=True)
    assert call(run_without_a_compiler, folder, tmp_path, PATH="") == 0
