import json

import pytest

from benchmarks.commands import main


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """Runs `python -m benchmarks`, and gives its JSON and its text."""
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")

    def run(*arguments, status=0):
        path = tmp_path / "reports" / "report.json"
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments), "--json", str(path)])
        assert ended.value.code == status
        return json.loads(path.read_text()), capsys.readouterr().out

    return run


@pytest.fixture
def rows_file(tmp_path):
    def write(name, rows):
        path = tmp_path / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture
def task_folder(tmp_path, rows_file, monkeypatch):
    """Holds the tasks `tiny_choice`, `tiny_generation` and `tiny_sampling`."""
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    questions = ["the cat sat", "the dog ran in the rain", "hello world"]
    data = rows_file("data.jsonl", [{"q": q, "choices": ["on", "the mat"]} for q in questions])
    options = {"until": ["\n"], "max_gen_toks": 4}
    generation = {"output_type": "generate_until", "doc_to_target": "q"}
    tasks = {
        "tiny_choice": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
        },
        "tiny_generation": generation | {"generation_kwargs": options},
        "tiny_sampling": generation | {"generation_kwargs": options | {"temperature": 0.5}},
    }
    for name, own in tasks.items():
        files = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "datasets")}
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": files}
        common |= {"test_split": "test", "doc_to_text": "q", "metric_list": []}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | own))
    return tmp_path
