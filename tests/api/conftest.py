import functools

import pytest

import logitpack
from tests.support.models import tiny_checkpoint

BACKENDS = {
    "torch": {"backend": "torch", "device": "cpu", "buckets": [16]},
    "xla": {"backend": "xla", "tp_degree": 2, "buckets": [16]},
}


@pytest.fixture(scope="session")
def checkpoint():
    return tiny_checkpoint("llama")


@pytest.fixture(scope="session")
def models(checkpoint):
    """By back end. Each is loaded once, so tests compare differences of its stats."""
    return functools.cache(lambda backend: logitpack.load(checkpoint, **BACKENDS[backend]))


@pytest.fixture(params=BACKENDS)
def model(request, models):
    models(request.param).reset_prefix_cache()
    return models(request.param)


@pytest.fixture
def torch_model(models):
    """For what the back end plays no part in."""
    models("torch").reset_prefix_cache()
    return models("torch")
