from lm_eval.utils import RemoteTokenizer


def test_lm_eval_s_remote_tokenizer_equals_the_local_one(server, model):
    remote, local = RemoteTokenizer(f"{server.url}/v1/completions"), model.tokenizer
    text = "the cät , sat </s> 猫\n"
    assert remote.encode(text) == local.encode(text, add_special_tokens=False)
    assert remote.decode(remote.encode(text)) == text
    assert (remote.bos_token_id, remote.eos_token_id) == (local.bos_token_id, local.eos_token_id)
    assert remote.tokenizer_info["chat_template"] == local.chat_template
