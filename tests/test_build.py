"""The installed build has its C extensions, and scores with them.

cibuildwheel runs this file alone on each wheel, so it uses nothing else under tests/.
"""

import ctypes
import platform
from importlib.util import find_spec

import pytest
import torch
import transformers

import logitpack

has_kernels = (platform.system(), platform.machine()) == ("Linux", "x86_64")


def test_scores_use_the_best_kernels_for_this_processor(monkeypatch):
    monkeypatch.delenv("LOGITPACK_KERNELS", raising=False)
    capability = torch.backends.cpu.get_cpu_capability()
    is_vectorised = has_kernels and capability in ("AVX2", "AVX512")
    kernels = capability.lower() if is_vectorised else "PyTorch's"
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=301,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.15,
    )
    reference = transformers.LlamaForCausalLM(config).eval()
    ids = torch.randint(config.vocab_size, (40,))
    with torch.no_grad():
        expected = reference(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])

    with logitpack.from_transformers(reference, backend="torch", device="cpu") as model:
        [score] = model.score([(ids[:1].tolist(), ids[1:].tolist())])
        assert model.info["device"] == f"CPU, {kernels} kernels"
    assert list(score.token_logprobs) == pytest.approx(expected.flatten().tolist(), abs=1e-4)


@pytest.mark.skipif(not has_kernels, reason="the kernels are built on x86-64 Linux")
@pytest.mark.parametrize("instruction_set", ["avx2", "avx512"])
def test_the_kernels_are_built_and_share_pytorchs_openmp(instruction_set):
    spec = find_spec(f"logitpack.backends.torch._kernels_{instruction_set}")
    assert spec, "the build left the kernels out; they need GCC 10 or later, with OpenMP"
    ours, pytorchs = (
        ctypes.cast(ctypes.CDLL(path).GOMP_parallel, ctypes.c_void_p).value
        for path in (spec.origin, torch._C.__file__)
    )
    assert ours == pytorchs
