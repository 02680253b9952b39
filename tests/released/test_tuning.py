"""Tuned settings that a release stored are still used, whatever the source calls things now."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import pytest

import logitpack
from logitpack.backends.hardware import TRN1
from logitpack.layers import architecture
from logitpack.loading import plan

RELEASE = Path(__file__).parent / "tuning" / "77e7ba6"
MODELS = [json.loads(line) for line in (RELEASE / "models.jsonl").read_text().splitlines()]


def planned(work):
    cache = shutil.copytree(RELEASE, work / "cache")
    for model in MODELS:
        (work / "config.json").write_text(json.dumps(model["config"]))
        yield plan(work, cache_dir=cache, **model["options"])


def check_found(configs):
    assert [each.layout.widest for each in configs] == [each["pack_size"] for each in MODELS]


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    return list(planned(tmp_path_factory.mktemp("tuned")))


def test_each_model_gets_its_own_settings(configs):
    check_found(configs)


def changed_copies(value):
    """For each field at any depth, its class, its name, and a copy in which only it differs."""
    if isinstance(value, tuple) and value:
        for owner, name, first in changed_copies(value[0]):
            yield owner, name, (first, *value[1:])
    elif is_dataclass(value):
        for field in fields(value):
            yield type(value), field.name, replace(value, **{field.name: "another value"})
            for owner, name, part in changed_copies(getattr(value, field.name)):
                yield owner, name, replace(value, **{field.name: part})


def test_every_field_and_the_chip_tell_models_apart(configs):
    seen = set()
    for config in configs:
        for owner, name, other in changed_copies(config.architecture):
            assert replace(config, architecture=other).tuning_key != config.tuning_key, name
            seen.add(owner)
    assert seen == set(filter(is_dataclass, vars(architecture).values()))
    assert replace(configs[0], chip=TRN1).tuning_key != configs[0].tuning_key


# Imports logitpack from the folder in argv[1], though an editable install has a finder of its own.
_WITH_OTHER_NAMES = """
import os, sys
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path

class Copy:
    def find_spec(name, path=None, target=None):
        if name.split(".")[0] == "logitpack":
            return PathFinder.find_spec(name, [os.path.join(sys.argv[1], *name.split(".")[:-1])])

sys.meta_path.insert(0, Copy)
from tests.released.test_tuning import check_found, planned
check_found(configs := list(planned(Path(sys.argv[1]))))
first = configs[0]
changed = replace(first, architecture=replace(first.architecture, novel=1))
assert changed.tuning_key != first.tuning_key
print(first.architecture)
"""


def test_they_outlive_renamed_classes_and_fields_and_a_new_field(tmp_path):
    source = Path(logitpack.__file__).parent
    copy = shutil.copytree(source, tmp_path / "logitpack", ignore=shutil.ignore_patterns("*.pyc"))
    changes = {
        r"\bArchitecture\b": "Blueprint",
        r"\bRotary\b": "Rope",
        r"\bnorm_eps\b": "epsilon",
        r"\bstill_pairs\b": "fixed_pairs",
        r"\n    @property\n    def output_width": r"    novel: int = 0\n\g<0>",
    }
    for path in copy.rglob("*.py"):
        text = path.read_text()
        for pattern, replacement in changes.items():
            # The strings in tuning.py are the stored names, which a renaming leaves alone.
            where = r"(?<=parts\.)" if path.name == "tuning.py" else ""
            text = re.sub(where + pattern, replacement, text)
        path.write_text(text)
    command = [sys.executable, "-c", _WITH_OTHER_NAMES, tmp_path]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert re.match(r"Blueprint\(.*Rope\(.*fixed_pairs=.*epsilon=.*novel=0", run.stdout)
