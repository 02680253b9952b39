"""The largest sizes that a config may give. Each is far above those of any published model.

Describing a model takes time and memory in proportion to its sizes, before any weight is read.
"""

LAYERS = 2**10
HEADS = 2**10
HEAD_SIZE = 2**12
EXPERTS = 2**12  # In one layer.
ALL_EXPERTS = 2**18  # In all the layers together.
WIDTH = 2**20
VOCABULARY = 2**22
LABELS = 2**20
POSITIONS = 2**27
LEARNED_POSITIONS = 2**20
ANY_SIZE = 2**31 - 1  # This is for sizes that cost nothing, such as a window's.

BY_KEY = {
    key: limit
    for keys, limit in [
        ("num_hidden_layers n_layer num_layers num_decoder_layers num_kv_shared_layers", LAYERS),
        ("num_attention_heads n_head num_heads num_key_value_heads", HEADS),
        ("num_global_key_value_heads linear_num_key_heads linear_num_value_heads", HEADS),
        ("head_dim global_head_dim d_kv linear_key_head_dim linear_value_head_dim", HEAD_SIZE),
        ("hidden_size_per_layer_input linear_conv_kernel_dim", HEAD_SIZE),
        ("relative_attention_num_buckets", HEAD_SIZE),
        ("num_experts num_local_experts", EXPERTS),
        ("hidden_size n_embd n_embed d_model word_embed_proj_dim projection_dim", WIDTH),
        ("intermediate_size n_inner ffn_dim d_ff", WIDTH),
        ("moe_intermediate_size shared_expert_intermediate_size", WIDTH),
        ("vocab_size", VOCABULARY),
        ("num_labels", LABELS),
        ("max_position_embeddings original_max_position_embeddings", POSITIONS),
        ("n_positions seq_length", POSITIONS),
    ]
    for key in keys.split()
}
