"""Which files a job's inputs name."""

import logging
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem

from logitpack import InputError
from logitpack.jobs.corpus import Corpus
from logitpack.jobs.read import Dialect
from logitpack.jobs.rows import Columns
from tests.jobs.support import many_rows, run, save
from tests.support.hub import local_hub
from tests.support.models import tiny_checkpoint

SIDE_FILES = [
    *("README.md", "LICENSE", ".gitattributes", "dataset_infos.json", "_SUCCESS", "load.py"),
    *("~$a.xlsx", "notes.txt", "a.jsonl.resume", ".cache/x.jsonl", "__MACOSX/a.jsonl"),
    *("_temporary/0/a.parquet", "_committed_1", "README_zh.md", "metadata.json"),
    *("old.jsonl", "old.jsonl.resume"),
    *("scored/.logitpack/a.jsonl.resume", "scored/a.jsonl"),
]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(folder, names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).touch()


def found(*names, split=None, **dialect):
    sources = Corpus(names, Columns(), Dialect(**dialect), split).sources()
    return [str(source.relative) for source in sources]


def test_a_folders_data_comes_in_natural_order_and_the_rest_is_named(caplog):
    data = ["a.csv", "part-2.jsonl.zst", "part-10.jsonl.zst", "test/B.Parquet", "train/a.json"]
    make("data", [*reversed(data), *SIDE_FILES])
    Path("data/train/loop").symlink_to("..")
    with caplog.at_level(logging.INFO, "logitpack"):
        assert found("data") == data
    Path("data/train/loop").unlink()
    assert "data/notes.txt" in caplog.text
    assert found("data/*.zst") == data[1:3]
    assert found("data/**") == data
    assert found("data/t*") == data[3:]
    assert found("data", split="train")[0] == "a.json"


def test_named_files_keep_their_order_and_come_once():
    make("data", ["a.jsonl", "b[1].jsonl", "README.md"])
    make("more", ["a.jsonl"])
    names = "data/b[1].jsonl", "data/README.md", "more", "./data/a.jsonl", "data"
    assert found(*names) == ["data/b[1].jsonl", "more/a.jsonl", "data/a.jsonl"]
    assert found("data/README.md") == ["README.md"]


def test_a_split_is_found_by_the_names_of_its_files():
    make("repo", ["data/test-0-of-1.parquet", "data/test_gen-0.parquet", "data/latest.parquet"])
    assert found("repo", split="test") == ["data/test-0-of-1.parquet"]


def test_a_delta_table_is_refused_since_its_files_hold_deleted_rows():
    make("table", ["_delta_log/0.json", "a.parquet"])
    with pytest.raises(InputError, match="Delta table"):
        found("table")


def test_every_suffix_of_plain_text_is_read():
    names = ["a.txt", "b.text", "c.md", "d.TEXT.gz"]
    make("books", names)
    assert found("books") == names


def test_documents_are_the_data_where_there_are_no_rows():
    make("books", ["README.zh.md", "LICENSE-MIT.txt", "a.txt", "b.md", "cover.png"])
    assert found("books") == ["a.txt", "b.md"]
    make("books", ["a.txt.jsonl", ".logitpack/a.txt.jsonl.resume"])
    assert found("books") == ["a.txt", "b.md"]
    make("books", ["authors.csv"])
    assert found("books", lines=True) == ["a.txt", "b.md"]
    make("spark", ["_SUCCESS", "part-00000", "part-00001.gz"])
    assert found("spark") == ["part-00000", "part-00001.gz"]


@pytest.mark.parametrize(
    ("name", "split", "message"),
    [
        ("data", None, "data holds no data files"),
        ("data/*.jsonl", None, "holds no data files"),
        ("owner/name", None, "no such file; for a data set on the hub, add --split"),
        ("data", "train", "no data files of the split 'train'"),
    ],
)
def test_a_name_without_data_is_refused(name, split, message):
    make("data", ["README.md"])
    with pytest.raises(InputError, match=message):
        found(name, split=split)


def test_a_folder_that_datasets_saved_gives_one_that_it_loads():
    rows, model = many_rows(6), tiny_checkpoint("gpt2")
    train = datasets.Dataset.from_list(rows).cast_column("id", datasets.ClassLabel(6))
    splits = datasets.DatasetDict(train=train, test=train.select([4]))
    splits.save_to_disk("data", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk("data").map(lambda row: row)  # This caches other Arrow files there.
    assert found("data/train/*") == found(*map(str, sorted(Path("data/train").iterdir())))
    assert len(found("data/train/*")) == 2
    assert run("score", model, "data", "-o", "out").error is None
    scored = datasets.load_from_disk("out")
    assert scored["train"].features["id"] == train.features["id"]
    expected = run("score", model, save(Path("rows.jsonl"), rows)).rows
    for row, plain in zip(
        [*scored["train"], *scored["test"]], [*expected, expected[4]], strict=True
    ):
        assert row.pop("score")["logprob"] == pytest.approx(plain["score"]["logprob"], abs=1e-4)
        assert row == rows[row["id"]]


def test_a_data_set_on_the_hub_is_read_by_name_and_split(tmp_path, monkeypatch):
    rows, model = many_rows(6), tiny_checkpoint("gpt2")
    make("repo", ["README.md", "data/.keep"])
    for name, own in {"train-0": rows[:1], "test-0": rows[1:3], "test-1": rows[3:]}.items():
        pq.write_table(pa.Table.from_pylist(own), f"repo/data/{name}.parquet")
    with local_hub(tmp_path / "cache") as hub:
        hub.push("datasets/owner/name", tmp_path / "repo")
        HfFileSystem.clear_instance_cache()
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.address)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "prepared")
        monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        # These two would ask hosts other than the hub.
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        outcome = run("score", model, "owner/name", "--split", "test")
        assert not [path for path in hub.requests if "train-0" in path]
        assert (
            "its splits are train, test" in run("score", model, "owner/name", "--split", "a").error
        )
        assert "did not load from the hub" in run("score", model, "owner/b", "--split", "a").error
    assert outcome.rows == run("score", model, save(Path("rows.jsonl"), rows[1:])).rows
