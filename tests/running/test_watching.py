import pytest

import logitpack
from logitpack.running.watching import watched
from tests.support.models import tiny_checkpoint
from tests.support.requests import assert_match_reference, random_ids


class Enough(Exception):
    pass


def refuse():
    raise Enough


@pytest.mark.parametrize("dp_degree", [1, 2])
def test_a_watcher_ends_a_call_before_its_first_result(dp_degree, monkeypatch):
    monkeypatch.setattr("logitpack.running.replicas.engine._CHECK_IN_SECONDS", 1e-4)
    checkpoint, ids = tiny_checkpoint("llama"), random_ids(40, least=40)
    with logitpack.load(checkpoint, device="cpu", buckets=[16], dp_degree=dp_degree) as model:
        with watched(refuse):
            with pytest.raises(Enough):
                model.generate([ids[:1]], max_new_tokens=20)
            with pytest.raises(Enough):
                model.score([(ids, [5])])
        assert_match_reference(checkpoint, model.generate([ids], max_new_tokens=3))
