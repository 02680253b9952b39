"""Full-size configs are read as transformers reads them. No weights are needed for that."""

import copy
import json

import pytest
import torch
import transformers

from logitpack import loading
from logitpack.backends.compiled.binaries import all_graphs
from logitpack.checkpoints.checkpoint import Checkpoint
from logitpack.checkpoints.files import LazyTensor
from logitpack.families import describe
from logitpack.layers.transformer import Transformer
from logitpack_compiler.lowering import lower
from tests.families.published import PUBLISHED
from tests.support.models import auto_class

LENGTH = 4096


def their_config(name):
    halves = PUBLISHED[name], PUBLISHED[name].get("text_config", PUBLISHED[name])
    if any(each["model_type"] not in transformers.CONFIG_MAPPING for each in halves):
        pytest.skip(f"this version of transformers lacks {name}")
    return transformers.AutoConfig.for_model(**copy.deepcopy(PUBLISHED[name]))


@pytest.mark.parametrize("name", PUBLISHED)
def test_read_as_transformers_reads_it(name):
    family, config = describe(PUBLISHED[name]), their_config(name)
    spelled_out = describe(json.loads(config.to_json_string(use_diff=False)))
    assert spelled_out.architecture == family.architecture

    with torch.device("meta"):
        theirs = auto_class(config).from_config(config)
    ours = Transformer(family.architecture, 1, torch.float32, LENGTH)
    tensors = {key: LazyTensor.of(weight) for key, weight in theirs.named_parameters()}
    tensors |= {key: LazyTensor.of(each) for key, each in theirs.named_buffers() if "scalar" in key}
    if name == "T0_3B":  # transformers 5 ties a T5's head until it loads one
        tensors["lm_head.weight"] = LazyTensor.of(theirs.lm_head.weight)
    Checkpoint(family, ours, tensors)  # refuses a missing, surplus or misshapen weight
    has_one_rotary = len({layer.rotary for layer in family.architecture.layers} - {None}) == 1
    if hasattr(theirs.base_model, "rotary_emb") and has_one_rotary:
        rotary = type(theirs.base_model.rotary_emb)(config)
        length = min(LENGTH, family.architecture.max_positions)
        cos, sin = rotary(torch.zeros(1), torch.arange(length)[None])
        halves = cos[0].chunk(2, 1)[0], sin[0].chunk(2, 1)[0]
        halves = (cos[0], sin[0]) if config.model_type == "gpt_oss" else halves  # each only once
        is_swapped = config.model_type in ("gptj", "codegen")  # sines first, and each only once
        expected = torch.cat((sin[0], cos[0]) if is_swapped else halves, 1)
        found = ours.weights["decoder.positions.angles.0"].compute()[:length]
        # An angle near 4,096 is a multiple of 2 ** -12 in float32.
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["gemma-3-27b", "gemma-4-E2B", "Olmo-3.1-32B"])
def test_each_type_of_layer_turns_as_in_transformers(name):
    config, architecture = (
        their_config(name).get_text_config(),
        describe(PUBLISHED[name]).architecture,
    )
    if not hasattr(config, "rope_parameters"):
        pytest.skip("transformers 4 has a module for each type of layer")
    with torch.device("meta"):
        kind = type(transformers.AutoModel.from_config(config).rotary_emb)
    ours = Transformer(architecture, 1, torch.float32, LENGTH)
    for layer_type, layer in dict(
        zip(config.layer_types, architecture.layers, strict=True)
    ).items():
        cos, sin = kind(config)(torch.zeros(1), torch.arange(LENGTH)[None], layer_type)
        expected = torch.cat([cos[0].chunk(2, 1)[0], sin[0].chunk(2, 1)[0]], 1)
        table = ours.decoder.positions.rotaries.index(layer.rotary)
        found = ours.weights[f"decoder.positions.angles.{table}"].compute()
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


def planned(name, folder, **options):
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name]))
    return loading.plan(folder, **options)


@pytest.mark.filterwarnings("error:config.json sets")
@pytest.mark.parametrize("name", PUBLISHED)
def test_it_can_be_planned(name, tmp_path):
    assert planned(name, tmp_path, backend="torch").architecture.vocab > 30000


@pytest.mark.slow
@pytest.mark.parametrize(("name", "degree"), [("gemma-4-E2B", 2), ("gemma-4-31B", 8)])
def test_gemma_4_fits_inferentia2_and_lowers(name, degree, tmp_path):
    """`lower` refuses any operator that the chip's compiler is not known to take."""
    engine_config = planned(name, tmp_path, backend="neuron", buckets=[512], max_length=1024)
    assert engine_config.layout.tp_degree == degree
    graphs = all_graphs(engine_config)
    for graph in [*graphs[:3], graphs[-1]]:
        assert lower(graph).code


def windows(name):
    return [layer.window for layer in describe(PUBLISHED[name]).architecture.layers]


def test_windows():
    assert windows("Mistral-7B-v0.1") == [4096] * 32
    assert windows("Mistral-7B-v0.3") == [None] * 32
    assert windows("Qwen2.5-0.5B") == [None] * 24
    assert windows("Phi-3-mini-4k") == [2047] * 32
    assert windows("gemma-2-9b") == [4096, None] * 21
    assert windows("gemma-3-1b") == ([512] * 5 + [None]) * 4 + [512] * 2
    assert windows("gpt-neo-125m") == [None, 256] * 6


def test_gemma_3_has_a_rotary_for_each_kind_of_layer():
    layers = describe(PUBLISHED["gemma-3-1b"]).architecture.layers
    assert {(layer.window, layer.rotary.theta) for layer in layers} == {(512, 1e4), (None, 1e6)}


@pytest.mark.parametrize(
    ("name", "limit", "stretches"),
    [
        ("Llama-3.2-1B", 131072, False),
        ("Qwen2.5-0.5B with YaRN", 32768, True),
        ("Phi-3.5-mini", 4096, False),
        ("phi-4", 16384, False),
        ("bloom-1b7", 4096, True),
        ("T0_3B", 512, True),
    ],
)
def test_limits(name, limit, stretches):
    architecture = describe(PUBLISHED[name]).architecture
    assert (architecture.max_positions, architecture.stretches) == (limit, stretches)


def test_only_the_original_t5_scales_its_logits():
    assert describe(PUBLISHED["t5-small"]).architecture.logit_scale == 512**-0.5
    assert describe(PUBLISHED["T0_3B"]).architecture.logit_scale == 1
