from dataclasses import dataclass

import pytest
import torch

from logitpack_compiler.store import Identity, difference

STORED = {"width": 48, "gated": True, "layers": [{"scale": 0.25}, {"scale": 0.5}], "encoder": None}


@pytest.mark.parametrize(
    ("current", "found"),
    [
        (STORED, None),
        (STORED | {"added": 3, "experts": None}, None),
        ({"width": 48, "is_gated": True}, None),
        ({"width": 48, "feed_forward": {"gated": True}}, None),
        (STORED | {"layers": [{"scale": 0.25}, {"scale": 0.5 + 1e-16, "added": 1}]}, None),
        (STORED | {"width": 64}, "width 48, not 64"),
        (STORED | {"layers": [{"scale": 0.25}]}, "2 layers, not 1"),
        (STORED | {"layers": [{"scale": 0.25}, {"scale": 0.6}]}, "scale 0.5, not 0.6"),
        (STORED | {"experts": {"count": 8}}, "no experts"),
        (STORED | {"encoder": {}}, "encoder None, not {}"),
    ],
)
def test_a_model_is_recognised_across_changes_to_its_fields(current, found):
    assert difference(STORED, current) == found


def test_both_spellings_of_an_identity_give_the_same_description():
    @dataclass
    class Renamed:
        caps: tuple

    settings = {"dtype": torch.float32, "tp_degree": 1, "max_length": 8}
    new = Identity(settings | {"architecture": Renamed((float("inf"), -1.5, "a"))}, None, "abc")
    old = (
        "Architecture(caps=(inf, -1.5, 'a')) "
        "Layout(dtype=torch.float32, tp_degree=1, max_length=8) abc"
    )
    assert Identity.parse(str(new)).model == Identity.parse(old).model
    assert Identity.parse(old).source == "abc"


@pytest.mark.parametrize("text", ["", "model", "selftest on 2: abc", "{", "{}", "a b c", "1, 2 c"])
def test_other_text_describes_no_model(text):
    assert Identity.parse(text) is None
