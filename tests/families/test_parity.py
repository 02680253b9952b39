"""Every family goes through the same checks. A new one needs only its entry in FAMILIES."""

import pytest
import torch

import logitpack
from logitpack.families import MODEL_TYPES
from tests.families.checks import BUCKET, check_everything, check_logits, check_prefill
from tests.support.configs import ENCODERS, FAMILIES, VARIANTS
from tests.support.models import reference_model, tiny_checkpoint

PATHS = {
    "kernels": {"backend": "torch", "device": "cpu"},
    "no-kernels": {"backend": "torch", "device": "cpu"},
    "cuda": {"backend": "torch", "device": "cuda"},
    "xla-1": {"backend": "xla"},
    "xla-2": {"backend": "xla", "tp_degree": 2, "layers_per_graph": 1},
}
# Compiling is most of the cost, so the cases whose graphs hold nothing new are marked as slow.
AT_DEGREE_1 = {"llama", "t5", "mixtral", "gemma4_text", "qwen3_5_text"}
WRAPPERS = {"mistral3", "gemma4_unified_text", *(f for f in FAMILIES if f"{f}_text" in FAMILIES)}
# Each of these is put together from layers that another family or a variant compiles too.
ALIKE = {"codegen", "granite", "ministral", "olmo2", "qwen2", "qwen3", "qwen3_5_moe_text"}
# The variants whose graphs or sharding differ from their family's. The rest differ only in numbers.
COMPILED_VARIANTS = ["llama-tied-biased", "olmo2-biased", "opt-350m", "t5-v1.1"]


def load(folder, backend, **options):
    # A compiled decode step has 32 slots too, so it shares the graphs around the layers.
    size = BUCKET if backend == "torch" else 32
    return logitpack.load(
        folder, backend=backend, dtype="float32", buckets=[size], max_length=64, **options
    )


def test_every_family_has_a_config():
    assert sorted([*FAMILIES, *ENCODERS, "clip"]) == sorted(MODEL_TYPES)


def cases():
    for family in FAMILIES:
        for where in PATHS:
            is_slow = (where == "xla-1" and family not in AT_DEGREE_1) or (
                where == "xla-2" and family in WRAPPERS | ALIKE
            )
            yield pytest.param(family, where, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize(("family", "where"), list(cases()))
def test_family(family, where, monkeypatch):
    """One load serves all the checks, and transformers' outputs serve all of a family's paths."""
    if where == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if where == "no-kernels":
        monkeypatch.setenv("LOGITPACK_KERNELS", "none")
    folder = tiny_checkpoint(family, None)
    with load(folder, **PATHS[where]) as model:
        assert where != "no-kernels" or "PyTorch" in model.info["device"]
        # Every family decodes at degree 2. Two also do so with one graph for all their layers.
        decodes = where != "xla-1" or family in ("llama", "t5")
        check = check_everything if decodes else check_prefill
        check(model, reference_model(folder))


def test_keys_are_reused_within_a_graph_and_across_graphs():
    folder = tiny_checkpoint("gemma4_text", None)
    with load(folder, "xla", tp_degree=3, layers_per_graph=3) as model:
        check_logits(model, reference_model(folder))


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name):
    family, overrides = VARIANTS[name]
    folder = tiny_checkpoint(family, None, **overrides)
    with load(folder, "torch") as model:
        check_everything(model, reference_model(folder))
    if name in COMPILED_VARIANTS:
        with load(folder, "xla", tp_degree=2) as model:
            check_logits(model, reference_model(folder))
