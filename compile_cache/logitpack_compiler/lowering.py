"""Turns a PyTorch module into HLO.

The module is exported on the meta device, with no decompositions. Each ATen operator is then
replaced by its rule in `operators`, and one that has no rule is an error that names it.
"""

import inspect
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from logitpack_compiler import hlo
from logitpack_compiler.errors import CompileError
from logitpack_compiler.graph import Graph, Port, Program
from logitpack_compiler.hlo import ELEMENT_TYPES, Value, walk, write_module
from logitpack_compiler.operators import RULES, Call, on_chip

_EXPORT_LOCK = threading.Lock()  # An export changes PyTorch's global state while it runs.
_signature = cache(inspect.signature)


def lower(graph: Graph) -> Program:
    """The program's `code` is a serialised `HloModuleProto`."""
    try:
        return _lower(graph)
    except CompileError as error:
        raise CompileError(f"cannot lower {graph.name}: {error}") from error.__cause__


def _lower(graph: Graph) -> Program:
    _check_ports(graph)
    exported = _export(graph)
    sources = _sources(graph, exported)
    parameters = {port: hlo.parameter(port.shape, port.dtype) for port in graph.arguments}
    placeholders = {
        node: parameters[source] if isinstance(source, Port) else source
        for node, source in sources.items()
    }
    interpreter = _Interpreter(placeholders, graph.replicas)
    results = interpreter.run(exported.graph)
    _check_results(results, graph.outputs)
    for node in interpreter.overwritten & sources.keys():
        if sources[node] not in graph.outputs:
            raise CompileError(f"{node.name} is changed in place, but no output has its name")

    live = list(walk(results))
    ports = {value: port for port, value in parameters.items()}
    read = [value for value in live if value.opcode == "parameter"]
    for node, value in placeholders.items():
        if value not in ports and value in read:
            raise CompileError(f"{node.name} is read, but is not among the graph's weights")
    # Weights go in the order of their use, which unlike their names is the same in every layer.
    used = dict.fromkeys(ports[value] for value in read)
    inputs = list(dict.fromkeys([*(port for port in graph.inputs if port in used), *used]))
    aliases = {n: inputs.index(port) for n, port in enumerate(graph.outputs) if port in used}
    code = write_module([parameters[port] for port in inputs], results, aliases)
    has_collectives = any(value.opcode == "all-reduce" for value in live)
    return Program(graph.name, code, tuple(inputs), graph.outputs, has_collectives)


def _export(graph: Graph) -> ExportedProgram:
    # The caller's modes would change which operators are recorded.
    with _EXPORT_LOCK, torch.inference_mode(False), torch.no_grad(), _without_stack_traces():
        examples = [
            torch.empty(port.shape, dtype=port.dtype, device="meta") for port in graph.inputs
        ]
        try:
            return torch.export.export(graph.module, tuple(examples), strict=False)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise CompileError(f"torch.export failed: {type(error).__name__}: {reason}") from error


@contextmanager
def _without_stack_traces() -> Iterator[None]:
    """Recording them takes a third of an export's time. PyTorch 2.9 ignores the switch."""
    before = getattr(fx.config, "do_not_emit_stack_traces", False)
    fx.config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        fx.config.do_not_emit_stack_traces = before


def _sources(graph: Graph, exported: ExportedProgram) -> dict[fx.Node, Port | Value]:
    """What stands behind each of the exported program's placeholders."""
    # Tensors are the keys, since a shared parameter has several names and `weights` may give one.
    tensors = dict(graph.module.named_parameters(remove_duplicate=False))
    weights = {tensors[name]: port for name, port in graph.weights.items() if name in tensors}
    inputs = iter(graph.inputs)
    sources: dict[fx.Node, Port | Value] = {}
    nodes = exported.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, exported.graph_signature.input_specs, strict=True):
        example, target = node.meta["val"], spec.target or ""
        known = exported.constants.get(target)
        if spec.kind == InputKind.USER_INPUT:
            sources[node] = next(inputs)
        elif target in tensors and (port := weights.get(tensors[target])):
            if (port.shape, port.dtype) != (tuple(example.shape), example.dtype):
                raise CompileError(f"{target} is {_describe(example)}, not {_describe(port)}")
            sources[node] = port
        elif isinstance(known, Tensor) and not known.is_meta:
            sources[node] = hlo.constant(known, on_chip(known.dtype))
        else:  # This is an error only if it is read.
            sources[node] = hlo.parameter(example.shape, on_chip(example.dtype))
    return sources


def _check_ports(graph: Graph) -> None:
    by_name: dict[str, Port] = {}
    for port in (*graph.arguments, *graph.outputs):
        if port.dtype not in ELEMENT_TYPES:
            raise CompileError(f"{port.name} is {port.dtype}, which the chip does not have")
        if (other := by_name.setdefault(port.name, port)) != port:
            raise CompileError(f"{port.name} is both {_describe(other)} and {_describe(port)}")
    if not graph.outputs or len(set(graph.outputs)) < len(graph.outputs):
        raise CompileError("a graph needs outputs, each with a name of its own")


def _check_results(results: Sequence[Value], outputs: Sequence[Port]) -> None:
    if len(results) != len(outputs):
        raise CompileError(f"the module gives {len(results)} results for {len(outputs)} outputs")
    for result, port in zip(results, outputs, strict=True):
        if (result.shape, result.dtype) != (port.shape, port.dtype):
            raise CompileError(f"{port.name} is {_describe(result)}, not {_describe(port)}")


def _describe(tensor: Port | Value | Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


class _Interpreter:
    """Steps through an exported graph, with an HLO value in place of each tensor."""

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
        name = str(node.target).partition(".")[2]  # An example is "add.Tensor".
        base_name = name.partition(".")[0]
        if base_name == "_assert_tensor_metadata":  # The export has made this check.
            return None
        rule = RULES.get(name) or RULES.get(base_name)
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
        if base_name == "index_copy_":
            self._overwrite(expected)
        if isinstance(expected, Tensor):
            return _conformed(results, expected)
        return [
            _conformed(result, example) for result, example in zip(results, expected, strict=True)
        ]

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


def _conformed(value: Value, example: Tensor) -> Value:
    """`value` in the type that PyTorch gives. Its shape must be PyTorch's already."""
    if value.shape != tuple(example.shape):
        raise CompileError(f"the lowering gives shape {value.shape}, not {tuple(example.shape)}")
    return hlo.convert(value, on_chip(example.dtype))


def _module_of(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f" in {paths[-1]}" if paths else ""
