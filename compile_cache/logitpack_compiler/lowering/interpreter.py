"""Steps through an exported program, replacing each ATen operator by HLO."""

import inspect
import operator
from collections.abc import Mapping
from functools import cache
from typing import Any

from torch import Tensor, fx

from logitpack_compiler.errors import CompileError
from logitpack_compiler.hlo import values as hlo
from logitpack_compiler.hlo.values import Value
from logitpack_compiler.lowering import elementwise, indexing, ranking, reductions, structure
from logitpack_compiler.lowering.rules import RULES, Call, on_chip

_RULE_MODULES = (elementwise, indexing, ranking, reductions, structure)  # importing fills RULES
_CHECKS = {"_assert_tensor_metadata"}  # export has already made them
_signature = cache(inspect.signature)


class Interpreter:
    def __init__(self, placeholders: Mapping[fx.Node, Value], replicas: int) -> None:
        self._values: dict[fx.Node, Any] = dict(placeholders)
        self._replicas = replicas
        # HLO has no views, so what shared memory with a tensor changed in place cannot be read.
        self.overwritten: set[fx.Node] = set()

    def run(self, graph: fx.Graph) -> list[Value]:
        for node in graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            try:
                self._values[node] = self._lower(node)
            except CompileError as error:
                raise CompileError(f"{node.target}{_module_of(node)}: {error}") from None
        return list(self._read(graph.output_node().args[0]))

    def _lower(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            results, index = self._read(node.args)
            return results[index]
        name = str(node.target).partition(".")[2]  # as in "add.Tensor"
        family = name.partition(".")[0]
        if family in _CHECKS:
            return None
        rule = RULES.get(name) or RULES.get(family)
        if rule is None:
            raise CompileError("this operator has no lowering to those that the chip supports")

        expected = node.meta["val"]
        examples = [expected] if isinstance(expected, Tensor) else expected
        call = Call(tuple(examples[0].shape), on_chip(examples[0].dtype), self._replicas)
        arguments, keywords = self._read(node.args), self._read(node.kwargs)
        try:
            _signature(rule).bind(call, *arguments, **keywords)
        except TypeError as error:
            raise CompileError(f"this form of the operator has no lowering ({error})") from None
        results = rule(call, *arguments, **keywords)
        if family == "index_copy_":
            self._overwrite(expected)
        if isinstance(expected, Tensor):
            return _fitted(results, expected)
        return [_fitted(*pair) for pair in zip(results, expected, strict=True)]

    def _read(self, arguments: Any) -> Any:
        def value_of(node: fx.Node) -> Any:
            if node in self.overwritten:
                raise CompileError("a tensor is read after another view of it was changed in place")
            return self._values[node]

        return fx.map_arg(arguments, value_of)

    def _overwrite(self, changed: Tensor) -> None:
        for node in self._values:
            example = node.meta.get("val")
            for each in example if isinstance(example, list | tuple) else [example]:
                if isinstance(each, Tensor) and each.untyped_storage() is changed.untyped_storage():
                    self.overwritten.add(node)


def _fitted(value: Value, example: Tensor) -> Value:
    if value.shape != tuple(example.shape):
        raise CompileError(f"the lowering gives shape {value.shape}, not {tuple(example.shape)}")
    return hlo.convert(value, on_chip(example.dtype))


def _module_of(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f" in {paths[-1]}" if paths else ""
