"""What people paste into `--model_args`."""

import inspect

import peft
import pytest
import torch
from lm_eval.models.huggingface import HFLM

import logitpack
from logitpack.integrations.lm_eval import LogitpackLM
from tests.checkpoints.support import saved_over, trained
from tests.integrations.lm_eval_support import REFERENCE, ask, both, compare
from tests.support.configs import VOCAB
from tests.support.gguf_files import write_gguf
from tests.support.models import reference_model, tiny_checkpoint, tiny_model, tiny_tokenizer

PAIRS = [("the cat sat on", " the mat"), ("", "hello")]
FROM_THE_COMMAND = {"batch_size": 1, "max_batch_size": None, "device": "cuda:0"}


def create(arguments, family="llama"):
    text = f"pretrained={tiny_checkpoint(family)},{arguments}"
    return LogitpackLM.create_from_arg_string(text, FROM_THE_COMMAND)


def test_all_of_hfs_own_defaults_are_accepted():
    parameters = inspect.signature(HFLM).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    lm = LogitpackLM(tiny_checkpoint("llama"), **defaults | {"device": "cpu"})
    compare((lm, both(tiny_checkpoint("llama"))[1]), "loglikelihood", PAIRS)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("device=cpu,batch_size=8,backend=causal,trust_remote_code=True", {"backend": "torch"}),
        ("tp_degree=1,low_cpu_mem_usage=True,add_bos_token=False", {"add_bos": False}),
        ("dtype=half,softmax_dtype=float,parallelize=False", {"dtype": "float16"}),
        ("torch_dtype=bfloat16,max_length=20", {"dtype": "bfloat16", "max_length": 20}),
        ("load_in_8bit=True,load_in_4bit=False,gptqmodel=True", {"quantization": "int8"}),
        ("load_in_4bit=True,bnb_4bit_quant_type=nf4", {"quantization": "int4"}),
    ],
)
def test_arguments_reach_the_model(arguments, expected):
    assert create(arguments).model.info.items() >= expected.items()


@pytest.mark.parametrize(
    "arguments", ["{},gguf_file=model.gguf,add_bos_token=True", "{}/model.gguf,add_bos_token=True"]
)
def test_a_gguf_file_with_its_own_tokenizer(arguments, tmp_path):
    reference = write_gguf(tmp_path / "model.gguf")
    lm = LogitpackLM.create_from_arg_string(f"pretrained={arguments.format(tmp_path)}")
    theirs = HFLM(reference, tokenizer=tiny_tokenizer("bos"), add_bos_token=True)
    compare((lm, theirs), "loglikelihood", PAIRS)


def test_degrees_and_numeric_revisions_reach_load(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "logitpack.integrations.lm_eval.arguments.load_from_hub",
        lambda name, hub, **given: calls.append(given) or logitpack.load(name),
    )
    create("backend=neuron,tp_degree=8,dp_degree=3,revision=143000,cache_dir=graphs")
    expected = {"tp_degree": 8, "dp_degree": 3, "revision": 143000, "cache_dir": "graphs"}
    assert calls == [expected | {"backend": "neuron", "tokenizer": None}]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("delta=other", "delta"),
        ("parallelize=True", "parallelize=True; use tp_degree"),
        ("load_in_8bit=True,load_in_4bit=True", "disagree"),
        ("softmax_dtype=bfloat16", "softmax_dtype"),
        ("max_lenght=20", "max_lenght"),
        ("backend=seq2seq", "this model is causal"),
        ("peft=a,adapter=b", "twice"),
        ("enable_thinking=True", "think_end_token"),
        ("prefix_token_id=301", "prefix_token_id"),
        ("add_bos_token=yes", "add_bos_token"),
        ("chat_template_args=mood", "chat_template_args"),
        ("dtype=nn", "dtype"),
        ("device=mps", "device"),
        ("tokenizer=/absent/folder,add_bos_token=True", "/absent/folder"),
    ],
)
def test_other_arguments_are_refused_by_name(arguments, named):
    with pytest.raises(logitpack.InputError, match=named):
        create(arguments)


def test_a_model_and_a_tokenizer_are_needed():
    with pytest.raises(logitpack.InputError, match="pretrained="):
        LogitpackLM()
    with pytest.raises(logitpack.InputError, match="tokenizer="):
        LogitpackLM(tiny_checkpoint("llama", None))


def test_subfolder_tokenizer_and_peft_mean_what_they_do_to_hf(tmp_path):
    folder = tiny_checkpoint("llama")
    inside = LogitpackLM(str(folder.parent), subfolder=folder.name)
    compare((inside, both(folder)[1]), "loglikelihood", PAIRS)

    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny_model("llama"), lora).save_pretrained(tmp_path)
    pair = both(folder, peft=str(tmp_path), tokenizer=str(tiny_checkpoint("llama", "bos")))
    assert compare(pair, "loglikelihood", PAIRS) != ask(inside, "loglikelihood", PAIRS)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
def test_an_adapter_with_added_tokens_scores_as_in_hf(settings, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<tool>", "<done>"])
    tokenizer.save_pretrained(tmp_path)
    tuned = trained("llama", overrides={"vocab_size": len(tokenizer)}, **settings)
    tuned.save_pretrained(tmp_path, save_embedding_layers=not settings)
    pair = both(tiny_checkpoint("llama"), peft=str(tmp_path), tokenizer=str(tmp_path))
    compare(pair, "loglikelihood", [*PAIRS, ("the <tool> ran", "<done>")])


def test_peft_drops_the_embeddings_that_the_tokenizer_lacks_as_in_hf(tmp_path):
    padded = {"vocab_size": VOCAB + 20}
    trained("llama", overrides=padded).save_pretrained(tmp_path)
    compare(both(tiny_checkpoint("llama", **padded), peft=str(tmp_path)), "loglikelihood", PAIRS)


def test_a_model_in_memory_is_used_as_it_is():
    folder = tiny_checkpoint("llama", "bos")
    theirs, loaded = HFLM(str(folder), **REFERENCE), logitpack.load(folder)
    for model in (reference_model(folder), loaded):
        pair = LogitpackLM(model, **FROM_THE_COMMAND), theirs
        compare(pair, "loglikelihood", PAIRS)
        compare(pair, "generate_until", [("the cat", {"max_gen_toks": 5})])
    with pytest.raises(logitpack.InputError, match="dtype cannot apply"):
        LogitpackLM(loaded, dtype="bfloat16")


def test_a_folder_with_only_an_adapter_takes_add_bos_token(tmp_path):
    base = tiny_checkpoint("llama", "bos")
    folder = saved_over(base, tmp_path, trained("llama"))
    for add_bos in (True, False):
        alone = LogitpackLM(str(folder), add_bos_token=add_bos)
        named = LogitpackLM(str(base), peft=str(folder), add_bos_token=add_bos)
        compare((alone, named), "loglikelihood", [("the cat", " sat")])
