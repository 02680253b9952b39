"""Jobs that an earlier release began under rules that have since changed.

Commit 77e7ba6 wrote the outputs and records in `77e7ba6/`, with the arguments in `JOBS` and
`--batch-rows 2`. Each run but that of `finished.csv` was interrupted after it had counted four
rows. Never write these files again with a later release.
"""

import csv
import gzip
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from logitpack.jobs.resume import Record
from tests.jobs.support import run, save
from tests.support.configs import LIMIT
from tests.support.models import tiny_checkpoint

HERE = Path(__file__).parent
JOBS = {
    "mixed-out.jsonl": ["score", "mixed.jsonl"],
    "mixed-out.jsonl.gz": ["score", "-"],
    "mixed-out.parquet": ["score", "mixed.jsonl"],
    "glued-out.jsonl": ["score", "glued.jsonl"],
    "labels.jsonl": ["score", "glued.jsonl", "--labels=-1,0,+1"],
    "words.csv": ["surprisal", "texts.jsonl"],
    "vectors.jsonl": ["embed", "texts.jsonl"],
    "finished.csv": ["score", "mixed.jsonl"],
}


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(HERE / "77e7ba6", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def start(job, *flags, output=None, piped=None):
    command, *arguments = JOBS[job]
    stdin = piped or Path("mixed.jsonl").read_bytes()
    return run(command, HERE / "files/model", *arguments, "-o", output or job, *flags, stdin=stdin)


def values_in(name):
    """Every value of an output, in order, with numbers that may differ in their rounding."""

    def flat(value):
        if isinstance(value, dict | list):
            values = value.values() if isinstance(value, dict) else value
            return [each for part in values for each in flat(part)]
        return [value]

    if name.endswith(".parquet"):
        return flat(pq.read_table(name).to_pylist())
    with (gzip.open if name.endswith(".gz") else open)(name, "rt") as lines:
        if name.endswith(".csv"):
            rows = csv.reader(lines)
            return [float(cell) if cell[-3:].isdigit() else cell for row in rows for cell in row]
        return flat(list(map(json.loads, lines)))


def assert_is_as_fresh(job, *flags):
    assert start(job, *flags, output=f"fresh-{job}").error is None
    assert values_in(job) == [
        pytest.approx(each, rel=1e-4, abs=1e-4) if isinstance(each, float) else each
        for each in values_in(f"fresh-{job}")
    ]
    assert not list(Path().glob("*.rows"))


@pytest.mark.parametrize(
    ("job", "flags", "again"),
    [
        ("mixed-out.jsonl", [], "2 of the 4"),
        ("mixed-out.jsonl", ["--no-add-eos"], "2 of the 4"),
        ("mixed-out.jsonl.gz", [], "2 of the 4"),
        ("mixed-out.parquet", [], "2 of the 4"),
        ("glued-out.jsonl", ["--join", " "], "4 of the 4"),
        ("glued-out.jsonl", ["--join", ""], None),
        ("labels.jsonl", [], "4 of the 4"),
        ("words.csv", [], "4 of the 4"),
        ("vectors.jsonl", [], None),
        ("finished.csv", [], "6 of the 6"),
    ],
)
def test_a_job_finishes_as_if_this_release_had_done_it_all(job, flags, again):
    outcome = start(job, "--resume", *flags)
    assert outcome.error is None
    assert f"scoring {again} rows of the earlier run again" in outcome.notes or again is None
    assert ("4 rows were done" in outcome.notes) == (again is None)
    assert_is_as_fresh(job, *flags)
    later = start(job, "--resume", *flags)
    assert "0 requests" in later.notes
    assert "again" not in later.notes


def test_rows_whose_rules_have_not_changed_are_kept_and_not_computed():
    before = Path("mixed-out.jsonl").read_bytes().splitlines()
    assert "6 requests" in start("mixed-out.jsonl", "--resume").notes
    after = Path("mixed-out.jsonl").read_bytes().splitlines()
    assert [old == new for old, new in zip(before[:4], after, strict=False)] == [1, 0, 0, 1]


def test_glued_rows_wait_for_a_join():
    before = Path("glued-out.jsonl").read_bytes()
    assert "--join" in start("glued-out.jsonl", "--resume").error
    assert Path("glued-out.jsonl").read_bytes() == before


@pytest.mark.parametrize("saves", range(5))
def test_a_job_may_be_interrupted_while_it_scores_rows_again(monkeypatch, saves):
    def dying(record, path, real=Record.save):
        if len(saved) == saves:
            raise KeyboardInterrupt
        saved.append(real(record, path))

    saved, job = [], "mixed-out.jsonl"
    with monkeypatch.context() as patch:
        patch.setattr(Record, "save", dying)
        assert start(job, "--resume", "--batch-rows", 2).error == "130"
    assert start(job, "--resume").error is None
    assert_is_as_fresh(job)


def test_another_pipe_is_refused_and_the_right_one_still_finishes():
    job, other = "mixed-out.jsonl.gz", Path("texts.jsonl").read_bytes()
    assert "not the input of the earlier run" in start(job, "--resume", piped=other).error
    assert start(job, "--resume").error is None
    assert_is_as_fresh(job)


def as_format_1(output, **settings):
    path = Path(f"{output}.resume")
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"version": 1, "settings": stored["settings"] | settings}))


def test_only_rows_that_the_old_default_length_may_have_cut_are_scored_again():
    model = tiny_checkpoint("llama", max_position_embeddings=9000)
    rows = [{"context": "x" * count, "continuation": " cat"} for count in (5, 8300)]
    short = ["score", model, save(Path("short.jsonl"), [rows[0], {"text": 5}]), "--skip-invalid"]
    assert run(*short, "-o", "out.csv", "--max-length", 8192).error is None
    as_format_1("out.csv")
    assert "2 rows were done" in run(*short, "-o", "out.csv", "--resume").notes

    command = ["score", model, save(Path("in.jsonl"), rows), "-o", "out.jsonl", "--resume"]
    assert "lost the start" in run(*command, "--max-length", 8192).notes
    as_format_1("out.jsonl")
    assert "scoring 1 of the 2 rows" in run(*command).notes
    assert '"truncated": true' not in Path("out.jsonl").read_text()


def test_a_context_that_t5_s_default_length_cut_is_not_kept():
    rows = [{"context": "x" * count, "continuation": "cat"} for count in (5, 600)]
    command = ["score", tiny_checkpoint("t5"), save(Path("in.jsonl"), rows), "-o", "out.jsonl"]
    assert "lost the start" in run(*command, "--max-length", LIMIT).notes
    as_format_1("out.jsonl")
    assert "scoring 1 of the 2 rows" in run(*command, "--resume", "--max-length", 700).notes
    assert '"truncated": true' not in Path("out.jsonl").read_text()


def test_documents_are_scored_again_if_they_now_start_from_another_token():
    shutil.copytree(tiny_checkpoint("llama"), "model")
    path = Path("model/tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"bos_token": None}))
    rows = [{"text": "the cat"}, {"context": "the cat", "continuation": " sat"}]
    command = ["score", "model", save(Path("in.jsonl"), rows), "-o", "out.jsonl", "--resume"]
    assert run(*command).error is None
    as_format_1("out.jsonl")
    assert "scoring 1 of the 2 rows" in run(*command).notes


def test_a_job_in_the_earlier_int4_is_not_continued(monkeypatch):
    arguments = "mixed-out.jsonl", "--quantization", "int4"
    with monkeypatch.context() as earlier:
        earlier.setattr("logitpack.checkpoints.origin._ROUNDINGS", {})
        assert start(*arguments, output="int4.jsonl").error is None
    before = Path("int4.jsonl").read_bytes()
    assert "rounded int4 differently" in start(*arguments, "--resume", output="int4.jsonl").error
    assert Path("int4.jsonl").read_bytes() == before
