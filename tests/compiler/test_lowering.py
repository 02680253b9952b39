from dataclasses import astuple, replace

import pytest
import torch
from jax.extend.mlir import hlo_to_stablehlo

from logitpack_compiler import costs
from logitpack_compiler.errors import CompileError
from logitpack_compiler.graph import Port
from logitpack_compiler.hlo import OPCODES, HloModule, Value
from logitpack_compiler.lowering import lower
from tests.compiler.graphs import all_reduce, graph_of, layer
from tests.standins import neuronx_cc

X, IDS = torch.ones(4, 4), torch.zeros(2, dtype=torch.int32)


def opcodes(program):
    entry = HloModule.FromString(program.code).computations[-1]
    return [instruction.opcode for instruction in entry.instructions]


def test_names_play_no_part_in_the_bytes():
    first, second = lower(layer("first")), lower(layer("second", names=("a", "z")))
    assert first.code == second.code
    assert [port.name for port in first.inputs] == ["hidden", "first.up", "first.down"]
    assert [port.name for port in second.inputs] == ["hidden", "second.a", "second.z"]
    assert lower(layer(scale=0.25)).code != first.code


def test_the_callers_grad_mode_plays_no_part_in_the_bytes():
    expected = lower(layer()).code
    with torch.inference_mode():
        assert lower(layer()).code == expected


def test_what_is_never_read_is_left_out():
    def function(unused, x):
        all_reduce(unused.exp())
        return x.sin()

    program = lower(graph_of(function, X, X, outputs=["in0"], replicas=2))
    assert [port.name for port in program.inputs] == ["in1"]
    assert opcodes(program) == ["parameter", "sine"]
    assert not program.has_collectives
    assert not HloModule.FromString(program.code).input_output_alias.entries


def test_an_output_takes_the_memory_of_the_input_with_its_name():
    program = lower(graph_of(lambda _, a, b: (a + b, b * 2), X, X, X, outputs=["sum", "in2"]))
    [alias] = HloModule.FromString(program.code).input_output_alias.entries
    assert (list(alias.output_shape_index), alias.parameter_number) == ([1], 1)


def test_a_weight_with_two_names_is_one_parameter():
    graph = layer()
    graph.module.down = graph.module.up
    for name in ("up", "down"):
        program = lower(replace(graph, weights={name: graph.weights["up"]}))
        assert [port.name for port in program.inputs] == ["hidden", "layer.up"]


def test_a_widened_product_is_one_mixed_dot():
    program = lower(graph_of(lambda a, b: a.float() @ b.float(), X.bfloat16(), X.bfloat16()))
    assert opcodes(program) == ["parameter", "parameter", "dot"]
    unlike = lower(graph_of(lambda a, b: a.float() @ b.float(), X.bfloat16(), X.half()))
    assert opcodes(unlike).count("convert") == 2


def test_modules_keep_the_rules_of_the_chip_and_of_xla():
    def function(x, ids, wide):
        rows = all_reduce(x.index_select(0, ids)) @ x
        return x, x, x.exp(), x.exp(), x.index_copy(0, ids.long(), rows), *wide.topk(40)

    program = lower(graph_of(function, X, IDS, torch.ones(50), replicas=2))
    assert program.has_collectives
    assert opcodes(program).count("exponential") == 1
    neuronx_cc.check_module(program.code)
    assert hlo_to_stablehlo(program.code)
    assert set(neuronx_cc.OPERATORS.split()) >= OPCODES
    with pytest.raises(CompileError, match="topk is not known to work"):
        Value("topk", (), torch.float32)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda module, last: setattr(last, "opcode", "topk"), "NCC_EVRF001"),
        (lambda module, last: last.shape.layout.minor_to_major.reverse(), "row-major"),
        (lambda module, last: setattr(last.shape, "element_type", 5), "element type"),
        (lambda module, last: last.operand_ids.append(last.id), "follows its user"),
        (lambda module, last: module.ClearField("host_program_shape"), "host_program_shape"),
        (lambda module, last: last.ClearField("frontend_attributes"), "misnamed"),
        (
            lambda module, last: [
                setattr(last, "id", 2**32),
                setattr(module.computations[-1], "root_id", 2**32),
            ],
            "below 2",
        ),
    ],
)
def test_the_stand_in_compiler_notices_a_broken_rule(spoil, complaint):
    module = HloModule.FromString(lower(layer()).code)
    spoil(module, module.computations[-1].instructions[-1])
    with pytest.raises(neuronx_cc.Refusal, match=complaint):
        neuronx_cc.check_module(module.SerializeToString())


def read_through_a_stale_view(x, ids):
    copy = x + 1
    row = copy[0]
    copy.index_copy_(0, ids.long(), x[:2])
    return row * 2


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x, ids: x.cumsum(0), r"aten\.cumsum.*no lowering"),
        (lambda x, ids: x.clone().add_(1), r"aten\.add_.*no lowering"),
        (lambda x, ids: torch.add(x, x, alpha=2), "this form"),
        (lambda x, ids: torch.div(x, 2, rounding_mode="floor"), "no lowering"),
        (lambda x, ids: x.view(torch.int32), "no lowering"),
        (lambda x, ids: x.double().float(), r"no torch\.float64"),
        (lambda x, ids: ids.long() + 2**40, "32-bit"),
        (lambda x, ids: ids @ ids, "product of integers"),
        (lambda x, ids: all_reduce(ids), "ranks of integers"),
        (lambda x, ids: all_reduce(x, "avg"), "not by avg"),
        (lambda x, ids: x.topk(2, largest=False), "only the largest"),
        (lambda x, ids: x.gather(1, ids.long()[:, None]), "every other axis"),
        (lambda x, ids: x.index_copy_(0, ids.long(), x[:2] * 2), "no output has its name"),
        (read_through_a_stale_view, "changed in place"),
    ],
)
def test_what_cannot_be_lowered_faithfully_is_refused(function, complaint):
    with pytest.raises(CompileError, match=f"cannot lower graph: .*{complaint}"):
        lower(graph_of(function, X, IDS))


def test_a_refusal_names_the_module_at_fault():
    module = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Sequential(torch.nn.Softplus()))
    with pytest.raises(CompileError, match=r"aten\.softplus\.default in 1\.0: "):
        lower(replace(graph_of(torch.exp, X), module=module))


def test_ports_that_do_not_fit_the_module_are_refused():
    graph, other = layer(), Port("other", (9,), torch.float32)
    faults = {
        r"other is float32\[2, 4\], not float32\[9\]": {"outputs": (other,)},
        "1 results for 2 outputs": {"outputs": (*graph.outputs, other)},
        "hidden is both": {"outputs": (replace(other, name="hidden"),)},
        "chip does not have": {"outputs": (replace(other, dtype=torch.int64),)},
        r"up is float32\[4, 4\], not": {"weights": graph.weights | {"up": other}},
        "down is read, but is not among": {"weights": {"up": graph.weights["up"]}},
        r"torch\.export failed": {"inputs": (other,)},
    }
    for complaint, changes in faults.items():
        with pytest.raises(CompileError, match=complaint):
            lower(replace(graph, **changes))


def test_costs_count_products_and_the_bytes_that_must_move():
    cost = costs.count(lower(layer(rows=3)).code)
    assert astuple(cost)[:5] == (2 * 2 * 3 * 4 * 4, 48 + 128, 48, 0, 0)

    def function(cache, table, ids):
        rows = all_reduce(table.index_select(0, ids) + table[:2])
        return cache.index_copy_(0, ids.long(), rows), rows[None] @ rows.mT.expand(3, 4, 2)

    big = torch.ones(100, 4)
    program = lower(graph_of(function, big, big, IDS, outputs=["in0", "out"], replicas=2))
    expected = costs.Cost(2 * 3 * 2 * 2 * 4, 32 + 32 + 8, 32 + 48, 32, 1, vector_elements=2 * 4)
    assert costs.count(program.code) == expected
