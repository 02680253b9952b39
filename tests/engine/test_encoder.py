"""How an encoder's packs are filled, and how its calls share the engine."""

import copy
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

import logitpack
from logitpack.arrays import NO_IDS
from logitpack.backends import buckets, key_blocks
from logitpack.backends.hardware import BACKENDS
from logitpack.engine.packing import InputQueue, distinct_inputs, work_of
from logitpack.engine.request import LAST_STATE, MEAN_STATE, Request
from logitpack.families import describe
from tests.families.checks import assert_close
from tests.standins.instance import on_standins
from tests.support.configs import LIMIT, VOCAB
from tests.support.models import reference_encoder, tiny_encoder

POISON = VOCAB - 1
BASE = describe({"model_type": "bert"}).architecture


def random_inputs(lengths, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(4, POISON, length, dtype=np.int32) for length in lengths]


def requests_of(inputs, call=1):
    return [
        Request(ids, NO_IDS, MEAN_STATE, len(ids), id=(call, n)) for n, ids in enumerate(inputs)
    ]


@torch.no_grad()
def states_of(source, inputs):
    return [source(torch.tensor([list(ids)])).last_hidden_state[0] for ids in inputs]


def check_means(model, source, inputs):
    expected = [states.mean(0) for states in states_of(source, inputs)]
    assert_close(model.embed(inputs, pooling="mean"), expected)


def packs_of(lengths):
    shapes = sum(buckets.encoder_buckets(BACKENDS["xla"], False, 512, buckets.ENCODER_PACK), ())
    queue = InputQueue([each] for each in requests_of(random_inputs(lengths)))
    while queue:
        holding = [each for each in shapes if each.segment >= queue.longest]
        yield queue.take(holding, partial(work_of, architecture=BASE))


@pytest.mark.parametrize("seed", range(8))
def test_every_input_lies_once_within_a_segment_and_few_slots_are_empty(seed):
    random = np.random.default_rng(seed)
    lengths = random.lognormal(2.5 + 0.4 * seed, 0.6, 3000).astype(int).clip(1, 512).tolist()
    packs, seen = list(packs_of(lengths)), Counter()
    for bucket, inputs, starts in packs:
        ends = [start + len(alike[0].prompt) for alike, start in zip(inputs, starts, strict=True)]
        assert starts[0] == 0
        assert all(np.less_equal(ends, [*starts[1:], bucket.tokens]))
        assert [s // bucket.segment for s in starts] == [(e - 1) // bucket.segment for e in ends]
        seen.update(alike[0].id for alike in inputs)
    assert seen == Counter((1, n) for n in range(len(lengths)))
    assert sum(lengths) > 0.98 * sum(pack.bucket.tokens for pack in packs)


@pytest.mark.parametrize(("length", "segment"), [(16, 128), (80, 256), (330, 1024), (512, 512)])
def test_the_segment_suits_the_lengths(length, segment):
    assert next(packs_of([length] * 200)).bucket == (2048, segment)


def test_inputs_are_equal_only_with_their_types_and_salt():
    ids, types = random_inputs([5, 5])
    others = [{}, {}, {"salt": 1}, {"token_type_ids": types % 2}, {"position": 2}]
    requests = [Request(ids.copy(), NO_IDS, LAST_STATE, **each) for each in others]
    assert list(map(len, distinct_inputs(requests))) == [3, 1, 1]


def engine_of(**options):
    return logitpack.load(tiny_encoder("bert"), buckets=[LIMIT], **options)._client.engine


def test_a_small_call_waits_for_at_most_one_other_pack():
    engine = engine_of()
    for call in (1, 2, 3):
        engine.submit(requests_of(random_inputs([40] * 50, call), call))
    turns = Counter()
    for call in range(4, 10):
        engine.submit(requests_of(random_inputs([3], call), call))
        done = Counter(output.id[0] for _ in range(2) for output in engine.step())
        assert done.pop(call) == 1
        turns += done
    assert turns == {1: 4, 2: 4, 3: 4}


def test_aborted_inputs_are_not_computed():
    engine, inputs = engine_of(), random_inputs([40] * 20)
    engine.submit(requests_of([*inputs, inputs[0]]))
    engine.submit(requests_of(inputs[1:2], call=2))
    engine.abort([(2, 0), *((1, n) for n in range(19))])
    assert {output.id for output in engine.step()} == {(1, 19), (1, 20)}
    assert (engine.has_requests, engine.stats.tokens_computed) == (False, 80)


def test_an_abort_does_not_sort_other_calls_again():
    engine = engine_of()
    for call in (1, 2):
        engine.submit(requests_of(random_inputs([40] * 100), call))
    first, _ = engine._queues
    engine.abort((2, n) for n in range(100))
    assert list(engine._queues) == [first]


@pytest.mark.parametrize("backend", ["torch", "xla"])
def test_a_nan_fails_only_its_own_request(backend):
    source = copy.deepcopy(reference_encoder(tiny_encoder("bert")))
    source.get_input_embeddings().weight.data[POISON] = torch.nan
    model = logitpack.from_transformers(source, backend=backend, buckets=[(2 * LIMIT, LIMIT)])
    engine, inputs = model._client.engine, random_inputs(range(3, 40))
    inputs[5][0] = inputs[30][-1] = POISON
    engine.submit(requests_of(inputs))
    outputs = {}
    while engine.has_requests:
        outputs |= {output.request: output for output in engine.step()}
    for n, states in enumerate(states_of(source, inputs)):
        if n in (5, 30):
            assert "NaN" in outputs[n].error
        else:
            assert_close(outputs[n].values.hidden_states[0, 0], states.mean(0))
    assert engine.stats.forwards < len(inputs)


def test_only_a_long_job_compiles_the_wide_buckets():
    folder = tiny_encoder("bert", num_hidden_layers=1)
    model, source = logitpack.load(folder, backend="xla"), reference_encoder(folder)
    compiled = model.stats.compilations
    check_means(model, source, random_inputs(range(1, 90)))
    assert model.stats.compilations == compiled
    before, inputs = model.stats, random_inputs([*range(10, 70)] * 8, seed=1)
    check_means(model, source, inputs)
    assert model.stats.forwards - before.forwards <= 12
    assert model.stats.tokens_padded - before.tokens_padded < 512


@pytest.mark.parametrize("backend", ["torch", "xla"])
@pytest.mark.parametrize("name", ["modernbert", "mpnet"])
def test_long_inputs_attend_in_blocks(name, backend, monkeypatch):
    monkeypatch.setattr(key_blocks, "_SEGMENT_SCORE_BYTES", 1)
    folder = tiny_encoder(name, max_position_embeddings=1300, num_hidden_layers=2)
    longest = 1290 if backend == "torch" else 300
    options = {"max_length": 300, "buckets": [(600, 300)]} if backend == "xla" else {}
    model, inputs = logitpack.load(folder, backend=backend, **options), [longest, 170, 129, 100]
    inputs = random_inputs(inputs)
    expected = states_of(reference_encoder(folder), inputs)
    for found, states in zip(model.hidden_states(inputs), expected, strict=True):
        assert_close(found, states)


def test_a_segment_must_divide_its_bucket():
    with pytest.raises(logitpack.InputError, match="48 does not divide 100"):
        logitpack.load(tiny_encoder("bert"), buckets=[(100, 48)])


def test_replicas_share_the_inputs_and_compute_equal_ones_once():
    folder, inputs = tiny_encoder("roberta"), random_inputs(range(5, 60))
    with logitpack.load(folder, dp_degree=2, buckets=[LIMIT]) as model:
        check_means(model, reference_encoder(folder), inputs * 2)
        counts = [report.stats.tokens_computed for report in model._client.engine._latest]
    assert sum(counts) == sum(map(len, inputs))
    assert min(counts) > 0.45 * sum(counts)


def check_on_a_chip(**options):
    folder, inputs = tiny_encoder("bert", "ForMaskedLM"), random_inputs([*range(1, 30), 48])
    model = logitpack.load(folder, dtype="float32", max_length=48, buckets=[(96, 48)], **options)
    check_means(model, reference_encoder(folder), inputs)
    expected = reference_encoder(folder, "ForMaskedLM")(torch.tensor([list(inputs[9])])).logits
    assert_close(model.logits(inputs[9:10])[0], expected[0].detach())
    return model


@on_standins()
def test_on_the_stand_ins_for_the_chip():
    model = check_on_a_chip(backend="neuron", tp_degree=2)
    assert model._client.engine._backend._launches  # The later packs ran in the background.


@on_standins()
def test_through_torch_neuronx():
    check_on_a_chip(backend="torch-neuronx")


@pytest.mark.parametrize("backend", ["torch", "xla"])
def test_bfloat16_is_as_near_as_in_transformers(backend):
    folder, inputs = tiny_encoder("bert"), random_inputs([90, 50, 31, 7])
    source = reference_encoder(folder)
    exact = torch.cat(states_of(source, inputs))
    theirs = torch.cat(states_of(copy.deepcopy(source).bfloat16(), inputs))
    model = logitpack.load(folder, backend=backend, dtype="bfloat16", buckets=[LIMIT])
    ours = torch.cat(model.hidden_states(inputs))
    assert 0 < (ours - exact).abs().mean() <= 1.5 * (theirs - exact).abs().mean()
