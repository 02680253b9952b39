"""An adapter's own tokenizer and chat template."""

import json

import pytest
import transformers

import logitpack
from logitpack.checkpoints.location import Hub
from logitpack.loading import load_from_hub
from tests.checkpoints.support import assert_same_model, copied, load, saved_over, trained
from tests.families.checks import assert_close
from tests.jobs.support import run
from tests.support.configs import VOCAB
from tests.support.hub import local_hub
from tests.support.models import reference_logits, tiny_checkpoint, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TEXT, CHAT = "the cat sat", [{"role": "user", "content": "the cat"}]
TEMPLATE = "{% for each in messages %}{{ each.content }} said {{ each.role }}</s>{% endfor %}"


@pytest.fixture
def base():
    return tiny_checkpoint("llama")


@pytest.fixture
def adapter(base, tmp_path):
    return saved_over(base, tmp_path / "adapter", trained("llama"))


def tokenizer_with(template, adds=None):
    tokenizer = tiny_tokenizer(adds)
    tokenizer.chat_template = template
    return tokenizer


def assert_reads_as(model, tokenizer):
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert model.tokenizer.chat_template == tokenizer.chat_template
    assert_close(
        model.logits([TEXT])[0], reference_logits(trained("llama"), tokenizer(TEXT)["input_ids"])
    )
    ids = tokenizer(chat, add_special_tokens=False)["input_ids"]
    assert_close(model.logits([CHAT])[0], reference_logits(trained("llama"), ids))


def test_they_are_used_unless_a_tokenizer_is_given(base, adapter):
    tokenizer_with(TEMPLATE, "bos").save_pretrained(adapter)
    in_memory = logitpack.from_transformers(tiny_model("llama"), adapter=adapter, backend="torch")
    for model in load(base, adapter=adapter), load(adapter), in_memory:
        assert_reads_as(model, transformers.AutoTokenizer.from_pretrained(adapter))
    assert_reads_as(load(base, adapter=adapter, tokenizer=base), tiny_tokenizer())


def test_a_tokenizer_without_a_template_keeps_the_bases(base, adapter):
    tokenizer_with(None, "bos").save_pretrained(adapter)
    assert_reads_as(load(base, adapter=adapter), tiny_tokenizer("bos"))


@pytest.mark.parametrize("in_config", [False, True])
@pytest.mark.parametrize("template", [TEMPLATE, {"default": TEMPLATE, "tool_use": "tools"}])
def test_a_template_without_a_tokenizer(base, adapter, template, in_config):
    tokenizer_with(template).save_pretrained(adapter, save_jinja_files=not in_config)
    (adapter / "tokenizer.json").unlink()
    if not in_config:
        (adapter / "tokenizer_config.json").unlink()
    model = load(base, adapter=adapter)
    assert_reads_as(model, tokenizer_with(template))


def test_a_template_alone_on_the_hub(base, adapter, tmp_path):
    (adapter / "chat_template.jinja").write_text(TEMPLATE)
    with local_hub(tmp_path / "cache") as hub:
        hub.push("tests/tuned", adapter)
        assert_reads_as(load(base, adapter="tests/tuned"), tokenizer_with(TEMPLATE))


def test_special_tokens_without_a_vocabulary_are_refused(base, adapter):
    (adapter / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    with pytest.raises(logitpack.InputError, match="sets its own eos_token"):
        load(base, adapter=adapter)


@pytest.mark.parametrize("arguments", [{}, {"add_bos_token": False}, {"use_fast_tokenizer": False}])
def test_lm_evals_peft_keeps_the_bases_as_in_hf(base, adapter, arguments):
    huggingface = pytest.importorskip("lm_eval.models.huggingface")
    from logitpack.integrations.lm_eval import LogitpackLM

    tokenizer_with(TEMPLATE).save_pretrained(adapter)
    theirs = huggingface.HFLM(str(base), peft=str(adapter), device="cpu", **arguments)
    ours = LogitpackLM(str(base), peft=str(adapter), **arguments)
    assert ours.apply_chat_template(CHAT) == theirs.apply_chat_template(CHAT)
    as_in_load = LogitpackLM(str(base), adapter=str(adapter), **arguments)
    assert as_in_load.apply_chat_template(CHAT) == "the cat said user</s>"


@pytest.mark.parametrize("added", [0, 2])
def test_lm_evals_rule_gives_way_only_where_hf_would_fail(tmp_path, added):
    base, tokenizer = tiny_checkpoint("llama", vocab_size=VOCAB + 20), tokenizer_with(TEMPLATE)
    tokenizer.add_tokens(["<tool>", "<done>"][:added])
    tokenizer.save_pretrained(tmp_path)
    reference = trained("llama", overrides={"vocab_size": len(tokenizer)})
    saved_over(base, tmp_path, reference, save_embedding_layers=True)
    model = load_from_hub(base, Hub(), adapter=tmp_path, resize_to_tokenizer=True, backend="torch")
    assert model.tokenizer.chat_template == (TEMPLATE if added else tiny_tokenizer().chat_template)


def test_generation_ends_at_the_bases_ids_and_at_the_adapters_eos(base, adapter):
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = "<pad>"
    tokenizer.save_pretrained(adapter)
    transformers.GenerationConfig(eos_token_id=77).save_pretrained(adapter)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(adapter).generation_config
    model = load(adapter)
    assert model.generation_config["eos_token_id"] == theirs.eos_token_id != 77
    assert model.info["eos_token_ids"] == [theirs.eos_token_id, tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("tokenizer", "part"),
    [(tiny_tokenizer("bos"), "tokenizer"), (tokenizer_with(TEMPLATE), "chat template")],
)
@pytest.mark.parametrize("with_model", [False, True])
def test_an_update_that_needs_other_tokens_is_refused(base, adapter, tokenizer, part, with_model):
    if with_model:
        copied("llama", adapter)
    tokenizer.save_pretrained(adapter)
    model = load(base)
    with pytest.raises(logitpack.InputError, match=f"has another {part} than the loaded model"):
        model.update_weights(adapter)
    assert_same_model(model, tiny_model("llama"))
    for model in load(base, tokenizer=base), load(adapter), load(tiny_checkpoint("llama", None)):
        model.update_weights(adapter)
        assert_same_model(model, trained("llama"))


def test_a_copy_of_the_bases_tokenizer_changes_nothing(base, adapter):
    before = load(base, adapter=adapter).fingerprint()
    copy = transformers.AutoTokenizer.from_pretrained(base)
    copy.pad_token = copy.eos_token  # as trainers set it
    copy.save_pretrained(adapter)
    updated = load(base)
    updated.update_weights(adapter)
    assert load(base, adapter=adapter).fingerprint() == updated.fingerprint() == before


def test_they_stay_while_the_adapter_is_disabled(base, adapter):
    tokenizer_with(TEMPLATE).save_pretrained(adapter)
    model = load(adapter)
    with model.disable_adapter():
        assert_close(model.logits([CHAT])[0], load(base, tokenizer=adapter).logits([CHAT])[0])
        assert model.fingerprint() != load(base).fingerprint()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("ignored", ["adapter", "tokenizer", "template", None])
def test_a_job_that_ignored_any_of_them_is_not_resumed(base, adapter, tmp_path, ignored, version):
    """Earlier releases gave the rows and the fingerprint of the folders without those files."""
    folder, rows, output = (
        copied("llama", tmp_path / "model"),
        tmp_path / "in.jsonl",
        tmp_path / "o.jsonl",
    )
    rows.write_text(json.dumps({"text": TEXT}) + "\n")
    flags = [] if ignored == "adapter" else ["--adapter", adapter]
    command = ["score", folder, rows, "-o", output, "--resume", *flags]
    assert run(*command).error is None
    record = tmp_path / "o.jsonl.resume"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": version}))
    written = output.read_bytes()
    if ignored == "adapter":
        saved_over(base, folder, trained("llama"))
    elif ignored == "template":
        (adapter / "chat_template.jinja").write_text(TEMPLATE)
    else:
        tiny_tokenizer("bos" if ignored else None).save_pretrained(adapter)
    error = run(*command).error
    assert "are not those of the earlier run" in str(error) if ignored else error is None
    assert output.read_bytes() == written
