"""The JSON file that `logitpack selftest` writes, to be sent with a bug.

It is saved at every change, so that even a crash leaves it. Paths, addresses, secrets and the
user's names become `<path>` or `<private>`. It has these keys:

- `format` and `version`: "logitpack selftest report" and 1.
- `result`: `passed`, `failed`, `interrupted`, or `unfinished` if the process died.
- `system`: the operating system.
- `versions`: those of Python, the packages, `neuronx-cc`, `libnrt` and the `driver`, or null.
- `chip`: its `family`, `cores` and `visible_cores`.
- `environment`: `NEURON_CC_FLAGS` and a few other variables. Other `NEURON_RT_` ones are "set".
- `model` ("built in" or `<private>`), and the `options` that were given.
- `settings`: the buckets, memory and model's sizes that loading settled, or null.
- `checks`: each one's `name`, `verdict` (`ok`, `FAILED` or `skipped`) and `detail`, which holds any
  error or traceback.
- `times`: for each `bucket`, the `runs_ms` of three warm runs, their median `measured_ms`, and
  `plan_ms`, which is the fast and the slow end of the estimate for NeuronCores, or null if no graph
  is compiled. For an encoder, `bucket` may also name a head, which is timed with its forward.
- `warnings`: the text of each.
- `failed_compiles`: each `error`, with the last 40 lines of the compiler's log as `log_tail`.
- `binaries`: each one's `graph`, `build`, `sha256` and `bytes`, and the compiler's `figures`:
  `memory_bytes`, `spill_share` and `instructions`.
"""

import getpass
import inspect
import json
import logging
import os
import platform
import re
import socket
import statistics
import sysconfig
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

import logitpack
import logitpack_compiler
from logitpack.backends.devices.libnrt import Library
from logitpack.backends.devices.neuron_host import allowed_cores, libnrt_warning
from logitpack.backends.hardware import BACKENDS
from logitpack.checkpoints.saved import ADAPTER_CONFIG
from logitpack.errors import Error, InputError
from logitpack.tools.estimate import TimeRange
from logitpack_compiler.errors import CompileError
from logitpack_compiler.neuronx_cc import NeuronxCc, known_faults

_FORMAT, _VERSION = "logitpack selftest report", 1
_DEFAULT_NAME = "logitpack-selftest.json"
_LARGEST_BYTES = 2**26  # A larger file is no report, and is not read to find that out.
_LOG_LINES, _LOG_COLUMNS = 40, 400
# A binary's first launches are also compared with the CPU, so they are slow and are not timed.
RUNS, _TIMED_RUNS = 6, 3
# The values of all other options are left out, so that a new option is private by default.
_PUBLIC_OPTIONS = (
    *("backend", "device", "dtype", "quantization", "tp_degree", "max_length"),
    *("buckets", "layers_per_graph", "prefix_cache"),
)

_PACKAGES = ("logitpack", "torch", "transformers", "jaxlib", "torch-neuronx")
_DRIVER_VERSION = Path("/sys/module/neuron/version")
# Other variables may hold a secret, a path or an address. Of libnrt's, only the names are shown.
_SHOWN_VARIABLES = (
    "LOGITPACK_CHECK_BINARIES",
    "LOGITPACK_COMPILE_JOBS",
    "LOGITPACK_KERNELS",
    "LOGITPACK_NO_COMPILE",
    "NEURON_CC_FLAGS",
    "NEURON_LOGICAL_NC_CONFIG",
    "NEURON_RT_EXEC_TIMEOUT",
    "NEURON_RT_LOG_LEVEL",
    "NEURON_RT_NUM_CORES",
    "NEURON_RT_VISIBLE_CORES",
)

_PRIVATE, _PATH = "<private>", "<path>"
_SECRET_NAME = re.compile("TOKEN$|KEY|SECRET|PASS|AUTH|CREDENTIAL", re.IGNORECASE)
# A shorter value of any other variable, such as "1" or "true", would match by chance.
_SHORTEST_VALUE = 6
# These are no secrets even in a variable such as HF_HUB_DISABLE_IMPLICIT_TOKEN.
_SWITCH_VALUES = {"0", "1", "true", "false", "yes", "no", "on", "off"}
_PUBLIC_FLAG_WORD = re.compile(
    r"--?[A-Za-z][\w-]*|\d+|(inf|trn)\dn?|transformer|generic|none|matmult|all|(bf|fp|tf)\d+"
    r"|debug|info|warning|error|critical"
)
# A folder or a virtual environment often has one of these names, and our messages need them.
_PUBLIC_WORDS = {"logitpack", "model", "neuron", "python", "torch", "transformers", *BACKENDS}
# Anything with a slash may be a path, a URL or a hub id. Only in quotes can it hold spaces.
_LOCATION = re.compile(
    r"""(?<!\w)(["'])[^"'\n/]*/[^"'\n]*\1"""
    r"""|(?<![^\s"'(])[^\s"'(]*?(?:[^\s"'(]/|/[^\s"']|\.gguf\b)[^\s"']*"""
)
_SOURCE_FILE = re.compile(r".*(?:site|dist)-packages/([\w./-]+\.py)\b")
# A version of libnrt looks like an IP address.
_ADDRESS_OR_TOKEN = re.compile(
    r"(?<![\w.+-])[\w.+-]+@[\w.-]+|\bhf_\w{20,}|(?<!libnrt )(?<![\w.])\d{1,3}(\.\d{1,3}){3}\b"
)


class Timing(NamedTuple):
    bucket: str
    measured_ms: float
    runs_ms: list[float]
    plan_ms: list[float] | None

    def __str__(self) -> str:
        measured = f"{self.measured_ms:,.1f} ms"
        if self.plan_ms is None:
            return measured
        fast, slow = self.plan_ms
        return f"{measured}; for NeuronCores, plan estimates {fast:,.1f} to {slow:,.1f} ms"


def timing(label: str, seconds: list[float], planned: TimeRange | None = None) -> Timing:
    runs_ms = [round(1000 * each, 3) for each in seconds[-_TIMED_RUNS:]]
    plan_ms = [round(1000 * total, 3) for total in planned.totals] if planned else None
    return Timing(label, statistics.median(runs_ms), runs_ms, plan_ms)


class Outcome(NamedTuple):
    """The result of one check."""

    check: str
    verdict: Literal["ok", "FAILED", "skipped"]
    detail: str
    timing: Timing | None = None
    settings: dict[str, Any] | None = None


class Skip(Exception):
    """A check that cannot be made here."""


def attempt(check: str, test: Callable[[], str | Timing]) -> Outcome:
    """`test` raises, or says what it found."""
    try:
        found = test()
    except Skip as reason:
        return Outcome(check, "skipped", str(reason))
    except Exception as error:
        return failed(check, error)
    return Outcome(check, "ok", str(found), found if isinstance(found, Timing) else None)


def failed(check: str, error: BaseException) -> Outcome:
    """Our own errors explain themselves. For any other, a bug report needs the traceback."""
    lines = [str(error)] if isinstance(error, Error) else traceback.format_exception(error)
    return Outcome(check, "FAILED", "".join(lines).rstrip())


@dataclass
class _FoundChip:
    family: str | None = None
    cores: int = 0
    visible_cores: int = 0


@dataclass(frozen=True)
class Survey:
    platform: str
    versions: dict[str, str | None]  # None stands for what was not found.
    chip: _FoundChip
    variables: dict[str, str]
    problems: list[str]  # They say what Neuron lacks, or has too old a version of.


def survey() -> Survey:
    """What is installed, and what Neuron still needs. It claims no core."""
    versions: dict[str, str | None] = {"python": platform.python_version()}
    versions |= dict.fromkeys((*_PACKAGES, "neuronx-cc", "libnrt", "driver"))
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    with suppress(OSError):
        versions["driver"] = _DRIVER_VERSION.read_text().strip()

    chip = _FoundChip()
    problems = []
    try:
        library = Library()
        versions["libnrt"] = ".".join(map(str, library.version()))
        chip.cores = library.total_cores()
        with suppress(Error):
            chip.family = library.instance_family()
        chip.visible_cores = len(allowed_cores(library))
    except Error as error:
        problems.append(str(error))
    problems += filter(None, [libnrt_warning()])
    try:
        compiler = NeuronxCc()
        versions["neuronx-cc"] = compiler.version
        # The remedy for an old compiler depends on the back end, which gives it when it compiles.
        problems += filter(None, [compiler.absence, known_faults(compiler.version)])
    except CompileError as error:
        problems.append(str(error))

    variables = {
        name: value if name in _SHOWN_VARIABLES else "set"
        for name, value in sorted(os.environ.items())
        if name in _SHOWN_VARIABLES or name.startswith("NEURON_RT_")
    }
    return Survey(platform.platform(), versions, chip, variables, problems)


def choose_path(given: Path | None) -> Path:
    """Refuses a file that holds anything but an earlier report."""
    path = given or Path(_DEFAULT_NAME)
    if given is None and not os.access(os.curdir, os.W_OK):
        return Path(tempfile.mkdtemp(prefix="logitpack-"), _DEFAULT_NAME)
    if path.exists() and not _is_report(path):
        raise InputError(
            f"{path} exists and is not a report of selftest, so it was left alone; "
            "name another file with --report"
        )
    return path


def _is_report(path: Path) -> bool:
    if path.is_file() and path.stat().st_size < _LARGEST_BYTES:
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            return bool(json.loads(path.read_bytes())["format"] == _FORMAT)
    return False


class Report(logging.Handler):
    """As a handler, it gathers warnings, and the records that carry a binary or a compile log."""

    def __init__(
        self, path: Path, system: Survey, model: str | None, options: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self._path = path
        self._saving = threading.RLock()
        private = {key: str(value) for key, value in options.items() if key not in _PUBLIC_OPTIONS}
        self._redact = Redactor([*private.values(), model] if model else private.values())
        self._content: dict[str, Any] = {
            "format": _FORMAT,
            "version": _VERSION,
            "result": "unfinished",
            "system": self._redact(system.platform),
            "versions": system.versions,
            "chip": asdict(system.chip),
            "environment": {name: self._redact(value) for name, value in system.variables.items()},
            "model": _PRIVATE if model else "built in",
            "options": {**options, **dict.fromkeys(private, _PRIVATE)},
            "settings": None,
            "checks": [],
            "times": [],
            "warnings": [],
            "failed_compiles": [],
            "binaries": [],
        }
        try:
            self._save()
        except OSError as error:
            raise InputError(
                f"cannot write the report to {path} ({error.strerror}); "
                "name another file with --report"
            ) from error

    def add(self, outcome: Outcome) -> None:
        if outcome.settings:
            self._content["settings"] = outcome.settings
        if outcome.timing:
            self._append("times", outcome.timing._asdict())
        detail = self._redact(outcome.detail)
        self._append(
            "checks", {"name": outcome.check, "verdict": outcome.verdict, "detail": detail}
        )

    def finish(self, result: str) -> None:
        self._content["result"] = result
        self._save()

    @contextmanager
    def listening(self) -> Iterator[None]:
        logger = logging.getLogger("logitpack")
        show = warnings.showwarning

        def record_and_show(message: Warning | str, *details: Any, **keywords: Any) -> None:
            self._append("warnings", self._redact(str(message)))
            show(message, *details, **keywords)

        level = logger.level
        logger.setLevel(logging.DEBUG)
        logger.addHandler(self)
        warnings.showwarning = record_and_show
        try:
            yield
        finally:
            warnings.showwarning = show
            logger.removeHandler(self)
            logger.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        if binaries := getattr(record, "binaries", None):
            self._append("binaries", *map(asdict, binaries))
        elif (log := getattr(record, "compile_log", None)) is not None:
            # It is cut only after it is redacted, since half of a secret would not be recognised.
            tail = self._redact("\n".join(log.splitlines()[-_LOG_LINES:])).splitlines()
            lines = [line[:_LOG_COLUMNS] for line in tail]
            error = self._redact(record.getMessage())
            self._append("failed_compiles", {"error": error, "log_tail": lines})
        elif record.levelno >= logging.WARNING:
            self._append("warnings", self._redact(record.getMessage()))

    def _append(self, key: str, *entries: object) -> None:
        # A full disk must not stop the checks. If it stays full, `finish` raises.
        with self._saving, suppress(OSError):
            self._content[key] += [entry for entry in entries if entry not in self._content[key]]
            self._save()

    def _save(self) -> None:
        path = self._path.resolve()
        with self._saving, tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
            draft = Path(folder, _DEFAULT_NAME)
            draft.write_text(json.dumps(self._content, indent=2) + "\n")
            draft.replace(path)


class Redactor:
    """Takes the user's names, paths and secrets out of text that will leave their machine.

    `names` are the models, files and folders that the user gave.
    """

    def __init__(self, names: Iterable[str]) -> None:
        words = {*_of_names(names), *_of_host(), *_of_environment()} - _PUBLIC_WORDS
        longest_first = sorted(filter(re.compile(r"\w").search, words), key=len, reverse=True)
        self._private = re.compile("|".join(map(_pattern, longest_first)), re.IGNORECASE)
        self._source_folders = {
            f"{Path(inspect.getfile(package)).parent}/": f"site-packages/{package.__name__}/"
            for package in (logitpack, logitpack_compiler)
        } | {f"{sysconfig.get_path('stdlib')}/": "site-packages/"}

    def __call__(self, text: str) -> str:
        for folder, short in self._source_folders.items():
            text = text.replace(folder, short)
        text = _LOCATION.sub(_public_part, self._private.sub(_PRIVATE, text))
        return _ADDRESS_OR_TOKEN.sub(_PRIVATE, text)


def _public_part(location: re.Match[str]) -> str:
    """An installed source file keeps its place in its package, so that tracebacks can be read."""
    whole = location[0]
    source = _SOURCE_FILE.match(whole)
    punctuation = whole[len(whole.rstrip(".,;:)")) :]
    return (source[1] if source else _PATH) + punctuation


def _pattern(word: str) -> str:
    """A short word counts only where it stands alone, or a user named "al" would spoil "all"."""
    escaped = re.escape(word)
    return escaped if len(word) >= 8 else rf"(?<![a-z0-9]){escaped}(?![a-z0-9])"


def _spellings(name: str) -> tuple[str, ...]:
    """If `name` is a path, a message may show it in any of these forms."""
    expanded = os.path.expanduser(name)
    return name, os.path.abspath(expanded), os.path.realpath(expanded)


def _of_names(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        path = Path(os.path.abspath(os.path.expanduser(name)))
        yield from (*_spellings(name), path.name, path.stem)
        if not os.path.isabs(name):  # It may be a hub id, whose owner is private too.
            yield from name.split("/")
        with suppress(OSError, ValueError, LookupError, TypeError):
            base = json.loads((path / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
            if isinstance(base, str):
                yield from (base, Path(base).name)


def _of_host() -> Iterator[str]:
    host = socket.gethostname()
    yield from (host, host.partition(".")[0], os.path.expanduser("~"))
    with suppress(KeyError, OSError):
        yield getpass.getuser()
    with suppress(OSError):
        yield os.getcwd()


def _of_environment() -> Iterator[str]:
    for name, value in os.environ.items():
        if name == "NEURON_CC_FLAGS":
            words = re.split(r"""[\s='"]+""", value)
            yield from (word for word in words if not _PUBLIC_FLAG_WORD.fullmatch(word))
        elif name not in _SHOWN_VARIABLES:
            is_secret = _SECRET_NAME.search(name) and value.lower() not in _SWITCH_VALUES
            if len(value) >= _SHORTEST_VALUE or is_secret:
                yield from _spellings(value)
            with suppress(ValueError):
                url = urlsplit(value)
                yield from filter(None, (url.hostname, url.username, url.password))
