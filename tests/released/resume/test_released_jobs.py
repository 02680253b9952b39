"""Jobs that release 0.1.0 (commit 1b5de80) left half done go on in this one.

That release wrote the outputs and records in `files/`, with the arguments in `JOBS` and
`--batch-rows 2`. Each run was interrupted after it wrote its second batch and before it counted
it. `short.parquet` is a finished job on a pipe that held only the first three rows of
`pairs.jsonl`. Never write these files again with a later release.
"""

import gzip
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import logitpack
from logitpack.jobs import resume
from tests.jobs.support import run
from tests.support.models import tiny_checkpoint

_QUESTIONS = ["--context-column", "question", "--choices-column", "A", "--choices-column", "B"]
JOBS = {
    "out.jsonl": ["pairs.jsonl"],
    "out.jsonl.gz": ["questions.csv", *_QUESTIONS],
    "out.parquet": ["pairs.parquet", "--top-logprobs", 2],
    "lines.parquet": ["lines.txt", "--lines"],
    "piped.jsonl": ["-"],
    "short.parquet": ["-"],
    "skipped.jsonl.gz": ["commas.csv", "--skip-invalid"],
}


@pytest.fixture(autouse=True)
def _in_a_later_release(tmp_path, monkeypatch):
    """It has another version number, other default buckets, and one more key in `model.info`."""
    shutil.copytree(Path(__file__).parent / "files", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(resume, "version", lambda _: "99.0")
    load, info = logitpack.load, logitpack.Model.info.fget
    defaults = {"buckets": [64]}
    monkeypatch.setattr(logitpack, "load", lambda name, **given: load(name, **defaults | given))
    monkeypatch.setattr(logitpack.Model, "info", property(lambda self: info(self) | {"new": 1}))


def score(job, *flags, output=None, model="model"):
    stdin = Path("pairs.jsonl").read_bytes()
    return run("score", model, *JOBS[job], "-o", output or job, *flags, stdin=stdin)


def rows_in(name):
    if name.endswith(".parquet"):
        return pq.read_table(name).to_pylist()
    data = Path(name).read_bytes()
    return list(map(json.loads, (gzip.decompress(data) if ".gz" in name else data).splitlines()))


def every_file():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("job", [job for job in JOBS if not job.startswith(("short", "skipped"))])
def test_a_job_goes_on_and_keeps_its_rows(job):
    size = json.loads(Path(f"{job}.resume").read_text())["size"]
    kept = Path(f"{job}.partial" if job.endswith(".parquet") else job).read_bytes()[:size]
    outcome = score(job, "--resume")
    assert outcome.error is None
    assert "2 rows were done" in outcome.notes
    rows = rows_in(job)
    if job.endswith(".parquet"):
        for row, line in zip(rows[:2], kept.splitlines(), strict=True):
            assert row["score"].items() >= json.loads(line)["score"].items()
    else:
        assert Path(job).read_bytes()[:size] == kept

    assert score(job, output=f"fresh-{job}").error is None
    for row, fresh in zip(rows, rows_in(f"fresh-{job}"), strict=True):
        assert row.pop("score")["logprob"] == pytest.approx(fresh.pop("score")["logprob"], abs=1e-4)
        assert row == fresh


@pytest.mark.parametrize("name", ["out.json", "out.feather", "out.zstd"])
def test_a_job_that_wrote_json_lines_under_another_name_goes_on_so(name):
    for suffix in ("", ".resume"):
        Path(f"out.jsonl{suffix}").rename(name + suffix)
    for _ in range(2):
        assert score("out.jsonl", "--resume", output=name).error is None
        assert [row["id"] for row in rows_in(name)] == [row["id"] for row in rows_in("pairs.jsonl")]


def test_a_job_that_finished_on_a_short_pipe_goes_on():
    before = rows_in("short.parquet")
    assert score("short.parquet", "--resume").error is None
    rows = rows_in("short.parquet")
    assert rows[:3] == before
    assert [row["id"] for row in rows] == [row["id"] for row in rows_in("pairs.jsonl")]


def test_a_job_goes_on_though_a_row_that_it_skipped_can_now_be_read():
    job = "skipped.jsonl.gz"
    before = rows_in(job)[:2]
    assert score(job, "--resume").error is None
    rows = rows_in(job)
    assert rows[:2] == before
    assert [row.get("text") for row in rows[:4]] == [None, "the cat", "the dog", "sat, ran"]
    assert "0 requests" in score(job, "--resume").notes


@pytest.mark.parametrize("job", ["out.jsonl", "out.jsonl.gz", "out.parquet", "short.parquet"])
def test_another_model_or_setting_is_refused(job):
    before = every_file()
    assert "model or tokenizer files" in score(job, "--resume", model=tiny_checkpoint("gpt2")).error
    assert "dtype was 'float32'" in score(job, "--resume", "--dtype", "bfloat16").error
    assert "max_length was 32" in score(job, "--resume", "--max-length", 16).error
    assert every_file() == before


@pytest.mark.parametrize(
    ("job", "source", "text"),
    [
        ("out.jsonl", "pairs.jsonl", "cat 2"),
        ("out.jsonl.gz", "questions.csv", "dog, 0"),
        ("lines.parquet", "lines.txt", "world 5"),
        ("piped.jsonl", "pairs.jsonl", "cat 0"),
        ("short.parquet", "pairs.jsonl", "cat 1"),
        ("skipped.jsonl.gz", "commas.csv", "the cat"),
    ],
)
def test_another_input_is_refused(job, source, text):
    Path(source).write_bytes(Path(source).read_bytes().replace(text.encode(), b"other"))
    before = every_file()
    assert "not the input of the earlier run" in score(job, "--resume").error
    assert every_file() == before
