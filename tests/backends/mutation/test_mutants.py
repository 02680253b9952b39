"""A spoilt binary is refused, replaced by a safer build, or harmless. It never moves a score."""

import pytest

from tests.backends.mutation import harness, models
from tests.standins import mutator


def check(outcomes):
    assert [str(each) for each in outcomes if each.verdict in ("missed", "failed")] == []
    assert {"refused", "replaced"} <= {each.verdict for each in outcomes}


def test_one_mutant_of_each_kind():
    check(outcomes := harness.run("quick", range(len(mutator.KINDS))))
    assert {each.kind for each in outcomes} == set(mutator.KINDS)


@pytest.mark.slow
@pytest.mark.parametrize("name", models.FULL_SIZE)
def test_fifty_mutants_of_each_model(name):
    check(harness.run(name, harness.seeds_of(name, range(400))))
