import fcntl
import json
import signal
from itertools import count
from pathlib import Path

import pytest

from tests.jobs.support import as_jsonl, many_rows, run, run_apart, save
from tests.support.models import tiny_checkpoint

ROWS = many_rows(30)
TOO_LONG = {"context": "a", "continuation": " x" * 200}


@pytest.fixture(autouse=True)
def _in_a_folder_with_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(Path("in.jsonl"), ROWS)


def command(output, *flags, source="in.jsonl", model=None):
    model = model or tiny_checkpoint("gpt2")
    return "score", model, source, "-o", output, "--batch-rows", 16, *flags


def result_of(output, *flags, stdin=b"", **options):
    assert run(*command(output, *flags, **options), stdin=stdin).error is None
    return Path(output).read_bytes()


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_kill_at_any_step_is_resumed_to_the_same_bytes(suffix):
    unbroken = result_of(f"whole.{suffix}")
    for step in count(1):
        output = f"{step}.{suffix}"
        status, error = run_apart(*command(output), kill_at=step)
        assert result_of(output, "--resume") == unbroken, step
        assert {path.name for path in Path().glob(f"{output}*")} == {output, f"{output}.resume"}
        if status != -signal.SIGKILL:
            break
    assert (status, error) == (0, None)
    assert step > 10


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet"])
def test_running_out_of_room_is_explained_and_resumed(suffix):
    save(Path("in.jsonl"), many_rows(100))
    unbroken = result_of(f"whole.{suffix}")
    _, error = run_apart(*command(f"out.{suffix}"), room=len(unbroken) * 2 // 3)
    assert error.startswith(f"logitpack: cannot write out.{suffix}: ")
    assert error.endswith("make room, then run the same command with --resume")
    assert 0 < json.loads(Path(f"out.{suffix}.resume").read_text())["done"]["rows"] < 100
    assert result_of(f"out.{suffix}", "--resume") == unbroken


def test_rows_that_are_done_are_not_scored_again():
    run_apart(*command("out.jsonl"), kill_at=6)
    notes = run(*command("out.jsonl", "--resume")).notes
    assert "16 rows were done" in notes
    assert "14 requests" in notes


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--tokens"], "tokens"),
        (["--output-key", "other"], "output_key"),
        (["--max-length", 32], "max_length"),
        (["--dtype", "bfloat16"], "dtype"),
        (["--add-bos"], "add_bos"),
        (["--batch-rows", 5], "batch_rows"),
        (["--text-column", "context"], "text_column"),
    ],
)
def test_another_setting_is_refused(flags, named):
    before = result_of("out.jsonl")
    assert f"cannot resume: {named} was" in run(*command("out.jsonl", "--resume", *flags)).error
    assert Path("out.jsonl").read_bytes() == before


def test_a_job_may_move_to_another_processor(monkeypatch):
    run_apart(*command("out.jsonl"), kill_at=6)
    monkeypatch.setenv("LOGITPACK_KERNELS", "off")
    assert not run(*command("out.jsonl", "--resume")).error
    assert len(Path("out.jsonl").read_text().splitlines()) == len(ROWS)


def test_other_weights_are_refused():
    result_of("out.jsonl")
    other = tiny_checkpoint("gpt2", seed=1)
    assert "model or tokenizer files" in run(*command("out.jsonl", "--resume", model=other)).error


@pytest.mark.parametrize("rows", [ROWS[1:], ROWS[:-1], [*ROWS[:-1], ROWS[0]], [*ROWS, ROWS[0]]])
def test_another_input_is_refused(rows):
    run_apart(*command("out.jsonl"), kill_at=6)
    save(Path("in.jsonl"), rows)
    assert "not the input of the earlier run" in run(*command("out.jsonl", "--resume")).error


def test_a_pipe_is_resumed_if_it_starts_with_the_same_rows():
    unbroken, whole = result_of("whole.jsonl"), as_jsonl(ROWS).encode()
    cut = as_jsonl(ROWS[:21]).encode()[:-9]
    assert "line 21" in run(*command("out.jsonl", source="-"), stdin=cut).error
    resume = command("out.jsonl", "--resume", source="-")
    assert "not the input" in run(*resume, stdin=whole.replace(b"cat 0", b"dog 0")).error
    assert result_of("out.jsonl", "--resume", source="-", stdin=whole) == unbroken
    assert "not the input" in run(*resume, stdin=whole + whole).error


def test_a_row_that_stopped_the_job_may_be_mended_or_skipped():
    unbroken = result_of("whole.jsonl")
    save(Path("in.jsonl"), [*ROWS[:20], TOO_LONG, *ROWS[21:]])
    for output in ("skipped.jsonl", "mended.jsonl"):
        assert "in.jsonl: line 21: " in run(*command(output)).error
    skipped = result_of("skipped.jsonl", "--resume", "--skip-invalid")
    assert skipped == result_of("again.jsonl", "--skip-invalid")
    save(Path("in.jsonl"), ROWS)
    assert result_of("mended.jsonl", "--resume") == unbroken


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("out.jsonl", lambda data: data[:-5], "out.jsonl has changed"),
        ("out.jsonl", lambda data: data.replace(b"cat", b"dog"), "out.jsonl has changed"),
        ("out.jsonl", lambda data: data + b"{}\n", "out.jsonl has changed"),
        ("out.parquet", lambda data: data[:-5], "out.parquet has changed"),
        ("out.jsonl.resume", lambda data: data[:-5], "is damaged"),
        ("out.jsonl.resume", lambda data: data.replace(b'sion": 1', b'sion": 2'), "has format 2"),
    ],
)
def test_files_that_were_changed_are_refused(name, change, message):
    output = name.removesuffix(".resume")
    result_of(output)
    changed = change(Path(name).read_bytes())
    save(Path(name), changed)
    assert message in run(*command(output, "--resume")).error
    assert Path(name).read_bytes() == changed


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_a_file_is_never_overwritten_unasked(output):
    save(Path(output), "precious")
    assert "already exists" in run(*command(output)).error
    assert "to resume from" in run(*command(output, "--resume")).error
    assert run(*command(output, "--overwrite", "--dtype", "int3")).error
    assert Path(output).read_text() == "precious"
    assert result_of(output, "--overwrite") == result_of(f"new-{output}")


def test_the_input_is_never_overwritten():
    assert "is the input" in run(*command("./in.jsonl", "--overwrite")).error
    with Path("in.jsonl").open("rb") as redirected:
        outcome = run(*command("in.jsonl", "--overwrite", source="-"), stdin=redirected)
    assert "is the input" in outcome.error


def test_two_runs_cannot_write_one_file():
    before = result_of("out.jsonl")
    with Path("out.jsonl").open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in run(*command("out.jsonl", "--overwrite")).error
    assert Path("out.jsonl").read_bytes() == before
