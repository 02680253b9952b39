import json
import os
import signal
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import logitpack
from logitpack.integrations import ray as integration
from logitpack.integrations.ray import files, score_dataset
from tests.jobs.support import run, save
from tests.jobs.test_folders import command, files_in, interrupt, make_shards
from tests.manual import pages
from tests.support.models import tiny_checkpoint
from tests.support.pooled import LONG, classifier, reference_classes, reranker
from tests.support.shapes import LLAMA_2_13B, config_folder

# Token ids spare each actor the import of transformers. The manual's example covers text.
HEAD = list(range(100, 160))  # longer than the part of a context that is sorted on
ROWS = [{"id": n, "context": [*HEAD, n // 3], "continuation": [7, n]} for n in range(120)]
SHUFFLED = ROWS[::3] + ROWS[1::3] + ROWS[2::3]


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    """A cluster that talks to nothing but loopback."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, means loopback only
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        # By default workers run at niceness 15, where any other busy process starves them.
        patch.setenv("RAY_worker_niceness", "0")
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # Ray writes files there
        import ray
        import ray.data

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        # Even with the dashboard and statistics off, this process asks clouds' metadata services.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        patch.setattr("ray._private.accelerators.get_all_accelerator_resource_names", set)
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=200 << 20,
            log_to_driver=False,
        )
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray
        ray.shutdown()


@pytest.mark.slow
def test_two_workers_give_the_same_scores_though_one_is_killed(ray, tmp_path, monkeypatch):
    """The two actors take all the cluster's CPUs, which must not hold up the sort or the write."""

    class Doomed(integration._Scorer):
        """Notes the blocks that it scores. The first to finish its second block dies with it."""

        blocks = 0

        def __call__(self, block):
            scored = super().__call__(block)
            self.blocks += 1
            if self.blocks == 2:
                with suppress(FileExistsError):
                    (tmp_path / "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
            with (tmp_path / f"{os.getpid()}.blocks").open("a") as log:
                print(json.dumps(list(map(str, block["context"].to_pylist()))), file=log)
            time.sleep(0.3)  # leaves some blocks for a worker that was slower to start
            return scored

    monkeypatch.setattr(integration, "_Scorer", Doomed)
    checkpoint = tiny_checkpoint("llama", tokenizer=None)
    bad = {"id": len(ROWS), "context": [5], "continuation": []}
    dataset = ray.data.from_items([*SHUFFLED, bad], override_num_blocks=3)
    scored = score_dataset(dataset, checkpoint, workers=2, tokens=True, skip_invalid=True)
    scored.write_parquet(str(tmp_path / "scores"))
    *rows, skipped = pq.read_table(tmp_path / "scores").sort_by("id").to_pylist()

    with logitpack.load(checkpoint) as model:
        expected = model.score([(row["context"], row["continuation"]) for row in ROWS])
    for row, given, score in zip(rows, ROWS, expected, strict=True):
        assert row.pop("score")["token_logprobs"] == pytest.approx(score.token_logprobs, abs=1e-4)
        assert row == given
    assert "'continuation' is empty" in skipped["score"]["error"]

    logs = list(tmp_path.glob("*.blocks"))
    assert (tmp_path / "killed").exists()
    assert len(logs) >= 2
    blocks = {frozenset(json.loads(line)) for log in logs for line in log.read_text().splitlines()}
    assert len(blocks) >= 4
    assert sum(map(len, blocks)) == len({str(row["context"]) for row in [*ROWS, bad]})


def test_the_example_in_the_manual(ray, tmp_path, monkeypatch, pytestconfig):
    example = pages.example("docs/ray.md", "ray.init()")
    checkpoint, demo = tiny_checkpoint("llama"), pytestconfig.rootpath / "examples/demo.jsonl"
    for named, ours in [
        ('"HuggingFaceTB/SmolLM2-135M"', checkpoint),
        ('"examples/demo.jsonl"', demo),
        ('"scores"', tmp_path),
    ]:
        assert named in example
        example = example.replace(named, repr(str(ours)))
    monkeypatch.setattr(ray, "init", lambda: None)  # the fixture's cluster is running already
    exec(example, {})

    rows = pq.read_table(tmp_path).to_pylist()
    assert len(rows) == len(demo.read_text().splitlines())
    with logitpack.load(checkpoint) as model:
        for row in rows:
            if row["text"]:
                scores = model.score_documents([row["text"]])
            else:
                targets = row["choices"] or [row["continuation"]]
                scores = model.score([(row["context"], target) for target in targets])
            found = row["score"]["choices"] or [row["score"]]
            expected = [score.logprob for score in scores]
            assert [each["logprob"] for each in found] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_a_reward_model_gives_the_columns_of_the_score_command(ray, tmp_path):
    reference, folder = classifier(labels=("reward",))
    rows = [{"id": n, "prompt": [5, n + 3], "chosen": [7, 8], "rejected": [9]} for n in range(3)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert (
        run("score", folder, tmp_path / "rows.parquet", "-o", tmp_path / "out.parquet").error
        is None
    )
    score_dataset(ray.data.from_items(rows), folder).write_parquet(str(tmp_path / "scores"))
    scored = pq.read_table(tmp_path / "scores").sort_by("id")
    assert scored["score"].type == pq.read_table(tmp_path / "out.parquet")["score"].type
    for row, score in zip(rows, scored["score"].to_pylist(), strict=True):
        for side in ("chosen", "rejected"):
            [expected] = reference_classes(reference, folder, row["prompt"] + row[side])
            assert score[side]["reward"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_cross_encoder_gives_the_same_on_files_and_on_a_dataset(ray, tmp_path):
    rows = [{"id": n, "q": f"the cat {n}", "found": ["a dog", LONG]} for n in range(3)]
    (tmp_path / "in").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in/a.parquet")
    flags = "--query-column", "q", "--document-column", "found", "--truncate"
    for name, more in (("local", ()), ("spread", ("--ray", "--workers", 1))):
        outcome = run("score", reranker(), tmp_path / "in", "-o", tmp_path / name, *flags, *more)
        assert outcome.error is None
        assert "cut 3 requests" in outcome.notes
    options = {"query_column": "q", "document_column": "found", "truncate": True}
    score_dataset(ray.data.from_items(rows), reranker(), **options).write_parquet(tmp_path / "set")

    def results(name):
        column = pq.read_table(tmp_path / name).sort_by("id")["score"]
        choices = [each for score in column.to_pylist() for each in score["choices"]]
        return column.type, [(each["relevance_score"], each["truncated"]) for each in choices]

    kind, expected = results("local")
    for name in ("spread", "set"):
        assert results(name) == (kind, [(pytest.approx(s, abs=1e-5), cut) for s, cut in expected])


@pytest.mark.slow
def test_a_folder_gets_the_same_files_though_one_of_two_workers_is_killed(
    ray, tmp_path, monkeypatch
):
    class Doomed(files._FileScorer):
        """The first to reach the file numbered 5 dies after it has saved a batch of it."""

        def _score(self, output):
            def append(*arguments):
                type(output).append(output, *arguments)
                with suppress(FileExistsError):
                    (tmp_path / "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)

            (tmp_path / f"{os.getpid()}.worker").touch()
            output.append = append if output.path.name.startswith("5.") else output.append
            summary = super()._score(output)
            del output.append
            time.sleep(0.5)  # leaves some files for a worker that was slower to start
            return summary

    def map_outputs(job, function, real=files._map_outputs, **options):
        return real(job, Doomed if function is files._FileScorer else function, **options)

    monkeypatch.setattr(files, "_map_outputs", map_outputs)
    monkeypatch.chdir(tmp_path)
    make_shards(20)
    assert run(*command("whole/")).error is None
    assert run(*command("out/", "--ray", "--workers", 2)).error is None
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("*.worker"))) >= 2
    assert files_in("out") == files_in("whole")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["compare", "surprisal"])
def test_other_commands_give_the_same_on_ray_and_resume_there(ray, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    make_shards(5)
    whole = run(*command("whole/", name=name))
    interrupt(monkeypatch, command("out/", name=name), at_shard=2)
    on_ray = run(*command("out/", "--ray", "--resume", "--workers", 1, name=name))
    assert (on_ray.error, on_ray.out) == (None, whole.out)
    assert files_in("out") == files_in("whole")


def test_a_workers_error_is_one_line(ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_shards(2)
    save(tmp_path / "in/bad.jsonl", "{oops")
    assert "-o FOLDER/" in run(*command("out.jsonl", "--ray")).error
    error = run(*command("out/", "--ray")).error
    assert error.startswith("logitpack: in/bad.jsonl: line 1: not valid JSON")
    assert "\n" not in error


def test_a_dataset_that_does_not_fit_is_refused_before_any_actor_starts(ray):
    dataset = ray.data.from_items([{"text": "a", "score": 1}])
    with pytest.raises(logitpack.InputError, match="already has 'score'"):
        score_dataset(dataset, "unused")
    with pytest.raises(logitpack.InputError, match="expected the columns 'body'"):
        score_dataset(dataset, "unused", text_column="body")
    with pytest.raises(logitpack.InputError, match="would draw different weights"):
        score_dataset(dataset, "unused", output_key="other", pretrained=False)
    with pytest.raises(logitpack.Error, match="needs 1 of GPU, and the cluster has 0"):
        score_dataset(dataset, "unused", output_key="other", device="cuda")


@pytest.mark.parametrize(
    ("cluster", "options", "needs", "workers"),
    [
        ({"CPU": 8}, {}, {}, 7),
        ({"CPU": 8, "GPU": 2}, {}, {"GPU": 1}, 2),
        ({"CPU": 192, "neuron_cores": 24}, {}, {"neuron_cores": 1}, 24),
        ({"CPU": 192, "neuron_cores": 24}, {"tp_degree": 2}, {"neuron_cores": 2}, 12),
        ({"CPU": 4, "neuron_cores": 2}, {"backend": "torch"}, {}, 3),
    ],
)
def test_actors_reserve_what_the_model_runs_on(cluster, options, needs, workers):
    reserved, definite = integration._model_resources(
        str(tiny_checkpoint("llama")), options, cluster
    )
    assert reserved == {"CPU": 1} | needs
    assert (definite["backend"] == "neuron") == ("neuron_cores" in needs)
    assert definite["dp_degree"] == 1
    assert integration.workers_that_fit(reserved, cluster) == workers


@pytest.mark.parametrize(("cores", "degree"), [(2, 2), (12, 4), (32, 8)])
def test_the_default_degree_is_one_that_a_single_node_can_run(cores, degree, tmp_path):
    folder, nodes = config_folder(tmp_path, **LLAMA_2_13B), [{"neuron_cores": cores}] * 8
    reserved, _ = integration._model_resources(
        str(folder), {}, {"neuron_cores": 8 * cores}, [{}, *nodes]
    )
    assert reserved["neuron_cores"] == degree


def test_actors_share_a_relative_cache_that_does_not_exist_yet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cluster = SimpleNamespace(nodes=list, cluster_resources=dict)
    models = [("org/model", {"cache_dir": folder, "adapter": "a/b"}) for folder in ("new", "~/new")]
    _, placed = integration.actor_resources(cluster, models)
    assert [options["cache_dir"] for _, options in placed] == [str(tmp_path / "new"), "~/new"]
    assert (placed[0][0], placed[0][1]["adapter"]) == ("org/model", "a/b")


def test_without_ray_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(logitpack.Error, match=r"logitpack\[ray\]"):
        score_dataset(None, "unused")
