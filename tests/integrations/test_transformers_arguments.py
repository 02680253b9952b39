"""The adapters follow `SamplingParams`, and need no edit when it gains a field."""

from logitpack.integrations.transformers_arguments import generate_options, unsupported_settings
from logitpack.options import SAMPLING_OPTIONS


def test_a_new_sampling_option_with_a_name_of_transformers_is_passed_on(monkeypatch):
    settings = {"min_new_tokens": 0, "typical_p": 0.5}
    assert unsupported_settings(settings, do_sample=True) == {"typical_p": 1}
    assert "typical_p" not in generate_options(settings, 0.7, 1)

    monkeypatch.setitem(SAMPLING_OPTIONS, "typical_p", SAMPLING_OPTIONS["top_p"])
    assert not unsupported_settings(settings, do_sample=True)
    assert generate_options(settings, 0.7, 1)["typical_p"] == 0.5
    assert generate_options(settings, 0, 1)["typical_p"] == 1  # Greedy search ignores it.
