import gzip
import json
import signal
from itertools import count
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import logitpack
from logitpack.jobs import arrow
from logitpack.jobs.shard import Shard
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


def rows_in(output):
    if output.endswith(".parquet"):
        return pq.read_table(output).to_pylist()
    with (gzip.open if output.endswith(".gz") else open)(output) as lines:
        return list(map(json.loads, lines))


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
    assert not run(*command("out.jsonl", "--resume", "--batch-rows", 5, "--buckets", 128)).error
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
    assert "not the input" in run(*resume, stdin=as_jsonl(ROWS[:-1]).encode()).error


@pytest.mark.parametrize("source", ["-", "in.jsonl"])
@pytest.mark.parametrize("output", ["out.jsonl", "out.jsonl.gz", "out.parquet"])
def test_a_pipe_that_ended_early_goes_on(output, source):
    short, whole = as_jsonl(ROWS[:21]).encode(), as_jsonl(ROWS).encode()
    before = result_of(output, "--resume", source="-", stdin=short)
    assert result_of(output, "--resume", source="-", stdin=short) == before
    kept = rows_in(output)
    outcome = run(*command(output, "--resume", source=source), stdin=whole)
    assert "9 requests" in outcome.notes
    assert output.endswith(".parquet") or Path(output).read_bytes().startswith(before)
    assert rows_in(output)[:21] == kept
    assert [row["id"] for row in rows_in(output)] == list(range(30))
    assert {path.name for path in Path().glob("out*")} == {output, f"{output}.resume"}


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_a_job_that_finished_a_file_takes_no_more_rows(output):
    before, whole = result_of(output), as_jsonl(ROWS).encode()
    assert result_of(output, "--resume", source="-", stdin=whole) == before
    assert "not the input" in run(*command(output, "--resume", source="-"), stdin=whole * 2).error
    assert Path(output).read_bytes() == before


def test_a_kill_while_a_parquet_file_is_extended_loses_nothing():
    short = as_jsonl(ROWS[:21]).encode()
    for step in (1, 2, 4, 7, 10):
        output = f"{step}.parquet"
        result_of(output, source="-", stdin=short)
        assert run_apart(*command(output, "--resume"), kill_at=step)[0] == -signal.SIGKILL
        assert result_of(output, "--resume") == Path("1.parquet").read_bytes()
    assert len(rows_in("1.parquet")) == 30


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
        ("out.jsonl.resume", lambda data: data.replace(b'sion": 2', b'sion": 3'), "has format 3"),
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


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_a_second_run_is_refused_and_another_programs_file_is_kept(monkeypatch, output):
    Path("link.jsonl").symlink_to(output)

    def load_slowly(*arguments, **options):
        for name, flag in ((output, "--resume"), ("link.jsonl", "--overwrite")):
            assert "another run is writing" in run(*command(name, flag)).error
        save(Path(output), "precious")
        return load(*arguments, **options)

    load = logitpack.load
    monkeypatch.setattr(logitpack, "load", load_slowly)
    assert f"something else wrote {output}" in run(*command(output)).error
    assert {path.name for path in Path().iterdir()} == {"in.jsonl", "link.jsonl", output}
    assert Path(output).read_text() == "precious"


def test_a_file_that_appears_while_rows_are_scored_is_kept(monkeypatch):
    def write_late(*arguments):
        save(Path("out.parquet"), "precious")
        write(*arguments)

    write = arrow.write_rows
    with monkeypatch.context() as patch:
        patch.setattr(arrow, "write_rows", write_late)
        assert "move it away" in run(*command("out.parquet")).error
    assert Path("out.parquet").rename("moved").read_text() == "precious"
    assert "30 rows were done" in run(*command("out.parquet", "--resume")).notes
    assert len(rows_in("out.parquet")) == 30


@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_overwriting_keeps_permissions_and_links(monkeypatch, output, link):
    def convert(*arguments):
        modes.update(path.stat().st_mode & 0o777 for path in Path().glob("*out.csv.[pd]*"))
        real(*arguments)

    modes, real, private = set(), Shard.convert, save(Path(f"private-{output}"), "old")
    private.chmod(0o600)
    link(Path(output), private) if link else (private := private.rename(output))
    monkeypatch.setattr(Shard, "convert", convert)
    assert result_of(output, "--overwrite").count(b"the cat") == len(ROWS)
    assert private.samefile(output)
    assert modes | {private.stat().st_mode & 0o777} == {0o600}


def test_a_new_output_is_no_more_readable_than_its_input():
    usual = Path("in.jsonl").stat().st_mode
    for mode in (usual, usual & ~0o077):
        Path("in.jsonl").chmod(mode)
        for output in (f"{mode}.jsonl", f"{mode}.json"):
            result_of(output)
            assert Path(output).stat().st_mode == mode


def test_no_batch_depends_on_the_prefixes_of_another():
    """A resumed job has no cached prefixes, and they would change its rounding."""
    save(
        Path("in.jsonl"), [{"context": list(range(5, 55)), "continuation": [n]} for n in range(40)]
    )
    assert "2,000 tokens asked, 150 computed" in run(*command("out.jsonl")).notes


@pytest.mark.parametrize("row", [TOO_LONG, {"text": 5}])
def test_skipping_every_row_is_an_error(row):
    save(Path("in.jsonl"), [row] * 3)
    for output in ("-", "out.jsonl", "out.jsonl", "out/"):
        flags = [] if output == "-" else ["--resume"]
        assert "every row is invalid" in run(*command(output, "--skip-invalid", *flags)).error
