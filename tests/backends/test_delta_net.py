"""Gated DeltaNet on every shape of batch that `Keys` can describe, and on long sequences."""

import numpy as np
import pytest
import torch

import logitpack
from logitpack.arrays import NO_ROW
from logitpack.backends.choice import start
from logitpack.backends.hardware import INF2, Hardware
from logitpack.backends.interface import Batch, Bucket, Fold, Keys, LocalKeys
from logitpack.backends.sizing import size
from logitpack.backends.torch.kernels import find_kernels, instruction_sets
from logitpack.checkpoints.checkpoint import Checkpoint
from logitpack.checkpoints.files import LazyTensor
from logitpack.families import describe
from logitpack.options import LoadOptions
from tests.support.configs import tiny_settings
from tests.support.models import reference_logits, reference_logprobs, tiny_model
from tests.support.requests import random_ids

FAMILY = "qwen3_5_text"
TOKENS, CACHED = 150, 340  # Neither is a whole number of any path's blocks.
# The values fill a panel of the C kernel and part of a vector.
SETTINGS = {"max_position_embeddings": 8192, "linear_key_head_dim": 20, "linear_value_head_dim": 70}
KERNELS = [*instruction_sets(), "off"]


@pytest.fixture(scope="module")
def reference():
    return tiny_model(FAMILY, **SETTINGS)


class Forest:
    """Runs any choice of a forest's tokens on a back end, and takes the rest from the cache.

    A token is named by its path from the root.
    """

    def __init__(self, backend, reference):
        self.backend, self.reference = backend, reference
        self.rows, self.free = {}, iter(np.random.default_rng(0).permutation(2000))
        self.states, self.free_states = {(): NO_ROW}, iter(range(20))

    def fold(self, path):
        """Later tokens start from the state after `path`."""
        start = self._last_state(path)
        rows = np.int32([self.rows[path[: n + 1]] for n in range(len(start), len(path))])
        self.states[path] = next(self.free_states)
        self.backend.fold(Fold(self.states[start], rows, self.states[path]))

    def _last_state(self, path):
        return max((each for each in self.states if path[: len(each)] == each), key=len)

    def run(self, new):
        """The slots follow `new`. A cached token is listed for each run of slots that see it."""
        own, cached = [], {}
        for slot, path in enumerate(new):
            for depth in range(1, len(path)):
                above = path[:depth]
                if above not in new[:slot]:
                    spans = cached.setdefault(above, [])
                    if not spans or spans[-1][2] != slot:
                        spans.append([self.rows[above], slot, slot, depth - 1])
                    spans[-1][2] += 1
            end = slot + sum(other[: len(path)] == path for other in new[slot:])
            own.append([next(self.free), slot, end, len(path) - 1])
        listed = sorted((key for spans in cached.values() for key in spans), key=lambda k: k[1::2])
        keys = [Keys(*np.array(each, np.int32).reshape(-1, 4).T.copy()) for each in (own, listed)]
        ids, slots = np.int32([path[-1] for path in new]), np.arange(len(new), dtype=np.int32)
        # The convolution reads the rows of a token's last three ancestors.
        starts = [self._last_state(path[:-4]) for path in new]
        states, lengths = np.int32([(self.states[each], len(each)) for each in starts]).T.copy()
        is_read = [key[3] >= lengths[key[1] : key[2]].min() for key in listed]
        local = LocalKeys(keys[0].rows, keys[1].where(np.bool_(is_read)), states, lengths)
        bucket = Bucket(TOKENS, CACHED)
        self.backend.forward(Batch("prefill", bucket, ids, *keys, Keys(), slots, local=local))
        self.rows |= {path: key[0] for path, key in zip(new, own, strict=True)}
        expected = {}
        for path in sorted(new, key=len, reverse=True):
            if path not in expected:
                logits = reference_logits(self.reference, path)
                expected |= {path[: n + 1]: row for n, row in enumerate(logits)}
        found = self.backend.logits(slots)
        np.testing.assert_allclose(found, [expected[path] for path in new], rtol=0, atol=1e-4)


def chain(prefix, count, seed):
    ids = tuple(random_ids(count, seed))
    return [prefix + ids[: n + 1] for n in range(count)]


@pytest.fixture(scope="module", params=[*KERNELS, "xla"])
def forest(request, reference, tmp_path_factory):
    family, is_xla = describe(tiny_settings(FAMILY, **SETTINGS)), request.param == "xla"
    options = {"max_length": CACHED, "buckets": [(TOKENS, CACHED)], "prefix_cache": 2000}
    options = LoadOptions(backend="xla" if is_xla else "torch", **options)
    config = size(family.architecture, options, True, Hardware.largest(INF2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOGITPACK_KERNELS", request.param)
        device = None if is_xla else torch.device("cpu")
        backend = start(config, device, tmp_path_factory.mktemp("cache"))
    tensors = {name: LazyTensor.of(weight) for name, weight in reference.state_dict().items()}
    model = config.model()
    backend.load(Checkpoint(family, model, tensors).weights(model.weights))
    yield Forest(backend, reference)
    backend.close()


def test_unrelated_trees_with_cached_prefixes(forest):
    first, second = chain((), 140, 1), chain((), 70, 2)
    forest.run(first)
    forest.run(second)
    branches = [chain(first[-1], 45, 3), chain(first[99], 40, 4), chain(first[0], 2, 5)]
    branches += [chain((), 5, 6), chain(second[-1], 50, 7), chain(second[1], 3, 8)]
    forest.run([path for branch in branches for path in branch])


def test_cached_tokens_between_new_ones(forest):
    trunk = chain((), 140, 9)
    forest.run(trunk)
    again = [trunk[n] for n in (0, 2, 3, 7, *range(20, 60), 130, 138)]
    forest.run([*again, *chain(trunk[-1], 50, 10), *chain(trunk[61], 30, 11)])
    forest.run(chain(trunk[-1], 3, 12))  # Its ancestors come from two forwards, by turns.


def test_a_row_listed_twice(forest):
    first, second = chain((), 60, 13), chain((), 30, 14)
    forest.run(first + second)
    branches = [chain(first[-1], 30, 15), chain(second[-1], 1, 16), chain(first[-1], 30, 17)]
    branches += [chain(second[2], 1, 18), chain(first[40], 1, 19)]
    forest.run([path for branch in branches for path in branch])


def test_more_nested_branches_than_the_kernel_has_states(forest):
    trunk = chain((), 145, 20)
    forest.run(trunk)
    branches = [chain(trunk[-1], 60, 21)]
    branches += [chain(trunk[n], 3 if n > 20 else 40, n) for n in range(133, 0, -16)]
    forest.run([path for branch in branches for path in branch])


def test_the_tokens_of_one_tree_start_from_different_states(forest):
    trunk, other = chain((), 290, 22), chain((), 40, 23)
    forest.run(trunk[:150])
    forest.run(trunk[150:])
    forest.run(other)
    for path in (trunk[279], trunk[19], trunk[99], other[30]):  # The first takes two launches.
        forest.fold(path)
    new = [trunk[50], *chain(trunk[-1], 40, 24), *chain(trunk[102], 30, 25)]
    new += [*chain(trunk[101], 30, 26), *chain(trunk[10], 3, 27), *chain(other[-1], 30, 28)]
    forest.run([*new, *chain((), 5, 29)])


@pytest.mark.parametrize(
    ("backend", "kernels"),
    [
        ("torch", ""),
        pytest.param("torch", "off", marks=pytest.mark.slow),
        pytest.param("xla", "", marks=pytest.mark.slow),
    ],
)
def test_8192_tokens_with_slow_and_fast_decay(backend, kernels, monkeypatch):
    monkeypatch.setenv("LOGITPACK_KERNELS", kernels)
    source = tiny_model(FAMILY, layer_types=["linear_attention"] * 2, max_position_embeddings=8192)
    source.set_attn_implementation("sdpa")
    for layer in source.model.layers:
        layer.linear_attn.A_log.data = torch.tensor([1e-5, 1e-3, 0.03, 0.5, 8, 100]).log()
    ids = random_ids(8192)
    branch = ids[:8000] + random_ids(100, 1)
    with logitpack.from_transformers(source, backend=backend, buckets=[512]) as model:
        [whole] = model.score([(ids[:1], ids[1:])])
        before = model.stats.tokens_computed
        [resumed] = model.score([(branch[:8000], branch[8000:])])
        [generated] = model.generate([ids[:8100]], max_new_tokens=3)
        assert before == 8191
        assert model.stats.tokens_computed - before <= 100 + 3
    for result in (whole, resumed, generated):
        expected = reference_logprobs(source, result.context_ids, result.token_ids)
        np.testing.assert_allclose(result.token_logprobs, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([[0, 2], [-1, 0], [2, 2], [0, 1], [0, 0], [0, 0]], "out of range"),
        ([[0, 1], [-1, 2], [2, 2], [0, 1], [0, 0], [0, 0]], "parent"),
        ([[0, 1], [-1, 0], [2, 2], [0, 5], [0, 0], [0, 0]], "parent"),
        ([[0, 1], [-1, 0], [2, 2], [4, 5], [0, 0], [4, 3]], "parent"),
        ([[0, 1], [-1, 0], [2, 2], [4, 5], [0, 1], [4, 4]], "out of range"),
        ([[0, 1], [-1, 0], [2, 2], [4, 5], [0, 0], [5, 5]], "too long"),
        ([[0], [-1], [2], [0], [0], [0]], "each token"),
    ],
)
def test_the_kernel_refuses_bad_keys(keys, message):
    if not (found := find_kernels()):
        pytest.skip("no kernels for this processor")
    shapes = [(2, 3), (4, 3), (2, 1), (2, 1), (2, 6), (1, 1), (2, 1, 1)]
    *inputs, store, states, outputs = (np.zeros(shape, np.float32) for shape in shapes)
    with pytest.raises(ValueError, match=message):
        found[1].delta_rule(*inputs, np.int32(keys), store, states, outputs, 1, 1, 1)
