"""The C kernels are optional, so without these tests a build could lose them unnoticed."""

import sys
from pathlib import Path

import pytest

import logitpack
from logitpack.backends.torch.kernels import find_kernels
from tests.support.models import tiny_checkpoint

FLAGS = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else []
pytestmark = pytest.mark.skipif("avx2" not in FLAGS, reason="the kernels need Linux and AVX2")
NAMES = ("linear", "norm", "columns", "blocks", "store", "attend", "summarise")


@pytest.mark.parametrize(
    ("setting", "dtype", "chosen"),
    [
        ("", "auto", "avx512" if "avx512vl" in FLAGS else "avx2"),
        ("avx2", "float32", "avx2"),
        ("none", "float32", None),
        ("avx2", "bfloat16", "avx2"),
        ("", "float16", None),
    ],
)
def test_a_model_on_the_cpu_runs_the_best_kernels(monkeypatch, setting, dtype, chosen):
    monkeypatch.setenv("LOGITPACK_KERNELS", setting)
    called = set()
    for name in NAMES if (found := find_kernels()) else ():
        monkeypatch.setattr(found[1], name, noting(called, name, getattr(found[1], name)))
    model = logitpack.load(
        tiny_checkpoint("llama", None), backend="torch", device="cpu", dtype=dtype
    )
    model.score([([5, 6, 7], [8, 9])])
    assert called == set(NAMES if chosen else ())
    assert (chosen or "PyTorch") in model.info["device"]


def noting(called, name, kernel):
    def call(*arguments):
        called.add(name)
        return kernel(*arguments)

    return call
