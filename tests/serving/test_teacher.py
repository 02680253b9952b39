"""The server as a teacher for distillation, through TRL's own client."""

import numpy as np
import pytest

from logitpack.serving import Settings
from tests.serving.support import serve_thread
from tests.support.models import reference_logits

vllm_client = pytest.importorskip("trl.generation.vllm_client")


def test_trl_gets_the_teacher_s_distribution_at_its_temperature(model, folder, monkeypatch):
    # The client insists that vLLM is installed, though only sending weights needs it.
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    sequences, starts = [[5, 6, 7, 8, 9], [5, 6, 7, 200]], [2, 3]
    with serve_thread(model, Settings(tempers_prompt_logprobs=True)) as server:
        client = vllm_client.VLLMClient(base_url=server.url)
        with client.session:
            found = client.get_sequence_logprobs(sequences, starts, 100, temperature=2.0)
    for index, (ids, start) in enumerate(zip(sequences, starts, strict=True)):
        expected = (reference_logits(folder, ids)[start - 1 : -1] / 2).log_softmax(1)
        np.testing.assert_allclose(found["logprobs"][index], expected.topk(100).values, atol=1e-4)
        listed = np.take_along_axis(
            expected.numpy(), np.array(found["logprob_token_ids"][index]), 1
        )
        np.testing.assert_allclose(found["logprobs"][index], listed, atol=1e-4)
        own = expected[range(len(expected)), ids[start:], None]
        np.testing.assert_allclose(found["actual_logprobs"][index], own, atol=1e-4)
