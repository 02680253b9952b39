"""A manifest's `identity`: which model its graphs are for, and which source defined them.

Only an equal identity allows a warm start. The description inside it serves to recognise a model
that another release compiled. No binary is ever chosen by that description, only by its HLO.
"""

import ast
import json
import math
from dataclasses import dataclass, fields, is_dataclass
from typing import Any


@dataclass(frozen=True)
class Identity:
    model: dict[str, Any]  # the architecture, dtype and so on, under keys that never change
    layout: Any  # the buckets and other sizes, whose defaults may differ between releases
    source: str  # a digest of the source that defines the graphs

    def __str__(self) -> str:
        return json.dumps(self, default=_as_json)

    @classmethod
    def parse(cls, text: str) -> "Identity | None":
        """Dataclasses come back as dicts. Gives None for text that describes no model."""
        try:
            stored = json.loads(text) if text.startswith("{") else _from_release_0_1(text)
            return cls(stored["model"], stored["layout"], stored["source"])
        except (SyntaxError, ValueError, KeyError, TypeError):
            return None


def difference(stored: Any, current: Any, name: str = "") -> str | None:
    """The first way in which two descriptions are of different models, such as "width 48, not 64".

    Releases add, rename and remove fields, so a field that only one side has is not compared. The
    exception is a whole new part, such as experts, which the stored model cannot have had.
    """
    if isinstance(stored, dict) and isinstance(current, dict):
        for key in current:
            if key in stored and (found := difference(stored[key], current[key], key)):
                return found
        if stored.keys() <= current.keys():  # Otherwise the part may be old fields, regrouped.
            parts = (key for key in current if key not in stored and isinstance(current[key], dict))
            return next((f"no {key}" for key in parts), None)
        return None
    if isinstance(stored, list) and isinstance(current, list):
        if len(stored) != len(current):
            return f"{len(stored)} {name}, not {len(current)}"
        found_in_items = (difference(*pair, name) for pair in zip(stored, current, strict=True))
        return next(filter(None, found_in_items), None)
    if isinstance(stored, float) and isinstance(current, float) and math.isclose(stored, current):
        return None
    return None if stored == current else f"{name} {stored}, not {current}"


def _as_json(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return str(value)


def _from_release_0_1(text: str) -> dict[str, Any]:
    """That release wrote two Python reprs and a digest: `Architecture(...) Layout(...) DIGEST`."""
    reprs, _, source = text.rpartition(" ")
    parsed = ast.parse(reprs.replace(") Layout(", "), Layout("), mode="eval")
    architecture, layout = _value_of(parsed.body)
    model = {key: layout[key] for key in ("dtype", "tp_degree", "max_length")}
    return {"model": {"architecture": architecture, **model}, "layout": layout, "source": source}


def _value_of(node: ast.expr) -> Any:
    """Reads a repr as plain data, without running it."""
    match node:
        case ast.Call(keywords=keywords):
            return {keyword.arg: _value_of(keyword.value) for keyword in keywords}
        case ast.Tuple(elts=items):
            return [_value_of(item) for item in items]
        case ast.Attribute():  # such as torch.float32
            return ast.unparse(node)
        case ast.Name(id=name):  # inf or nan
            return float(name)
    return ast.literal_eval(node)
