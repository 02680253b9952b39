"""The commands that prepare a device: `plan`, `compile`, `cache`, `selftest` and `tune`."""

import json
import logging
import textwrap
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from logitpack.backends.hardware import CHIPS
from logitpack.cli.display import print_table, readable_size
from logitpack.cli.options import LoadKeywords, ModelArgument, load_flags
from logitpack.errors import Error, InputError
from logitpack_compiler.errors import CompileError

if TYPE_CHECKING:
    from logitpack.backends.config import EngineConfig
    from logitpack_compiler.cache import CompileCache
    from logitpack_compiler.graph import Graph, Program
    from logitpack_compiler.store import Store


_SECONDS_IN_A_DAY = 86400
_NAME_WIDTH = 22  # `selftest` prints each check's name in a column this wide.
_HELP = {
    "instance": "Such as inf2.xlarge or trn1.2xlarge. By default, the smallest inf2 with room.",
    "price": "What the instance costs an hour. With it, the plan has the cost of a million tokens.",
    "generate": "Also compile the graphs that generate text. By default only those that score.",
    "hlo": "Write each graph to DIR/NAME.hlo.pb, print its arithmetic and memory traffic, and do "
    "not run neuronx-cc.",
    "cache": "Where compiled graphs are kept. By default LOGITPACK_CACHE_DIR, or else logitpack "
    "in the user's cache folder. A folder from save() of a transformers-neuronx class works too.",
    "all": "Empty the cache, with its tuned settings and its records of checks.",
    "older": "Also remove what has not been used for this many days.",
    "model": "A hub id or a folder. By default, a random Llama of two layers.",
    "report": "Where to write the report, which is saved after every check. It replaces only an "
    "earlier report. By default, logitpack-selftest.json in the working folder, or in a temporary "
    "one if that is read-only.",
    "minutes": "Start no trial that is likely to end later than this many minutes from now.",
    "tune": "Also tune generation. By default only scoring is tuned.",
}
# Each of these ends the help of a command.
_NOTES = {
    "compile": "For a chip, it prints three figures from each binary's log, or - where one is not "
    "found. Device memory is neuronx-cc's estimate for one core. It includes the weights and the "
    "KV cache, which binaries share, so the rows do not add up. Spills is the share of memory "
    "traffic from values that did not fit on the chip. Instructions is how many the binary has. "
    "The logs are kept in the cache, under v1/logs/.",
    "tune": "It tries twice and half the pack size, and 8 and 2 layers to a graph. On a chip it "
    "also tries --optlevel=2, and flags that overlap the sums across cores with other work. "
    "Settings that you give are not varied. Scoring is timed on about 4,096 random tokens, and "
    "generation on 4 and 32 sequences. An encoder is timed on about 32,000 tokens, in inputs of "
    "mixed lengths.",
}

_Target = StrEnum("_Target", [*CHIPS, "xla"])  # type: ignore[misc]
_CacheDir = Annotated[Path | None, typer.Option(metavar="DIR", help=_HELP["cache"])]

app = typer.Typer()
cache_app = typer.Typer(
    name="cache", help="List, check or clear compiled graphs.", no_args_is_help=True
)
logger = logging.getLogger("logitpack")


@app.command("plan")
@load_flags(without=("backend", "cache_dir", "tokenizer", "add_bos", "device"))
def plan_model(
    model: ModelArgument,
    load_options: LoadKeywords,
    instance: Annotated[str | None, typer.Option(metavar="NAME", help=_HELP["instance"])] = None,
    price: Annotated[float | None, typer.Option(metavar="DOLLARS", help=_HELP["price"])] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say whether a model fits an instance, and estimate speed and cost. Needs only config.json."""
    from logitpack.tools.plan import make_plan

    report = make_plan(model, instance, price, **load_options)
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    elif report["fits"]:
        _print_sizes(report)
        _print_estimate(report["estimate"], report["quantization"])
    else:
        typer.echo(f"{model} does not fit {report['instance']}: {report['reason']}.")
        smallest = report["smallest_instance"]
        typer.echo(
            f"The smallest instance that fits it as it is: {smallest} (--instance {smallest})"
            if smallest
            else f"No {report['target']} instance fits it with these options."
        )
    raise typer.Exit(0 if report["fits"] else 1)


def _print_sizes(report: dict[str, Any]) -> None:
    host, binaries = report["host_bytes"], report["binaries"]
    uses = ", ".join(f"{use} {readable_size(size)}" for use, size in report["core_bytes"].items())
    longest = f"{report['largest_max_length']:,}"
    if report["largest_safe_max_length"] < report["largest_max_length"]:
        longest += f", with a warning above {report['largest_safe_max_length']:,}"
    if report["longest"] > report["largest_max_length"]:
        longest += f"; {report['longest']:,} at a higher tp_degree"
    rows = {
        "dtype": ", ".join(filter(None, [report["dtype"], report["quantization"]])),
        "tp_degree": report["tp_degree"],
        "Copies (dp_degree)": report["dp_degree"],
        "max_length": f"{report['max_length']:,}",
        "Largest max_length": longest,
        "Memory per core": f"{readable_size(sum(report['core_bytes'].values()))}: {uses}",
        "Host memory": f"about {readable_size(host['to_run'])} to run, and up to "
        f"{readable_size(host['to_compile'])} to compile, of {readable_size(host['available'])}",
        "Binaries at load": f"{len(binaries['at_load'])}: {', '.join(binaries['at_load'])}",
        "Binaries in all": f"{len(binaries['all'])}; the others are built when first needed",
    }
    typer.echo(f"{report['model']} fits {report['instance']}.\n")
    for name, value in rows.items():
        typer.echo(f"{name:<20}{value}")
    if report["warning"]:
        typer.echo(f"\nWarning: {report['warning']}")


def _print_estimate(estimate: dict[str, Any], quantization: str | None) -> None:
    prefill = estimate["prefill"]
    work = "Prefill" if estimate["decode"] else "One input"
    times = {f"{work} of {prefill['tokens']:,} tokens": prefill}
    times |= {f"Decode step, batch of {each['sequences']}": each for each in estimate["decode"]}
    typer.echo("\nESTIMATE, not measured\n")
    rows = [
        [label, end, *(f"{1000 * seconds:,.1f}" for seconds in each[key].values())]
        for name, each in times.items()
        for label, end, key in [(name, "fast", "seconds"), ("", "slow", "slow_seconds")]
    ]
    print_table(["One copy, in ms", "end"], list(prefill["seconds"]), rows)

    dollars, rows = estimate["dollars_per_million_tokens_range"], []
    for kind, rates in estimate["tokens_per_second_range"].items():
        rows.append([f"Tokens {kind} a second", *(f"{rate:,.0f}" for rate in reversed(rates))])
        if dollars:
            rows.append([f"Dollars a million {kind}", *(f"{cost:.3g}" for cost in dollars[kind])])
    if images := estimate.get("images_per_second_range"):
        rows.append(["Images a second", *(f"{rate:,.0f}" for rate in reversed(images))])
    typer.echo()
    print_table(["All copies"], ["fast end", "slow end"], rows)

    notes = [
        "At the fast end, a core's engines all work at once, at AWS's peak rates. At the slow end "
        "they take turns, at the slowest rates that users report. Budget with the slow end.",
        _reference_note(estimate),
    ]
    if quantization == "int8":
        notes.append(
            "int8 saves memory but may be slower, because every launch widens the weights again. "
            "One user measured a decode step at 2.3 times as long as in bfloat16."
        )
    for note in notes:
        typer.echo(f"\n{textwrap.fill(note, 88)}")


def _reference_note(estimate: dict[str, Any]) -> str:
    if encoded := estimate["reference"].get("encoded"):
        slow, fast = encoded["tokens_per_second_range"]
        return (
            f"These rates are for a long job whose inputs have {estimate['input_tokens']} tokens. "
            "With RoBERTa-base on an inf2.xlarge and inputs of 128 tokens, AWS measured "
            f"{encoded['measured_tokens_per_second']:,} tokens a second with its own software "
            f"(our range: {slow:,} to {fast:,})."
        )
    measured = {
        work: "{} ms (our range: {} to {})".format(each["measured_ms"], *each["range_ms"])
        for work, each in estimate["reference"].items()
    }
    return (
        "With Llama-3.1-8B on an inf2.xlarge, AWS's NxD Inference was measured to prefill 1,024 "
        f"tokens in {measured['prefill']}, and to take a decode step of one sequence in "
        f"{measured['decode_one']} and of 32 in {measured['decode']}."
    )


@app.command("compile", epilog=_NOTES["compile"])
@load_flags(without=("backend", "dp_degree", "tokenizer", "add_bos", "device"))
def compile_model(
    model: ModelArgument,
    load_options: LoadKeywords,
    target: Annotated[_Target, typer.Option(help="A Neuron chip, or XLA on this CPU.")],
    generate: Annotated[bool, typer.Option("--generate", help=_HELP["generate"])] = False,
    emit_hlo: Annotated[Path | None, typer.Option(metavar="DIR", help=_HELP["hlo"])] = None,
) -> None:
    """Compile a model's graphs ahead of time. Needs only its config.json."""
    from logitpack.backends.choice import check_target
    from logitpack.backends.devices.neuron import hardware_to_compile_for
    from logitpack.backends.sizing import degree_note
    from logitpack.loading import plan
    from logitpack.options import LoadOptions

    chip = CHIPS.get(target)
    if chip:
        check_target(chip)
    backend, hardware = ("neuron", hardware_to_compile_for(chip)) if chip else ("xla", None)
    engine_config = replace(
        plan(model, backend=backend, hardware=hardware, **load_options), name=model
    )
    if generate and engine_config.layout.bidirectional:
        raise InputError("this model is an encoder, so it cannot generate; leave out --generate")
    typer.echo(f"{engine_config.label} for {target}\n")
    if note := degree_note(engine_config, LoadOptions(**load_options)):
        typer.echo(f"{textwrap.fill(note, 88, break_on_hyphens=False)}\n")
    cache_dir = load_options.get("cache_dir")
    _compile(engine_config, generate, cache_dir, emit_hlo)
    if tower := engine_config.image_tower:
        typer.echo(f"\n{tower.label} for {target}\n")
        _compile(tower, False, cache_dir, emit_hlo and emit_hlo / "image_tower")


def _compile(
    engine_config: "EngineConfig", generate: bool, cache_dir: Path | None, emit_hlo: Path | None
) -> None:
    from logitpack.backends.choice import compiler_for
    from logitpack.backends.compiled.binaries import Binaries, all_graphs
    from logitpack_compiler.cache import CompileCache
    from logitpack_compiler.lowering import lower

    graphs = all_graphs(engine_config, generate)
    _print_plan(graphs, engine_config.memory_per_core())
    try:
        if emit_hlo and engine_config.capabilities.on_neuron_cores:
            _emit(map(lower, graphs), emit_hlo)
            return
        compiler = compiler_for(engine_config.backend, engine_config.chip)
        label = engine_config.label
        cache = CompileCache(compiler, cache_dir, engine_config.identity, label, must_store=True)
        programs = Binaries(engine_config, cache).prepare(graphs)
    except CompileError as error:
        raise Error(str(error)) from error
    if emit_hlo:
        _emit(programs, emit_hlo)
    _print_reports(cache, programs)
    binaries = len({program.code for program in programs})
    typer.echo(
        f"{len(programs)} graphs in {binaries} binaries: {cache.compilations} compiled, "
        f"{binaries - cache.compilations} already in {cache.store.root}"
    )


def _print_plan(graphs: Sequence["Graph"], memory: dict[str, int]) -> None:
    rows = [
        (each.name, readable_size(sum(port.nbytes for port in each.outputs))) for each in graphs
    ]
    print_table(["Graph"], ["Outputs"], rows)
    typer.echo()
    uses = [*memory.items(), ("total", sum(memory.values()))]
    print_table(["Memory per core"], [""], [(use, readable_size(size)) for use, size in uses])
    typer.echo()


def _print_reports(cache: "CompileCache", programs: Sequence["Program"]) -> None:
    """One row for each binary whose log has figures, named after its first graph."""
    firsts: dict[str, Program] = {}
    for program in programs:
        firsts.setdefault(program.key, program)
    rows = []
    for program in firsts.values():
        if report := cache.report(program):
            memory, spills, instructions = report
            rows.append(
                (
                    program.name,
                    cache.store.log_path(program.key).name[:8],
                    "-" if memory is None else readable_size(memory),
                    "-" if spills is None else f"{spills:.1%}",
                    "-" if instructions is None else f"{instructions:,}",
                )
            )
    if rows:
        print_table(["Binary", "Log"], ["Device memory", "Spills", "Instructions"], rows)
        typer.echo(f"These are neuronx-cc's figures, for one core, from {cache.store.logs}\n")


def _emit(programs: Iterable["Program"], folder: Path) -> None:
    from logitpack_compiler.costs import count

    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for program in programs:
        path, cost = folder / f"{program.name}.hlo.pb", count(program.code)
        path.write_bytes(program.code)
        logger.info("wrote %s", path)
        moved = (cost.bytes_read, cost.bytes_written, cost.bytes_all_reduced)
        rows.append((path.name, f"{cost.flops / 1e9:,.1f}", *map(readable_size, moved)))
    print_table(["HLO, per core"], ["GFLOP", "Read", "Written", "All-reduced"], rows)


@cache_app.command("list")
def list_models(cache_dir: _CacheDir = None) -> None:
    """List the models that have been compiled."""
    from logitpack_compiler import upkeep

    store = _open(cache_dir)
    rows = [
        (
            manifest.label or f"model {path.stem[:8]}",
            manifest.target,
            " ".join([manifest.compiler_version or "-", *manifest.flags]),
            str(len(manifest.graphs)),
            readable_size(sum(map(upkeep.size_of, upkeep.binaries_of(manifest, store)))),
            time.strftime("%Y-%m-%d", time.localtime(path.stat().st_mtime)),
        )
        for path, manifest in upkeep.manifests(store).items()
    ]
    if rows:
        print_table(("Model", "Target", "Compiler"), ("Graphs", "Size", "Last used"), sorted(rows))
    sizes = list(map(upkeep.size_of, upkeep.binaries(store)))
    typer.echo(f"{store.root}: {len(sizes)} binaries, {readable_size(sum(sizes))}")
    if sizes := list(map(upkeep.size_of, upkeep.logs(store))):
        typer.echo(f"{store.logs}: {len(sizes)} compiler logs, {readable_size(sum(sizes))}")


@cache_app.command()
def verify(cache_dir: _CacheDir = None) -> None:
    """Check every checksum, and that each listed binary is there."""
    from logitpack_compiler import upkeep

    store = _open(cache_dir)
    if faults := upkeep.faults(store):
        for path, fault in faults.items():
            typer.echo(f"{path}: {fault}")
        remedy = "compiling again repairs them, and `logitpack cache prune` removes them"
        raise Error(f"faults in {len(faults)} of the cache's files; {remedy}")
    counts = f"{len(upkeep.binaries(store))} binaries and {len(upkeep.manifests(store))} manifests"
    typer.echo(f"{store.root}: {counts}, all sound")


@cache_app.command()
def prune(
    cache_dir: _CacheDir = None,
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", min=0, help=_HELP["older"])
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help=_HELP["all"])] = False,
) -> None:
    """Remove damaged files, half-written ones over an hour old, and the logs of failed compiles."""
    from logitpack_compiler import upkeep

    store = _open(cache_dir)
    days = 0 if everything else older_than
    count, freed = upkeep.prune(store, None if days is None else days * _SECONDS_IN_A_DAY)
    typer.echo(f"{store.root}: removed {count} entries, {readable_size(freed)}")


def _open(cache_dir: Path | None) -> "Store":
    from logitpack_compiler.store import Store

    store = Store(cache_dir)
    if store.root.exists() and not store.root.is_dir():
        raise Error(f"{store.root} is not a folder")
    return store


@app.command()
@load_flags(without=("dp_degree", "tokenizer", "add_bos"))
def selftest(
    load_options: LoadKeywords,
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=_HELP["model"])] = None,
    report_path: Annotated[
        Path | None, typer.Option("--report", metavar="FILE", help=_HELP["report"])
    ] = None,
) -> None:
    """Check a chip, or the --backend that you name, against the CPU. Writes a report for bugs."""
    from logitpack.tools.selftest import run
    from logitpack.tools.selftest.report import Report, choose_path, failed, survey

    path, system = choose_path(report_path), survey()
    report = Report(path, system, model, load_options)
    facts = {"system": system.platform, **system.versions, **system.variables}
    for name, fact in (facts | {"model": model or "a small random Llama"}).items():
        _print_row(name, "not found" if fact is None else fact)
    typer.echo()

    failures, result = 0, "failed"
    try:
        with report.listening(), closing(run(model, load_options, system)) as outcomes:
            for outcome in outcomes:  # Each is shown as it comes, in case the next one hangs.
                report.add(outcome)
                _print_row(outcome.check, f"{outcome.verdict}: {outcome.detail}")
                if outcome.verdict == "FAILED":
                    failures += 1
        typer.echo(f"\n{failures} failed." if failures else "\nNo check failed.")
        result = "failed" if failures else "passed"
    except BaseException as error:
        # The traceback of an interrupt shows where the run was stuck.
        report.add(failed("selftest", error))
        result = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        raise
    finally:
        report.finish(result)
        typer.echo(f"The report to send with a bug is {path}")
    raise typer.Exit(1 if failures else 0)


def _print_row(name: str, text: str) -> None:
    typer.echo(f"{name:{_NAME_WIDTH - 1}} {textwrap.indent(text, ' ' * _NAME_WIDTH).lstrip()}")


@app.command("tune", epilog=_NOTES["tune"])
@load_flags(without=("dp_degree", "tokenizer", "add_bos", "device"))
def tune_model(
    model: ModelArgument,
    load_options: LoadKeywords,
    minutes: Annotated[float, typer.Option(min=0, help=_HELP["minutes"])] = 60,
    generate: Annotated[bool, typer.Option("--generate", help=_HELP["tune"])] = False,
) -> None:
    """Time pack sizes, layers per graph and compiler flags. Later loads use the fastest."""
    from logitpack.tools.tune import tune

    kept = []
    for trial in tune(model, load_options, 60 * minutes, generate):
        speed = f"{trial.tokens_per_second:,.0f} tokens/s, " if trial.tokens_per_second else ""
        typer.echo(f"{trial.workload} with {trial.setting}: {speed}{trial.verdict}")
        if trial.verdict == "kept":
            kept.append(f"{trial.setting} for {trial.workload}")
    typer.echo(
        f"\nKept for later loads: {'; '.join(kept)}." if kept else "\nNothing beat the defaults."
    )
