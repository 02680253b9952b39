"""Scripts in the manner of transformers-neuronx, against transformers' answers."""

import functools
import random

import pytest
import torch
import transformers

import logitpack
from logitpack.integrations import transformers_neuronx as tnx
from tests.support.configs import VOCAB
from tests.support.models import reference_logits, reference_model, tiny_checkpoint

ROWS = [[5, 9, 33, 4, 8], [5, 9, 41], [200, 14, 15, 16]]
LEFT = torch.tensor([[0] * (5 - len(row)) + row for row in ROWS])
RIGHT = torch.tensor([row + [0] * (5 - len(row)) for row in ROWS])
STARTS = torch.tensor([0, 2, 1], dtype=torch.int32)
RIGHT_CACHE_IDS = torch.arange(5) * (RIGHT != 0)
close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def loaded(family, options=(), **neuron_config):
    model = tnx.NeuronAutoModelForCausalLM.from_pretrained(
        tiny_checkpoint(family), neuron_config=tnx.NeuronConfig(**neuron_config), **dict(options)
    )
    model.to_neuron()
    return model


def expected(family, ids):
    return reference_logits(tiny_checkpoint(family), ids)


def greedy(family, ids, count, **options):
    model = reference_model(tiny_checkpoint(family))
    return model.generate(torch.tensor([ids]), max_new_tokens=count, **options)[
        0, len(ids) :
    ].tolist()


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral"])
def test_all_logits_of_a_left_padded_batch_take_one_forward(family):
    options = {"tp_degree": 8, "n_positions": [32, 64], "batch_size": 3, "amp": "f32"}
    tuning = {"attention_layout": "BSH", "group_query_attention": tnx.GQA.REPLICATED_HEADS}
    model = loaded(
        family, options | {"context_length_estimate": 5}, output_all_logits=True, **tuning
    )
    logits = model(LEFT, torch.arange(5), STARTS)
    assert (logits.shape, model.runtime.stats.forwards) == ((3, 5, VOCAB), 1)
    for row, start, found in zip(ROWS, STARTS, logits, strict=True):
        close(found[start:], expected(family, row))
        assert not found[:start].any()
    close(model(LEFT[:1]), logits[:1])  # not the batch size that it was made for
    close(model(LEFT[:, :1]), torch.cat([expected(family, [ids[0]]) for ids in LEFT]))


@pytest.mark.parametrize("all_logits", [False, True])
def test_any_mix_of_steps_chunks_and_rewinds_equals_the_whole_sequence(all_logits):
    model, rng = loaded("gpt2", output_all_logits=all_logits), random.Random(0)
    fed = torch.zeros(3, 0, dtype=torch.long)
    for _ in range(25):
        first, count = max(fed.shape[1] - rng.choice([0, 0, 0, 1, 3]), 0), rng.choice([1, 1, 2, 4])
        ids = torch.tensor([[rng.randrange(VOCAB) for _ in range(count)] for _ in range(3)])
        fed = torch.cat([fed[:, :first], ids], 1)
        logits = model(ids, torch.arange(first, first + count, dtype=torch.int32), STARTS)
        wanted = torch.zeros(*fed.shape, VOCAB)
        for row, start in enumerate(STARTS):
            if start < fed.shape[1]:
                wanted[row, start:] = expected("gpt2", fed[row, start:])
        close(logits, wanted[:, first:] if all_logits and count > 1 else wanted[:, -1])


def test_right_padding_is_marked_by_the_largest_cache_id():
    model = loaded("gpt2", padding_side="right", output_all_logits=True)
    logits = model(RIGHT, RIGHT_CACHE_IDS, torch.arange(3))
    stepped = model(torch.full((3, 1), 77), torch.tensor([[5], [3], [4]]), torch.arange(3))
    for row, whole, last in zip(ROWS, logits, stepped, strict=True):
        close(torch.cat([whole[: len(row)], last[None]]), expected("gpt2", [*row, 77]))
        assert not whole[len(row) :].any()


def test_with_continuous_batching_start_ids_name_sequences():
    batching = tnx.ContinuousBatchingConfig(batch_size_for_shared_caches=4)
    model = loaded("llama", continuous_batching=batching)
    model(RIGHT[:2], RIGHT_CACHE_IDS[:2], torch.tensor([3, 0]))
    model(RIGHT[2:], RIGHT_CACHE_IDS[2:], torch.tensor([0]))  # takes the place of the second
    logits = model(torch.tensor([[70], [71]]), torch.tensor([[4], [5]]), torch.tensor([0, 3]))
    close(logits[0], expected("llama", [*ROWS[2], 70])[-1])
    close(logits[1], expected("llama", [*ROWS[0], 71])[-1])
    with pytest.raises(logitpack.InputError, match="a different sequence for each row"):
        model(RIGHT[:2], RIGHT_CACHE_IDS[:2], torch.tensor([1, 1]))


def test_reorder_cache_moves_rows_with_their_padding():
    model = loaded("gpt2", cast_logits_dtype="float16")
    model(LEFT, None, STARTS)
    model.reorder_cache(torch.tensor([1, 1, 0]))
    logits = model(torch.full((3, 1), 77), torch.tensor([5]))
    close(
        logits,
        torch.stack([expected("gpt2", [*ROWS[i], 77])[-1] for i in (1, 1, 0)]).half(),
        atol=1e-2,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((LEFT[:, :1], torch.tensor([7])), "start at 7, but only 5 tokens"),
        ((LEFT[:, :2], torch.tensor([2, 4])), "must rise by one"),
        ((LEFT, torch.arange(4)), "cache_ids must have shape"),
        ((LEFT, None, STARTS[:2]), "start_ids must hold 3"),
        ((LEFT.float(),), "tensor of integers"),
        ((LEFT[0],), "input_ids must have shape"),
        ((LEFT + VOCAB,), "token id"),
        ((LEFT.repeat(1, 4),), "max_length is 16"),
    ],
)
def test_a_bad_call_is_refused_and_loses_nothing(arguments, message):
    model = loaded("gpt2", {"n_positions": 16})
    model(LEFT, None, STARTS)
    with pytest.raises(logitpack.InputError, match=message):
        model(*arguments)
    logits = model(torch.full((3, 1), 77), torch.tensor([5]), STARTS)
    close(logits[1], expected("gpt2", [*ROWS[1], 77])[-1])


@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral"])
def test_sample_fills_a_finished_row_with_eos(family):
    eos = greedy(family, ROWS[1], 3)[-1]
    starts = (None, STARTS) if family == "llama" else (STARTS,)
    sampled = loaded(family).sample(LEFT, 14, *starts, top_k=1, eos_token_override=eos)
    assert torch.equal(sampled[:, :5], LEFT)
    for row, found in zip(ROWS, sampled[:, 5:].tolist(), strict=True):
        assert found == (greedy(family, row, 9, eos_token_id=eos) + [eos] * 9)[:9]


def test_sample_of_the_older_families_never_draws_eos():
    model = loaded("opt", {"n_positions": 14})
    eos = model.config.eos_token_id = greedy("opt", ROWS[0], 2)[-1]
    sampled = model.sample(LEFT, 14, STARTS, 1)
    for row, found in zip(ROWS, sampled[:, 5:].tolist(), strict=True):
        assert found == greedy("opt", row, 9, eos_token_id=eos, min_new_tokens=9)


def test_gpt2_continues_each_prompt_until_the_batch_is_full():
    torch.manual_seed(0)
    model = loaded("gpt2", {"batch_size": 4})
    sampled, scores = model.sample(LEFT[:2], 12, start_ids=STARTS[:2], output_scores=True)
    assert torch.equal(sampled[:, :5], LEFT[[0, 0, 1, 1]])
    assert len(sampled.unique(dim=0)) == 4
    wanted = expected("gpt2", sampled[3, 2:-1])[-7:]
    wanted[:, model.config.eos_token_id] = -torch.inf
    close(torch.stack(scores)[:, 3], wanted)


def test_sample_streams_and_stops_on_request():
    class Streamer(list):
        put = list.append

        def end(self):
            self.ended = True

    streamer = Streamer()
    options = {"streamer": streamer, "stopping_criteria_list": [lambda *_: len(streamer) == 18]}
    model = loaded("llama", padding_side="right")
    sampled = model.sample(RIGHT, 60, RIGHT_CACHE_IDS, top_k=1, **options)
    assert streamer.ended
    assert torch.equal(torch.cat(streamer, 1), sampled[:, 5:])
    assert sampled[1, 5:].tolist() == greedy("llama", ROWS[1], 18)


@pytest.mark.filterwarnings("ignore:logitpack's decoder lacks beam search")
@pytest.mark.parametrize("beams", [1, 2])
def test_the_adapter_generates_as_transformers_does(beams):
    folder = tiny_checkpoint("llama")
    config = transformers.AutoConfig.from_pretrained(folder)
    adapter = tnx.HuggingFaceGenerationModelAdapter(config, loaded("llama", output_all_logits=True))
    adapter.reset_generation()
    options = {"max_length": 11, "output_scores": True, "return_dict_in_generate": True}
    ours, theirs = (
        model.generate(
            input_ids=LEFT, attention_mask=(LEFT != 0).long(), num_beams=beams, **options
        )
        for model in (adapter, reference_model(folder))
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    close(ours.scores, theirs.scores)


def test_the_adapter_can_be_called_with_cache_ids():
    model = loaded("llama")
    adapter = tnx.HuggingFaceGenerationModelAdapter(model.config, model)
    (logits,) = adapter(LEFT, torch.arange(5), STARTS)
    close(logits[1], expected("llama", ROWS[1])[-1:])


def test_harmless_keywords_change_nothing():
    options = {"prefixed_length": 0, "prompt_batch_size": 1, "reorder_cache": True, "tag": "a"}
    options |= {"init_n_active_tokens": 4, "safe_serialization": True, "local_files_only": True}
    model = loaded("gpt2", options, has_pre_attention_norm=True, use_2d_cache_ids=True)
    close(model(RIGHT, RIGHT_CACHE_IDS)[1], expected("gpt2", ROWS[1])[-1])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_malformed_call_of_sample_is_named(family):
    model = loaded(family)
    for name, value in [
        ("input_ids", None),
        ("input_ids", LEFT[0]),
        ("start_ids", "abc"),
        ("temperature", 0),
        ("temperature", None),
        ("top_k", -1),
        ("top_p", 2),
        ("eos_token_override", "</s>"),
        ("stopping_criteria_list", 3),
        ("streamer", print),
    ]:
        with pytest.raises(logitpack.InputError, match=name):
            model.sample(**{"input_ids": LEFT, "sequence_length": 8, name: value})


def test_keywords_become_those_of_load():
    options = {"amp": "bf16", "n_positions": 64, "batch_size": [1, 4]}
    info = loaded("llama", options | {"context_length_estimate": [8, 16]}).runtime.info
    assert (info["dtype"], info["max_length"]) == ("bfloat16", 64)
    assert [tokens for tokens, _ in info["buckets"]] == [32, 64]


@pytest.mark.parametrize(
    ("attempt", "named"),
    [
        (lambda: tnx.NeuronConfig(log_softmax_scores=True), "log_softmax_scores"),
        (lambda: tnx.QuantizationConfig(quant_dtype="f8e4m3fn"), "quant_dtype"),
        (lambda: tnx.QuantizationConfig(quantize_attn=False), "quantize_attn"),
        (lambda: tnx.GenerationConfig(do_sample=True), "on_device_generation"),
        (lambda: tnx.NeuronConfig(output_al_logits=True), "output_al_logits"),
        (lambda: loaded("llama", {"prefixed_length": 4}), "prefixed_length"),
        (lambda: loaded("llama", {"amp": "f16-u8-f32"}), "amp must be one of"),
        (lambda: tnx.NeuronConfig(continuous_batching=3), "ContinuousBatchingConfig"),
        (lambda: tnx.HuggingFaceGenerationModelAdapter(None, loaded("llama")), "config"),
        (lambda: loaded("t5"), "encoder"),
        (lambda: loaded("llama")(LEFT, input_embeddings=LEFT), "input_embeddings"),
        (lambda: loaded("llama").sample(LEFT, 9, min_p=0.1), "min_p"),
        (lambda: loaded("llama").enable_speculative_decoder(4), "enable_speculative_decoder"),
        (lambda: tnx.LlamaForSampling.from_pretrained(tiny_checkpoint("llama"))(LEFT), "to_neuron"),
    ],
)
def test_what_is_lacking_is_named(attempt, named):
    with pytest.raises(logitpack.Error, match=named):
        attempt()


@pytest.mark.parametrize("all_logits", [False, True])
def test_stepping_with_cache_ids_computes_only_the_new_tokens(all_logits):
    model, first = loaded("llama", output_all_logits=all_logits), 5
    model(LEFT, torch.arange(5), STARTS)
    for count in (1, 1, 4, 1, 3):
        before = model.runtime.stats.tokens_computed
        model(torch.full((3, count), 7), torch.arange(first, first + count), STARTS)
        assert model.runtime.stats.tokens_computed - before == 3 * count
        first += count
