"""Every family goes through the same checks. A new one needs only its entry in FAMILIES."""

import pytest

import logitpack
from logitpack.families import MODEL_TYPES
from tests.families.checks import BUCKET, check_everything, check_logits
from tests.support.configs import FAMILIES, VARIANTS
from tests.support.models import reference_model, tiny_checkpoint

# The variants whose graphs or sharding differ from their family's. The rest differ only in numbers.
COMPILED_VARIANTS = ["llama-tied-biased", "olmo2-biased", "opt-350m", "t5-v1.1"]


def load(folder, backend, **options):
    return logitpack.load(folder, backend=backend, buckets=[BUCKET], max_length=64, **options)


def test_every_family_has_a_config():
    assert sorted(FAMILIES) == sorted(MODEL_TYPES)


# Degree 1 has one graph for all layers, and degree 2 one for each, which compiles sooner.
@pytest.mark.parametrize(
    ("backend", "options"),
    [("torch", {}), ("xla", {}), ("xla", {"tp_degree": 2, "layers_per_graph": 1})],
    ids=["torch", "xla-1", "xla-2"],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, backend, options):
    folder = tiny_checkpoint(family, None)
    with load(folder, backend, **options) as model:
        check_everything(model, reference_model(folder))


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
