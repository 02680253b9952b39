"""Arithmetic, comparisons and activations."""

import math
from functools import partial
from typing import Any

import torch

from logitpack_compiler.errors import CompileError
from logitpack_compiler.hlo import values as hlo
from logitpack_compiler.hlo.values import Number, Value
from logitpack_compiler.lowering.rules import Call, lowers, widened

Operand = Value | Number

_BINARY = {
    "multiply": ("mul",),
    "divide": ("div.Tensor", "div.Scalar"),
    "maximum": ("maximum", "max.other", "clamp_min"),
    "minimum": ("minimum", "min.other", "clamp_max"),
    "and": ("__and__", "bitwise_and", "logical_and"),
    "or": ("__or__", "bitwise_or", "logical_or"),
}
_UNARY = {
    "abs": ("abs",),
    "cosine": ("cos",),
    "exponential": ("exp",),
    "floor": ("floor",),
    "log": ("log",),
    "logistic": ("sigmoid",),
    "not": ("bitwise_not", "logical_not"),
    "rsqrt": ("rsqrt",),
    "sine": ("sin",),
    "sqrt": ("sqrt",),
    "tanh": ("tanh",),
}
# Abramowitz and Stegun 7.1.26, highest power first: erfc within 1.5e-7.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _binary(opcode: str, call: Call, left: Operand, right: Operand) -> Value:
    # A Python number must not be rounded to 16 bits before it is used.
    has_number = not (isinstance(left, Value) and isinstance(right, Value))
    dtype = widened(call.dtype) if has_number else call.dtype
    return hlo.binary(opcode, hlo.convert(left, dtype), right)


def _unary(opcode: str, call: Call, x: Value) -> Value:
    return hlo.unary(opcode, hlo.convert(x, widened(call.dtype)))


def _compare(direction: str, _: Call, left: Value, right: Operand) -> Value:
    def example(x: Value) -> torch.Tensor:
        return torch.empty([1] * x.rank, dtype=x.dtype, device="meta")

    dtype = torch.result_type(example(left), example(right) if isinstance(right, Value) else right)
    return hlo.compare(direction, hlo.convert(left, dtype), right)


for _opcode, _names in _BINARY.items():
    lowers(*_names)(partial(_binary, _opcode))
for _opcode, _names in _UNARY.items():
    lowers(*_names)(partial(_unary, _opcode))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(_name)(partial(_compare, _name.upper()))


@lowers("add")
def add(call: Call, left: Value, right: Operand) -> Value:
    return _binary("or" if call.dtype == torch.bool else "add", call, left, right)


@lowers("sub")
def subtract(call: Call, left: Value, right: Operand) -> Value:
    return _binary("subtract", call, left, right)


@lowers("rsub")
def subtract_from(call: Call, right: Value, left: Operand) -> Value:
    return _binary("subtract", call, left, right)


@lowers("neg")
def negate(_: Call, x: Value) -> Value:
    return x * -1


@lowers("reciprocal")
def reciprocal(call: Call, x: Value) -> Value:
    return _binary("divide", call, 1, x)


@lowers("remainder")
def remainder(call: Call, left: Value, right: Operand) -> Value:
    """PyTorch's has the sign of the divisor, and HLO's that of the dividend."""
    rest = _binary("remainder", call, left, right)
    divisor = hlo.convert(right, rest.dtype)
    opposed = hlo.compare("NE", hlo.compare("LT", rest, 0), hlo.compare("LT", divisor, 0))
    return hlo.select(hlo.binary("and", opposed, hlo.compare("NE", rest, 0)), rest + divisor, rest)


@lowers("floor_divide")
def floor_divide(call: Call, left: Value, right: Operand) -> Value:
    if call.dtype != torch.int32:
        raise CompileError("only integers can be divided with rounding")
    return (hlo.convert(left, call.dtype) - remainder(call, left, right)) / right


@lowers("clamp")
def clamp(call: Call, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else _binary("maximum", call, x, low)
    return x if high is None else _binary("minimum", call, x, high)


@lowers("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def where(call: Call, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return hlo.select(condition, hlo.convert(chosen, call.dtype), otherwise)


@lowers("masked_fill")
def masked_fill(call: Call, x: Value, mask: Value, filling: Operand) -> Value:
    return where(call, mask, filling, x)


@lowers("to", "_to_copy", "type_as")
def cast(_: Call, x: Value, *__: Any, **___: Any) -> Value:
    return x


@lowers("relu")
def relu(_: Call, x: Value) -> Value:
    return hlo.binary("maximum", x, 0)


@lowers("silu")
def silu(_: Call, x: Value) -> Value:
    x = hlo.convert(x, torch.float32)
    return x * hlo.unary("logistic", x)


@lowers("softplus")
def softplus(_: Call, x: Value) -> Value:
    x = hlo.convert(x, torch.float32)
    small = hlo.unary("exponential", hlo.unary("abs", x) * -1)
    # The chip has no log1p, and adding 1 would round a small number away.
    series = small * (small * (small * (small * -0.25 + 1 / 3) - 0.5) + 1)
    log1p = hlo.select(hlo.compare("LT", small, 0.03), series, hlo.unary("log", small + 1))
    return hlo.binary("maximum", x, 0) + log1p


@lowers("gelu")
def gelu(_: Call, x: Value, approximate: str = "none") -> Value:
    x = hlo.convert(x, torch.float32)
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is logistic(2u)
        return x * hlo.unary("logistic", x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    t = hlo.constant(1, x.dtype) / (hlo.unary("abs", x) * (_ERFC_SCALE / math.sqrt(2)) + 1)
    series = t * _ERFC_TERMS[0]
    for term in _ERFC_TERMS[1:]:
        series = (series + term) * t
    tail = series * hlo.unary("exponential", x * x * -0.5) * 0.5  # of the normal, beyond |x|
    return x * hlo.select(hlo.compare("LT", x, 0), tail, hlo.constant(1, x.dtype) - tail)
