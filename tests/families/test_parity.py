"""Every family goes through the same checks. A new one needs only its entry in FAMILIES."""

import pytest
import torch

import logitpack
from logitpack.families import MODEL_TYPES
from tests.families.checks import BUCKET, check_everything, check_logits, check_prefill
from tests.support.configs import FAMILIES, VARIANTS
from tests.support.models import reference_model, tiny_checkpoint

# The variants whose graphs or sharding differ from their family's. The rest differ only in numbers.
COMPILED_VARIANTS = ["llama-tied-biased", "olmo2-biased", "opt-350m", "t5-v1.1"]


def load(folder, backend, **options):
    # A compiled decode step has 32 slots too, so it shares the graphs around the layers.
    size = BUCKET if backend == "torch" else 32
    return logitpack.load(
        folder, backend=backend, dtype="float32", buckets=[size], max_length=64, **options
    )


def test_every_family_has_a_config():
    assert sorted([*FAMILIES, "clip"]) == sorted(MODEL_TYPES)


def cases():
    """XLA's compiles are too slow for CI to repeat where the graphs hold nothing new."""
    wrappers = {"mistral3", "gemma4_unified_text"} | {
        family for family in FAMILIES if f"{family}_text" in FAMILIES
    }
    # Each of these is put together from layers that another family or a variant compiles too.
    alike = {"codegen", "granite", "ministral", "olmo2", "qwen2", "qwen3", "qwen3_5_moe_text"}
    at_degree_1 = {"llama", "t5", "mixtral", "gemma4_text", "qwen3_5_text"}
    for family in FAMILIES:
        for where in ("kernels", "no-kernels", "cuda", "xla-1", "xla-2"):
            repeats = {"xla-1": family not in at_degree_1, "xla-2": family in wrappers | alike}
            yield pytest.param(
                family, where, marks=[pytest.mark.slow] if repeats.get(where) else []
            )


@pytest.mark.parametrize(("family", "where"), list(cases()))
def test_family(family, where, monkeypatch):
    """Compiling is most of the cost, and families of equal tiny architectures share that."""
    if where == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if where == "no-kernels":
        monkeypatch.setenv("LOGITPACK_KERNELS", "none")
    backend, options = {
        "cuda": ("torch", {"device": "cuda"}),
        "xla-1": ("xla", {}),
        "xla-2": ("xla", {"tp_degree": 2, "layers_per_graph": 1}),
    }.get(where, ("torch", {"device": "cpu"}))
    folder = tiny_checkpoint(family, None)
    with load(folder, backend, **options) as model:
        assert where != "no-kernels" or "PyTorch" in model.info["device"]
        # Degree 1 has one graph for all layers, and degree 2 covers the graphs that it would add.
        (check_prefill if where == "xla-1" else check_everything)(model, reference_model(folder))


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_generation_with_one_graph_for_all_layers(family):
    folder = tiny_checkpoint(family, None)
    with load(folder, "xla") as model:
        check_everything(model, reference_model(folder))


def test_keys_are_reused_within_a_graph_and_across_graphs():
    folder = tiny_checkpoint("gemma4_text", None)
    with load(folder, "xla", tp_degree=3, layers_per_graph=3) as model:
        check_logits(model, reference_model(folder))


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name):
    folder = tiny_checkpoint(VARIANTS[name][0], None, **VARIANTS[name][1])
    with load(folder, "torch") as model:
        check_everything(model, reference_model(folder))


@pytest.mark.parametrize("name", COMPILED_VARIANTS)
def test_variant_on_two_ranks(name):
    folder = tiny_checkpoint(VARIANTS[name][0], None, **VARIANTS[name][1])
    with load(folder, "xla", tp_degree=2) as model:
        check_logits(model, reference_model(folder))
