"""Runs seeded mutants through the public API, and says what became of each.

A model's right binaries are compiled and checked once. Each mutant gets a copy of that cache, less
one binary, so the compiler is asked only for that graph and for its safer builds.
"""

import hashlib
import logging
import os
import random
import re
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import logitpack
from logitpack.backends import key_blocks
from logitpack_compiler import lowering
from logitpack_compiler.store import Manifest, Store
from tests.backends.mutation import models, workload
from tests.standins import instance, mutator
from tests.standins.libnrt import executor
from tests.support.configs import VOCAB
from tests.support.models import reference_logits

LIMIT = 0.3  # nats
VERDICTS = ("refused", "replaced", "harmless", "missed", "failed")
# The faults that only a head can have come half as often. The length shares no factor with the
# number of models, so every kind meets every model.
_CYCLE = [*mutator.KINDS, *(k for k, kind in mutator.KINDS.items() if "reduce" not in kind.graphs)]
_NOTICE = "disagrees"


class Outcome(NamedTuple):
    seed: int
    model: str
    graph: str
    kind: str
    details: str
    every_build: bool
    verdict: str  # "failed" is an error that does not say that a binary disagrees.
    move: float  # the largest among the results that were returned, in nats
    error: str

    def __str__(self):
        builds = "every build" if self.every_build else "usual build"
        error = f"  [{self.error}]" if self.verdict == "failed" else ""
        return (
            f"{self.seed:4} {self.model:9} {self.graph:17} {self.kind:18} {builds} "
            f"{self.verdict:8} {self.move:7.3f}  {self.details}{error}"
        )


def run(name, seeds):
    """Print and return the outcome of each seed on one model, in a process of its own."""
    return instance.call(_run_on_instance, name, seeds)


def seeds_of(name, seeds):
    """The full-size models take the seeds in turn, and the quick one takes them all."""
    turns = models.FULL_SIZE
    return [seed for seed in seeds if name not in turns or name == turns[seed % len(turns)]]


def _run_on_instance(name, seeds):
    torch.set_num_threads(1)
    with ExitStack() as stack:
        bench, outcomes = _Bench(name, stack), []
        for seed in seeds:
            outcomes.append(bench.try_mutant(seed))
            print(outcomes[-1], flush=True)
    return outcomes


class _Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.notices = []

    def emit(self, record):
        if _NOTICE in record.getMessage():
            self.notices.append(record.getMessage())


class _Run(NamedTuple):
    results: list
    errors: list
    notices: list  # the warnings that a binary is wrong
    binaries: list  # the set that ran in the load, and then that of each call


class _Bench:
    """One model, with a warm cache of its right binaries."""

    def __init__(self, name, stack):
        self._name, self._setup = name, models.SETUPS[name]
        self._folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(mock.patch.object(lowering, "_lower", _remembering(lowering._lower)))
        stack.enter_context(mock.patch.object(key_blocks, "_BLOCK_BYTES", self._setup.block_bytes))
        mutator.install(folder)
        os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
        reference = models.reference_model(self._setup)
        reference.save_pretrained(folder / "model")
        self._calls = workload.calls(self._setup, reference.lm_head.weight.detach())

        # The second run completes the record of any binary that the first used only once.
        for _ in range(2):
            right = self._run(folder / "warm", self._calls)
            alarms = right.errors + right.notices
            assert not alarms, f"right binaries raised an alarm: {alarms}"
        self._binaries_of_calls = right.binaries[1:]
        self._graphs = _graphs_in(folder / "warm", set().union(*self._binaries_of_calls))

        shutil.copytree(folder / "warm", folder / "judge")
        right_model = stack.enter_context(self._load(folder / "judge"))
        self._judge = workload.Judge(right_model)
        noise = self._judge.largest_move(right.results)
        error = _error_against(reference, right_model)
        print(f"# {name}: right binaries are within {error:.3f} nats of transformers, ", end="")
        print(f"and {noise:.3f} of themselves in other packs", flush=True)
        assert max(error, noise) < LIMIT * 2 / 3

    def try_mutant(self, seed):
        graph, mutation = self._choose(seed)
        cache = self._folder / f"mutant-{seed}"
        shutil.copytree(self._folder / "warm", cache)
        Store(cache).binary_path(graph.key).unlink()
        calls = [
            call
            for call, binaries in zip(self._calls, self._binaries_of_calls, strict=True)
            if graph.binary in binaries and graph.name.startswith(call.graphs)
        ]
        with mock.patch.dict(os.environ, mutation.environment()):
            found = self._run(cache, calls)
        shutil.rmtree(cache)
        has_run = any(map(_has_mutant, found.binaries))
        assert has_run, f"mutant {seed} of {graph.name} never ran: {mutation}, {found.errors}"

        move = self._judge.largest_move(found.results)
        other_errors = [error for error in found.errors if _NOTICE not in error]
        if move >= LIMIT:
            verdict = "missed"
        elif found.errors:
            verdict = "failed" if other_errors else "refused"
        else:
            verdict = "replaced" if found.notices else "harmless"
        _, words = mutator.Module(graph.hlo).spoil(mutation)
        details = f"{'each' if mutation.which is None else 'one'} {mutation.site}: {words}"
        error = next(iter(other_errors + found.errors), "")
        described = seed, self._name, graph.name, mutation.kind, details, not mutation.only
        return Outcome(*described, verdict, move, error)

    def _choose(self, seed):
        draw, kind = random.Random(seed), _CYCLE[seed % len(_CYCLE)]
        # A model may have no place for a kind, as one rank has no sum over ranks.
        while not (graphs := [graph for graph in self._graphs if graph.sites(kind)]):
            kind = draw.choice(_CYCLE)
        # Each kind of graph has the same chance, however many sizes it has, but layers have more.
        kinds = sorted({graph_kind(graph.name) for graph in graphs})
        weights = [3 if each in ("prefill", "decode", "commit", "fold") else 1 for each in kinds]
        [chosen] = draw.choices(kinds, weights)
        graph = draw.choice([each for each in graphs if graph_kind(each.name) == chosen])
        site, which = draw.choice(graph.sites(kind)), draw.choice([None, draw.randrange(1000)])
        only = None if draw.random() < 0.25 else hashlib.sha256(graph.hlo).hexdigest()
        return graph, mutator.Mutation(kind, site, which, draw.randrange(2**32), only)

    def _load(self, cache):
        # This is also the default cache, in which the records of checks are looked for too.
        os.environ["LOGITPACK_CACHE_DIR"] = str(cache)
        return logitpack.load(self._folder / "model", **self._setup.options)

    def _run(self, cache, calls):
        results, errors, binaries, warnings = [], [], [set()], _Warnings()
        execute = executor.Program.run

        def watched(program, buffers):
            binaries[-1].add(program.neff)
            return execute(program, buffers)

        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(executor.Program, "run", watched))
            logger = logging.getLogger("logitpack")
            stack.enter_context(mock.patch.object(logger, "handlers", [warnings]))
            try:
                model = stack.enter_context(self._load(cache))
            except logitpack.Error as error:
                errors.append(str(error))
                calls = []
            for call in calls:
                binaries.append(set())
                try:
                    model.reset_prefix_cache()
                    call.run(model, lambda *result: results.append(result))
                except logitpack.Error as error:
                    errors.append(str(error))
                # Once a whole call has done without the mutant, the rest would only cost time.
                if warnings.notices and not errors and not _has_mutant(binaries[-1]):
                    break
        return _Run(results, errors, warnings.notices, binaries)


def _has_mutant(binaries):
    return any(mutator.MARK in binary for binary in binaries)


def _remembering(lower):
    """Writing a graph's HLO takes longer than all else, and every mutant would do it again."""
    programs = {}

    def lower_once(graph):
        key = re.sub(r"\.flags-\w+", "", graph.name), graph.inputs, graph.outputs
        if key not in programs:
            programs[key] = lower(graph)
        return replace(programs[key], name=graph.name)

    return lower_once


class _Graph(NamedTuple):
    name: str  # without the range of layers or the launch, since those share the binary
    key: str  # in the cache
    binary: bytes

    @property
    def hlo(self):
        return self.binary[executor.HEADER_BYTES :]

    def sites(self, kind):
        applies = self.name.startswith(mutator.KINDS[kind].graphs)
        return mutator.signatures(self.hlo)[kind] if applies else []


def graph_kind(name):
    """Such as "prefill" or "reduce.top20"."""
    return name.rpartition(".")[0]


def _graphs_in(cache, binaries):
    """The graphs that have one of `binaries`, in the order of their names."""
    store = Store(cache)
    graphs = {
        _Graph(re.sub(r"\.(layers|launch).*", "", name), key, store.get(key))
        for manifest in Manifest.read_all(store)
        for name, record in manifest.graphs.items()
        for key in [record["binary"]]
    }
    return sorted(graph for graph in graphs if graph.binary in binaries)


def _error_against(reference, model):
    """The largest error of any log-probability. The logits must also look like GPT-2's."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(VOCAB, [4, model.max_length], generator=generator)
    found = model.logits(ids)
    expected = torch.stack([reference_logits(reference, row) for row in ids])
    assert -115 < found.mean() < -85
    assert 2.5 < found.std(2).mean() < 4
    return float((found.log_softmax(2) - expected.log_softmax(2)).abs().max())
