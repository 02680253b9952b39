"""`-o FOLDER/`: one output for each input."""

import gzip
import json
import random
import signal
from pathlib import Path

import pandas as pd
import pytest

import logitpack
from logitpack.jobs.shard import Shard
from tests.jobs.support import run, run_apart, save
from tests.support.models import tiny_checkpoint

LINES = {"orient": "records", "lines": True}
# For each suffix, how pandas writes it and how pandas reads it.
FORMATS = {
    "jsonl": (lambda t, p: t.to_json(p, **LINES), lambda p: pd.read_json(p, lines=True)),
    "jsonl.zst": (lambda t, p: t.to_json(p, **LINES), lambda p: pd.read_json(p, lines=True)),
    "json.gz": (lambda t, p: t.to_json(p, **LINES), lambda p: pd.read_json(p, lines=True)),
    "json.xz": (lambda t, p: t.to_json(p, orient="records"), pd.read_json),
    "csv.bz2": (lambda t, p: t.to_csv(p, index=False), pd.read_csv),
    "tsv": (lambda t, p: t.to_csv(p, index=False, sep="\t"), pd.read_table),
    "parquet": (pd.DataFrame.to_parquet, pd.read_parquet),
    "arrow": (pd.DataFrame.to_feather, pd.read_feather),
    "xlsx": (lambda t, p: t.to_excel(p, index=False), pd.read_excel),
}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_shards(count, rows=5):
    """Shards in every format. Their rows share a start, which a prefix cache would hold."""
    Path("in/sub").mkdir(parents=True)
    save(Path("in/README.md"), "# A corpus\n")
    names = [f"sub/{n}.{list(FORMATS)[n % len(FORMATS)]}" for n in range(count)]
    for number, name in enumerate(names):
        ids = range(number * rows, (number + 1) * rows)
        table = pd.DataFrame({"id": ids, "text": [f"the cat sat on the mat {n}" for n in ids]})
        FORMATS[name.partition(".")[2]][0](table, f"in/{name}")
    return names


def read_output(path):
    table = FORMATS[path.name.partition(".")[2]][1](path)
    return pd.json_normalize(table.to_dict("records"))


def command(output, *flags, name="score", source="in"):
    models = [tiny_checkpoint("gpt2"), *([tiny_checkpoint("gpt2", seed=1)] * (name == "compare"))]
    return name, *models, source, "-o", output, "--batch-rows", 2, *flags


def files_in(folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def interrupt(monkeypatch, arguments, at_shard):
    def convert(shard, *others, real=Shard.convert):
        if f"/{at_shard}." in shard.name:
            raise KeyboardInterrupt
        real(shard, *others)

    with monkeypatch.context() as patch:
        patch.setattr(Shard, "convert", convert)
        assert run(*arguments).error == "130"


def test_each_output_has_its_inputs_name_format_and_columns():
    names = make_shards(len(FORMATS))
    assert run(*command("out/")).error is None
    assert {name for name in files_in("out") if not name.startswith(".")} == set(names)
    found = pd.concat(read_output(Path("out", name)) for name in names)
    expected = pd.json_normalize(run(*command("-")).rows)
    assert list(found["id"]) == list(range(45))
    assert list(found["text"]) == list(expected["text"])
    assert list(found["score.logprob"]) == pytest.approx(list(expected["score.logprob"]), abs=1e-4)


def test_documents_give_json_lines_and_errors_name_their_file():
    Path("in").mkdir()
    save(Path("in/a.txt.gz"), gzip.compress(b"the cat"))
    save(Path("in/b.txt"), b"the dog\ncaf\xe9")
    assert "in/b.txt: line 2: " in run(*command("out", "--lines")).error
    assert not Path("out").exists()
    assert run(*command("out", "--lines", "--skip-invalid")).error is None
    assert json.loads(Path("out/a.txt.jsonl").read_text())["text"] == "the cat"
    rows = run(*command("-", "--lines", "--skip-invalid")).rows
    assert rows[2]["score"]["error"].startswith("b.txt: line 2: ")


@pytest.mark.parametrize(
    ("shards", "kills"), [(4, 4), pytest.param(20, 30, marks=pytest.mark.slow)]
)
def test_a_job_that_is_killed_again_and_again_gives_the_same_bytes(shards, kills):
    names, generator = make_shards(shards), random.Random(0)
    assert run(*command("whole/")).error is None
    for _ in range(kills):
        status, _ = run_apart(*command("out/", "--resume"), kill_at=generator.randint(1, 24))
        assert status == -signal.SIGKILL
        assert all(
            files_in("out").get(n, data) == data
            for n, data in files_in("whole").items()
            if n in names
        )
    assert "rows were done" in run(*command("out/", "--resume")).notes
    assert files_in("out") == files_in("whole")


@pytest.mark.parametrize("name", ["embed", "surprisal", "perplexity", "compare"])
def test_every_command_resumes_to_the_same_files_and_totals(monkeypatch, name):
    make_shards(len(FORMATS), rows=3)
    whole = run(*command("whole/", name=name))
    interrupt(monkeypatch, command("out/", name=name), at_shard=6)
    resumed = run(*command("out/", "--resume", name=name))
    assert (whole.error, resumed.error, resumed.out) == (None, None, whole.out)
    assert files_in("out") == files_in("whole")
    if name == "perplexity":
        [saved] = run(*command("out/", "--resume", "--json", name=name)).rows
        assert run(name, tiny_checkpoint("gpt2"), "in", "--json").rows == [
            pytest.approx(saved, rel=1e-4)
        ]


def test_finished_shards_are_not_parsed_again_and_new_ones_are_added(monkeypatch):
    make_shards(3)
    run(*command("in/out/"))
    save(Path("in/new.jsonl"), [{"text": "a"}])
    with monkeypatch.context() as patch:
        patch.setattr(Shard, "check", lambda shard: checked.append(shard.name))
        checked = []
        assert "1 request," in run(*command("in/out/", "--resume")).notes
    assert checked == ["in/new.jsonl"]
    save(Path("in/sub/0.jsonl"), [{"text": "other"}])
    error = run(*command("in/out/", "--resume")).error
    assert "0.jsonl is not the input" in error
    assert error.endswith("in/out/sub/0.jsonl to score that input again")
    Path("in/out/sub/0.jsonl").unlink()
    assert "1 request," in run(*command("in/out/", "--resume")).notes


def test_no_other_job_spoils_the_folder(monkeypatch):
    make_shards(3)
    Path("more").mkdir()
    save(Path("more/a.jsonl"), [{"text": "a"}])

    def load_slowly(*arguments, real=logitpack.load, **options):
        assert "another run is writing" in run(*command("out/", "--overwrite", source="more")).error
        return real(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(logitpack, "load", load_slowly)
        assert run(*command("out/")).error is None
    before = files_in("out"), files_in("in")
    assert "already exists" in run(*command("out/")).error
    assert "tokens was False" in run(*command("out/", "--resume", "--tokens")).error
    assert (
        "tokens was False" in run(*command("out/", "--overwrite", "--tokens", source="more")).error
    )
    assert run(*command("out/", "--overwrite", "--dtype", "int3")).error
    assert "is the input" in run(*command("in/", "--overwrite")).error
    assert "is the input" in run(*command("in/sub/0.jsonl", "--overwrite")).error
    for inside in ("out/sub/", "out/sub/0.jsonl"):
        outcome = run(*command(inside, "--overwrite", source="in/sub"))
        assert "another job's output" in outcome.error
    assert "would now get a second output" in run(*command("out/", source="in/sub")).error
    assert (files_in("out"), files_in("in")) == before


def test_an_interrupted_overwrite_leaves_none_of_the_old_jobs_rows(monkeypatch):
    make_shards(4)
    Path("in").chmod(0o700)
    run(*command("out/"))
    assert Path("out").stat().st_mode & 0o777 == 0o700
    Path("out/sub/3.json.xz").chmod(0o600)
    interrupt(monkeypatch, command("out/", "--overwrite", "--tokens"), at_shard=1)
    assert Path("out/sub/3.json.xz").read_bytes() == b""
    assert run(*command("out/", "--resume", "--tokens")).error is None
    run(*command("whole/", "--tokens"))
    assert files_in("out") == files_in("whole")
    assert Path("out/sub/3.json.xz").stat().st_mode & 0o777 == 0o600


def test_one_output_inside_the_corpus_is_not_read_back_as_an_input():
    make_shards(2)
    assert run(*command("in/all.jsonl", "--resume")).error is None
    assert "10 rows were done" in run(*command("in/all.jsonl", "--resume")).notes
