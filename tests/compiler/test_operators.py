"""Every lowering rule, run on XLA and compared with PyTorch."""

import pytest
import torch
from torch.nn import functional

from logitpack.backends.devices.xla import XlaDevice
from logitpack_compiler.lowering import lower
from tests.compiler.graphs import graph_of

_generator = torch.Generator().manual_seed(0)
X, Y = torch.randn(2, 3, 4, 6, generator=_generator) * 2
ROW = torch.randn(6, generator=_generator)
MATRIX = torch.randn(6, 5, generator=_generator)
WIDE = torch.randn(3, 50, generator=_generator)
I, J = torch.randint(-9, 10, (2, 4, 6), generator=_generator, dtype=torch.int32)  # noqa: E741


@pytest.fixture
def on_xla():
    def run(function, *inputs):
        device, graph = XlaDevice(1), graph_of(function, *inputs)
        device.load([lower(graph)])
        for port, tensor in zip(graph.inputs, inputs, strict=True):
            device.write(port.name, [tensor])
        device.run(graph.name)
        return [device.read(port.name, 0) for port in graph.outputs]

    return run


def arithmetic(x, y, row, i, j):
    with_numbers = [x + 1, x - 0.3, 2 - x, x * 0.1, x / 3, 1 / x, -x, x.clamp(-1, 0.5)]
    with_tensors = [x + row, x - y, x * y[:, :1], x / y, x.maximum(y), x.minimum(row), x * i]
    return [*with_numbers, *with_tensors, x.clamp(min=0), x.clamp(max=y), x + y.float()]


def integers(x, y, row, i, j):
    divisor = torch.where(j == 0, 4, j)
    rounded = [i % 4, i % -4, i // 4, i % divisor, i // divisor, i / 4, i * 0.5]
    return [*rounded, i + j, i - 3, -i, i * j, i.abs(), i.clamp(0, 5), i.long() + 2**24 + 1]


def functions(x, y, row, i, j):
    positive = x.abs() + 0.1
    activations = [x.relu(), functional.silu(x), functional.gelu(x), x.sigmoid(), x.tanh()]
    smooth = [x.exp(), x.sin(), x.cos(), positive.log(), positive.sqrt(), positive.rsqrt()]
    activations += [functional.softplus(x), functional.softplus(x - 12).log(), x.floor()]
    return [*activations, *smooth, functional.gelu(x, approximate="tanh")]


def logic(x, y, row, i, j):
    a, b = i < j, x >= 0
    compared = [i == j, i != 2, i <= j[0], i > 0.5, x > i, a & b, a | b, ~a, a + b, i.bool()]
    chosen = [torch.where(a, x, y), torch.where(b, x, -1e4), torch.where(a, 1, i)]
    return [*compared, *chosen, torch.where(a, 1.0, 0.0), x.masked_fill(a, 7), a.float(), x.int()]


def shapes(x, y, row, i, j):
    viewed = [x.view(-1, 6), x.reshape(6, -1), x.flatten(1), x.unflatten(2, (2, 3)), x[:, None]]
    turned = [x.transpose(0, -1), x.permute(1, 2, 0).transpose(0, 1), x.mT, i.T, i.t()]
    cut = [x[1], x[:, -1], x[..., 1:5:2], x[:, :99], x[:, -2:], *x.unbind(1), *x.split(4, -1)]
    pieces = [*x.split([1, 2]), *x.chunk(3, 1), x[:1].squeeze(0), x.mT.contiguous(), x.clone()]
    joined = [torch.cat([x, y[:, :1], y[:, :0]], 1), torch.stack([x, y], -1), torch.cat([i, x[0]])]
    return [*viewed, *turned, *cut, *pieces, *joined, x[:, :1].expand(2, 3, 4, 6), x, x]


def creation(x, y, row, i, j):
    on = {"device": x.device}
    counted = [torch.arange(5, **on), torch.arange(9, 0, -2, dtype=torch.int32, **on)]
    filled = [torch.zeros_like(x), x.new_ones(2), torch.full((2, 2), 0.5, **on), i.new_full([1], 3)]
    return [*counted, *filled, torch.arange(0.5, 3, **on), x * torch.tensor(0.25)]


def reductions(x, y, row, i, j):
    sums = [x.sum(-1, keepdim=True), x.sum((0, 2)), x.sum(), (i > 0).sum(0), i.sum(1)]
    extremes = [x.amax(-1, keepdim=True), x.amin(0), x.max(), i.amax(1), i.amin(0)]
    return [*sums, *extremes, (i > 5).any(1), (i > -8).all(0), *x.max(1), x.argmax(-1, True)]


def norms(x, y, row, i, j):
    by_layer = [functional.layer_norm(x, (6,), row, -row, 0.1), functional.layer_norm(x, (4, 6))]
    return [*by_layer, functional.rms_norm(x, (6,), row, 0.1), functional.rms_norm(x, (6,))]


def products(x, y, row, i, j):
    plain = [x[0] @ y[0].T, x @ y[0].T, x @ row, row @ row, torch.mm(x[0], y[1].T)]
    return [*plain, x @ y.mT, x[0] @ y.mT, row @ y.mT, x[:, None] @ y.mT, torch.bmm(x, y.mT)]


def indexing(x, y, row, i, j):
    ids = torch.arange(2, -1, -2, dtype=torch.int32, device=x.device)
    read = [x.index_select(dim, ids) for dim in (0, 1, -1)] + [row.index_select(0, ids)]
    written = [x.index_copy(0, ids.long(), y[:2]), x.index_copy(2, ids.long(), y[..., :2])]
    picked = [x[0].gather(1, (i[:, :3] % 6).long()), j.gather(0, (i[:2] % 4).long())]
    return [*read, *written, *picked, i.index_select(0, ids)]


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(each, torch.float32) for each in (integers, logic, shapes, creation, reductions)]
    + [
        (each, dtype)
        for each in (arithmetic, functions, norms, products, indexing)
        for dtype in (torch.float32, torch.bfloat16)
    ]
    + [(each, torch.float16) for each in (logic, creation, reductions)],
)
def test_operators_match_pytorch(on_xla, function, dtype):
    inputs = (X.to(dtype), Y.to(dtype), ROW.to(dtype), I, J)
    results = zip(on_xla(function, *inputs), function(*inputs), strict=True)
    for n, (actual, expected) in enumerate(results):
        expected = expected.int() if expected.dtype == torch.int64 else expected
        torch.testing.assert_close(actual, expected, msg=lambda text, n=n: f"result {n}: {text}")


def test_gelu_is_as_exact_as_float32_allows(on_xla):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -1e5, 1e5, 1e30])])
    [actual] = on_xla(functional.gelu, x)
    torch.testing.assert_close(actual.double(), functional.gelu(x.double()), atol=5e-7, rtol=3e-7)


def test_a_widened_product_is_not_rounded(on_xla):
    left, right = X[0].bfloat16(), MATRIX.bfloat16()
    [actual] = on_xla(lambda a, b: a.float() @ b.float(), left, right)
    torch.testing.assert_close(actual, left.float() @ right.float())


@pytest.mark.parametrize("k", [1, 5, 40])
def test_topk_gives_ties_to_the_lowest_index(on_xla, k):
    x = WIDE.round() + 0.5
    x[2, 3:] = torch.finfo(x.dtype).min
    values, indices, peak, best = on_xla(lambda x: (*x.topk(k), *x.max(-1)), x)
    expected = x.sort(descending=True, stable=True)
    assert torch.equal(values, expected.values[:, :k])
    assert indices.tolist() == expected.indices[:, :k].tolist()
    assert (peak.tolist(), best.tolist()) == (values[:, 0].tolist(), indices[:, 0].tolist())


def test_a_nan_shows_in_its_own_row_and_its_index_stays_in_range(on_xla):
    x = WIDE.clone()
    x[1, 7] = torch.nan
    peak, best, relu = on_xla(lambda x: (*x.max(-1), x.relu()), x)
    assert peak.isnan().tolist() == [False, True, False]
    assert torch.equal(relu.isnan(), x.isnan())
    assert 0 <= best[1] < 50


def test_gather_ignores_the_entries_that_it_does_not_pick(on_xla):
    x = torch.tensor([[torch.nan, 1.0, torch.inf], [2.0, -torch.inf, torch.nan]])
    [picked] = on_xla(lambda x, ids: x.gather(1, ids.long()), x, torch.tensor([[1], [0]]).int())
    assert picked.tolist() == [[1.0], [2.0]]
