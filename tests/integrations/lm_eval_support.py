"""Puts the same requests to lm-eval's `hf` back end and to ours."""

import json
import shutil

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from logitpack.integrations.lm_eval import LogitpackLM
from tests.support.models import tiny_checkpoint

REFERENCE = {"dtype": "float32", "logits_cache": False, "device": "cpu", "batch_size": 1}


def both(folder, **arguments):
    return LogitpackLM(str(folder), **arguments), HFLM(str(folder), **arguments | REFERENCE)


def ask(lm, method, arguments):
    requests = [
        Instance(method, {}, each, 0, ("pets", index, 1)) for index, each in enumerate(arguments)
    ]
    return getattr(lm, method)(requests, disable_tqdm=True)


def assert_same(ours, theirs, tolerance=2e-4):
    """Answers of any method. A score is a sum, and float32 in `hf`."""
    assert len(ours) == len(theirs) > 0
    for own, other in zip(ours, theirs, strict=True):
        if isinstance(other, str):
            assert own == other
        elif isinstance(other, float):
            assert own == pytest.approx(other, abs=tolerance, rel=1e-6)
        else:
            assert own[0] == pytest.approx(other[0], abs=tolerance, rel=1e-6)
            assert own[1] is other[1]


def compare(pair, method, arguments):
    ours, theirs = (ask(lm, method, arguments) for lm in pair)
    assert_same(ours, theirs)
    return ours


def counts(lm):
    return {name: n for name, n in lm.get_model_info()["logitpack"]["requests"].items() if n}


def edited_llama(folder, filename, **changes):
    shutil.copytree(tiny_checkpoint("llama"), folder, dirs_exist_ok=True)
    path = folder / filename
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder
