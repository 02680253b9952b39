"""The answer does not depend on the bucket, the degree or how layers are cut into graphs."""

import pytest

import logitpack
from logitpack.loading import plan
from logitpack_compiler import upkeep
from logitpack_compiler.store import Store
from tests.support.configs import LIMIT
from tests.support.models import tiny_checkpoint
from tests.support.requests import assert_match_reference, branching_pairs, random_ids
from tests.support.shapes import config_folder


def test_every_bucket_with_lengths_around_its_size():
    checkpoint = tiny_checkpoint("llama")
    with logitpack.load(checkpoint, backend="xla", buckets=[(4, 0), (8, 8), (16, 16)]) as model:
        assert model.info["buckets"] == [[4, 0], [8, 8], [16, 16], [16, LIMIT]]
        for rows in (1, 2, 5):
            for fed in (3, 4, 5, 7, 8, 9, 15, 16, 17, 33):
                sequences = [random_ids(fed + 1, seed) for seed in range(rows)]
                assert_match_reference(checkpoint, model.score([(s[:1], s[1:]) for s in sequences]))


@pytest.mark.parametrize(("heads", "kv_heads", "degree"), [(32, 8, 4), (9, 3, 2), (9, 3, 4)])
def test_grouped_heads_at_any_degree(heads, kv_heads, degree):
    sizes = {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": 2 * heads,
    }
    checkpoint = tiny_checkpoint("llama", num_hidden_layers=1, **sizes)
    with logitpack.load(checkpoint, backend="xla", tp_degree=degree, buckets=[32]) as model:
        assert_match_reference(checkpoint, model.score(branching_pairs(5)))


@pytest.mark.parametrize("family", ["mistral", "t5"])
def test_layers_per_graph(family):
    checkpoint = tiny_checkpoint(family, num_hidden_layers=3)
    with logitpack.load(checkpoint, backend="xla", buckets=[16], layers_per_graph=2) as model:
        assert_match_reference(checkpoint, model.score(branching_pairs(5)))
        assert_match_reference(checkpoint, model.generate([random_ids(20)], max_new_tokens=3))


@pytest.mark.parametrize("backend", ["torch", "xla"])
def test_a_window_counts_positions_and_not_slots(backend):
    checkpoint = tiny_checkpoint("mistral", num_hidden_layers=1, sliding_window=4)
    ids = [9, 9, *random_ids(10, least=10)]
    changed, first_branch = [8, *ids[1:]], [9, 9, *[5] * 7]
    with logitpack.load(checkpoint, backend=backend, dtype="float32", buckets=[32]) as model:
        before, after, _ = model.logits([ids, changed, first_branch])
    assert ((before - after).abs().amax(1) > 1e-4).tolist() == [True] * 4 + [False] * 8


def test_shards_are_padded_to_whole_tiles():
    """The last rank's share of the vocabulary and of the inner width ends in padding."""
    checkpoint = tiny_checkpoint(
        "llama", num_hidden_layers=1, vocab_size=481, intermediate_size=235
    )
    options = {"backend": "xla", "tp_degree": 2, "buckets": [32]}
    sharding = plan(checkpoint, **options).model().sharding
    assert (sharding.size("vocab"), sharding.size("inner")) == (256, 128)
    with logitpack.load(checkpoint, **options) as model:
        assert_match_reference(checkpoint, model.score([([480, 255], [256, 480, 3])]))


def test_equal_ranges_of_layers_share_a_binary(tmp_path):
    def compilations(depth):
        checkpoint, cache = tiny_checkpoint("llama", num_hidden_layers=depth), tmp_path / str(depth)
        with logitpack.load(
            checkpoint, backend="xla", buckets=[16], layers_per_graph=1, cache_dir=cache
        ) as model:
            (manifest,) = upkeep.manifests(Store(cache)).values()
            assert manifest.label == f"{checkpoint} (float32, tp_degree 1, max_length {LIMIT})"
            return model.stats.compilations

    assert compilations(4) == compilations(1)


def test_neuron_takes_the_least_degree_that_fits(tmp_path):
    config_folder(tmp_path)
    layout = plan(tmp_path, backend="neuron").layout
    assert (layout.tp_degree, layout.max_length, str(layout.dtype)) == (2, 8192, "torch.bfloat16")
    for degree, cause in [(1, "GiB a core"), (3, "cannot run")]:
        with pytest.raises(logitpack.InputError, match=f"{cause}.* 2, 4, 8, 12, 24"):
            plan(tmp_path, backend="neuron", tp_degree=degree)
