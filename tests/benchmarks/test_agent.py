from tests.support.models import tiny_checkpoint


def test_only_the_kept_cache_computes_each_token_once(bench):
    model = tiny_checkpoint("llama")
    report, _ = bench("agent", "--model", model, "--steps", 5, "--scale", 0.1, "--repeats", 1)
    kept, emptied = report["kept"], report["emptied"]
    assert kept["tokens_computed"] == kept["tokens_distinct"] < emptied["tokens_computed"] / 2
