import pytest

from benchmarks.commands import main
from tests.support.models import tiny_checkpoint

pytest.importorskip("trl")
ours = pytest.importorskip("logitpack.integrations.trl")


def arguments():
    shape = "--rows", "3", "--prompt", "4", "--reply", "2", "--batch-sizes", "1,3"
    return ["dpo", "--model", str(tiny_checkpoint("llama")), "--repeats", "1", *shape]


def test_trl_runs_at_its_best_batch_size(bench):
    report, text = bench(*arguments())
    tried = report["trl_seconds_by_batch_size"]
    assert tried.keys() == {"1", "3"}
    assert str(report["trl_batch_size"]) == min(tried, key=tried.get)
    assert report["largest_difference"] < 1e-3
    assert "speed" in text


def test_wrong_sums_fail_the_run(monkeypatch):
    right = ours.DPOTrainer.compute_ref_log_probs
    monkeypatch.setattr(ours.DPOTrainer, "compute_ref_log_probs", lambda *a: right(*a)[::-1])
    with pytest.raises(SystemExit, match="differ from TRL's"):
        main(arguments())
