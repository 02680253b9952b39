"""The default `max_length`, from a config alone."""

import json

import psutil
import pytest

from logitpack.backends import sizing
from logitpack.loading import plan
from tests.families.published import PUBLISHED

GIB = 2**30
TORCH, XLA = {"device": "cpu"}, {"backend": "xla"}


@pytest.fixture
def planned(tmp_path, monkeypatch):
    def planned(name, memory_gib, **options):
        (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
        monkeypatch.setattr("logitpack.backends.sizing.total_memory", lambda _: memory_gib * GIB)
        return plan(tmp_path, **options)

    return planned


@pytest.mark.parametrize("options", [TORCH, XLA])
def test_short_requests_run_in_the_layout_of_8192_tokens(planned, options):
    default = planned("Llama-3.2-1B", 64, **options)
    short = planned("Llama-3.2-1B", 64, max_length=8192, **options)
    assert (default.max_length, short.max_length) == (131072, 8192)
    assert (default.identity, default.prefix_cache) == (short.identity, short.prefix_cache)
    assert [each.layout.max_length for each in default.longer] == [16384, 32768, 65536, 131072]


# In float32, its weights take 4.6 GiB, and 131,072 tokens take 8 GiB.
@pytest.mark.parametrize(
    ("memory_gib", "options", "expected"),
    [
        (24, TORCH, 131072),
        (16, TORCH, 65536),
        (32, TORCH | {"dp_degree": 2}, 65536),
        (1, TORCH, 8192),
        (1, TORCH | {"max_length": 131072}, 131072),
        (11, XLA, 32768),
        (1024, {"backend": "neuron"}, 8192),
        (1024, {"backend": "torch-neuronx"}, 8192),
    ],
)
def test_the_default_is_what_memory_holds(planned, memory_gib, options, expected):
    assert planned("Llama-3.2-1B", memory_gib, **options).max_length == expected


def test_longrope_stops_at_the_trained_length(planned):
    assert planned("Phi-3.5-mini", 1024, **TORCH).max_length == 4096


def test_working_memory_on_xla_does_not_grow_with_the_length(planned):
    longer = planned("Llama-3.2-1B", 64, **XLA).longer
    [working] = {each.memory_per_core()["working memory"] for each in longer}
    assert working < GIB / 2
    rows = [bucket.cache_rows for bucket in longer[-1].layout.buckets]
    assert rows == [1024, 2048, 8192, 16384, 32768, 65536, 131072]


@pytest.mark.parametrize("limit", [str(GIB), str(2**63 - 4096), "max", None])
def test_a_containers_limit_counts_if_it_is_below_the_hosts_memory(limit, tmp_path, monkeypatch):
    if limit:
        (tmp_path / "memory.max").write_text(limit + "\n")
    monkeypatch.setattr("logitpack_compiler.memory._MEMORY_LIMITS", [tmp_path / "memory.max"])
    expected = GIB if limit == str(GIB) else psutil.virtual_memory().total
    assert sizing.total_memory(None) == expected
