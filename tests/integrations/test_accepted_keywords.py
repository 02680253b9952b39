"""The adapters take the keywords that the manual lists, including those that they ignore."""

from logitpack.integrations.lm_eval import LogitpackLM
from logitpack.integrations.transformers_neuronx import LlamaForSampling, NeuronConfig
from tests.support.models import tiny_checkpoint

LOADING = {"backend": "torch", "dtype": "float32", "tp_degree": 1, "dp_degree": 1, "max_length": 16}
LOADING |= {"buckets": [8], "device": "cpu", "layers_per_graph": 1, "revision": None}


def test_transformers_neuronx_takes_its_tuning_keywords_beside_those_of_load(tmp_path):
    tuning = """all_reduce_dtype attention_layout attn_output_transposed bf16_rms_norm cache_layout
        collectives_layout compilation_worker_count duplicate_q_weight_sos fuse_mlp fuse_qkv
        fused_rmsnorm_mlp fused_rmsnorm_qkv group_query_attention
        mlp_in_weight_tiling_permute_order mlp_out_weight_tiling_permute_order
        mlp_out_weight_transpose on_device_embedding qkv_tiling sequence_parallel_norm
        sequence_parallel_norm_threshold shard_over_sequence weight_tiling"""
    config, folder = NeuronConfig(**dict.fromkeys(tuning.split(), True)), tiny_checkpoint("llama")
    theirs = {"amp": "f32", "n_positions": [8, 16], "batch_size": 2, "context_length_estimate": 4}
    theirs |= {"unroll": 1, "context_unroll": 1, "neuron_config": config}
    ours = LOADING | {"cache_dir": tmp_path, "tokenizer": folder, "add_bos": True}
    model = LlamaForSampling.from_pretrained(folder, **theirs, **ours)
    model.to_neuron()
    assert (model.runtime.max_length, model.config.batch_size, model.config.amp) == (16, 2, "f32")


def test_lm_eval_takes_hfs_model_args_beside_the_keywords_of_load(tmp_path):
    theirs = {"attn_implementation": "eager", "batch_size": 4, "max_batch_size": 8}
    theirs |= {"logits_cache": True, "low_cpu_mem_usage": True, "offload_folder": str(tmp_path)}
    theirs |= {"trust_remote_code": True, "use_fast_tokenizer": True, "softmax_dtype": "float32"}
    folder = str(tiny_checkpoint("llama"))
    model = LogitpackLM(folder, tokenizer=folder, cache_dir=tmp_path, **theirs, **LOADING)
    assert model.max_length == 16
