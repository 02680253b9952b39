"""Small graphs with known answers."""

import torch

from logitpack.backends.devices.neuron import NeuronDevice
from logitpack.layers.sharding import all_reduce
from logitpack_compiler.cache import CompileCache
from logitpack_compiler.graph import Graph, Port
from logitpack_compiler.neuronx_cc import NeuronxCc

TABLE = Port("table", (6, 4), torch.float32)
IDS = Port("ids", (3,), torch.int32)
ROWS = Port("rows", (3, 4), torch.float32)


class LookUp(torch.nn.Module):
    def __init__(self, ranks):
        super().__init__()
        self.ranks = ranks
        self.table = torch.nn.Parameter(torch.empty(TABLE.shape, device="meta"), False)

    def forward(self, ids):
        return (all_reduce(self.table.index_select(0, ids), self.ranks),)


class Store(torch.nn.Module):
    def forward(self, table, ids, rows):
        return (table.index_copy(0, ids.long(), rows),)


def look_up(ranks, name="look_up", table="table", count=3):
    ids, rows = Port("ids", (count,), torch.int32), Port("rows", (count, 4), torch.float32)
    weights = {"table": Port(table, TABLE.shape, TABLE.dtype)}
    return Graph(name, LookUp(ranks), (ids,), (rows,), weights, ranks)


def store(ranks):
    return Graph("store", Store(), (TABLE, IDS, ROWS), (TABLE,), {}, ranks)


def table(rank=0):
    return torch.arange(24.0).view(6, 4) + 100 * rank


def ids(*values):
    return torch.tensor(values, dtype=torch.int32)


def programs(*graphs):
    return CompileCache(NeuronxCc(), None, f"test graphs on {graphs[0].replicas}").programs(graphs)


def ready_device(ranks):
    """One on which "look_up" gives `expected_rows(ranks)`."""
    device = NeuronDevice(ranks)
    device.load(programs(look_up(ranks)))
    device.write("table", map(table, range(ranks)))
    device.write("ids", [ids(5, 0, 2)] * ranks)
    return device


def expected_rows(ranks):
    return sum(map(table, range(ranks)))[[5, 0, 2]]


def works(device, ranks):
    device.zero(ROWS)
    device.run("look_up")
    return all(device.read("rows", rank).equal(expected_rows(ranks)) for rank in range(ranks))
