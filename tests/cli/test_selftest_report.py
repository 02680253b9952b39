"""The file that `logitpack selftest` writes: it is always there, and holds nothing private."""

import getpass
import json
import logging
import os
import shutil
import socket
import tempfile
import warnings
from pathlib import Path

import pytest
from typer.testing import CliRunner

from logitpack import InputError, Model
from logitpack.cli import build_app
from logitpack.tools.selftest.report import Redactor
from tests.standins.instance import on_standins
from tests.support.models import tiny_checkpoint

DEFAULT = Path("logitpack-selftest.json")
# Each planted string holds "zq", which nothing else in a report does.
VARIABLES = {
    "HOME": "/home/zqhome folder",
    "HF_TOKEN": "zqtoken",
    "LOGITPACK_API_KEY": "zqk",
    "NEURON_RT_ROOT_COMM_ID": "zqpeer:4000",
    "NEURON_ZQPROJECT": "1",
    "NEURON_CC_FLAGS": "--optlevel=2 --logfile=zqlog.txt",
    "SOME_MIRROR": "https://zqlogin:zqword@zqmirror.example/simple",
    "SOME_PROMPT": "a zqprompt of theirs",
}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def selftest(*arguments):
    command = ["selftest", "--buckets=16", *map(str, arguments)]
    return CliRunner().invoke(build_app(), command, catch_exceptions=False)


def last_check(path=DEFAULT):
    return json.loads(path.read_text())["checks"][-1]


@pytest.fixture
def planted(monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(getpass, "getuser", lambda: "zquser")
    monkeypatch.setattr(socket, "gethostname", lambda: "zqhost.zqcorp.example")


@pytest.mark.usefixtures("planted")
def test_errors_warnings_and_tracebacks_hold_nothing_of_the_users(tmp_path, monkeypatch):
    model = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "our zqsecret models" / "zqnet")
    words = [*VARIABLES.values(), model, "ZQNET", "zquser", "zqhost", "zqmirror.example", "zqword"]
    words += ["zqorg/zqbase", "'/mnt/a zqlong name/x'", "zqfile.gguf", "me@zqmail.example"]
    words += ["hf_zq" + "x" * 30, "zqcache", "10.1.2.3"]
    text = f"cannot read {', '.join(map(str, words))}"

    def fail(*_, **__):
        logging.getLogger("logitpack.compiler").warning("%s", text)
        warnings.warn(text, stacklevel=1)
        raise RuntimeError(text) from OSError(2, "No such file", str(model / "weights"))

    monkeypatch.setattr(Model, "logits", fail)
    with warnings.catch_warnings(action="always", record=True):
        result = selftest(model, "--backend=torch", "--cache-dir", tmp_path / "zqcache")
    assert (result.exit_code, text in result.stdout) == (1, True)
    written = DEFAULT.read_text()
    for private in ("zq", "10.1.2.3", str(tmp_path), str(Path(__file__).parents[2])):
        assert private not in written.lower()

    report, detail = json.loads(written), last_check()["detail"]
    assert "RuntimeError: cannot read <private>" in detail
    assert "File logitpack/tools/selftest/buckets.py, line" in detail
    assert [each[:11] for each in report["warnings"]] == ["cannot read"]
    assert report["environment"] == {
        "NEURON_CC_FLAGS": "--optlevel=2 --logfile=<private>",
        "NEURON_RT_ROOT_COMM_ID": "set",
    }
    assert report["options"] == {"backend": "torch", "buckets": [16], "cache_dir": "<private>"}


@pytest.mark.usefixtures("planted")
def test_the_terminal_shows_no_secret_from_the_environment():
    assert "zqk" not in selftest("/no/such/folder", "--backend=torch").stdout


def test_the_name_of_an_adapters_base_is_private_too(tmp_path):
    config = {"peft_type": "LORA", "base_model_name_or_path": "/mnt/a zqlong name/zqbase"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert "zqbase" in selftest(tmp_path, "--backend=torch").stdout
    assert last_check()["name"] == "plan"
    assert "zq" not in DEFAULT.read_text()


def test_a_path_is_private_however_it_was_typed(monkeypatch):
    monkeypatch.setenv("LOGITPACK_CACHE_DIR", "~/big zqclient job//cache/")
    redact = Redactor(["~/a zqlong name/net"])
    for folder in ("big zqclient job/cache", "a zqlong name/net"):
        assert redact(f"see {Path.home() / folder / 'file'}") == "see <path>"


def test_what_we_need_to_read_is_kept(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "al")
    monkeypatch.setenv("CONDA_DEFAULT_ENV", "logitpack")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setenv("NEURON_CC_FLAGS", "--verbose=info")
    redact = Redactor(["./model"])
    assert redact("--verbose=info gave status 1") == "--verbose=info gave status 1"
    text = "logitpack: libnrt 2.34.10.0, neuronx-cc 2.28.7631.0 and all 3 / 4 of the model's rows"
    assert redact(text) == text
    frame = 'File "/srv/zq env/lib/site-packages/neuronxcc/driver/Job.py", line 3, for al'
    assert redact(frame) == "File neuronxcc/driver/Job.py, line 3, for <private>"


@pytest.mark.parametrize(("condition", "check"), [("", "tiny graph"), ("layers>0", "load")])
@on_standins(STANDIN_CC_FAULT="fail", NEURON_CC_FLAGS="--optlevel=1 --model-type=transformer")
def test_it_holds_the_tail_of_a_failed_compiles_log(condition, check, tmp_path):
    os.chdir(tmp_path)
    os.environ["STANDIN_CC_WHEN"] = condition
    model = shutil.copytree(tiny_checkpoint("llama", num_hidden_layers=1), tmp_path / "zqnet")
    tempfile.tempdir = tempfile.mkdtemp(prefix="zq", dir=tmp_path)  # The log names the HLO's file.
    result = selftest(model, "--tp-degree=1", "--cache-dir", tmp_path / "zqcache")
    assert (result.exit_code, "zqcache" in result.stdout) == (1, True)
    report = json.loads(DEFAULT.read_text())
    assert next(each["name"] for each in report["checks"] if each["verdict"] == "FAILED") == check
    failure = report["failed_compiles"][0]
    assert "NCC_INLA001" in failure["error"]
    assert failure["log_tail"][0].startswith("compiling ")
    assert failure["log_tail"][-1] == "(DMACopy: I-1)"
    assert "zq" not in DEFAULT.read_text()


def test_it_is_there_during_a_check_and_after_an_interrupt(monkeypatch):
    during = []

    def interrupt(*_, **__):
        during.append(json.loads(DEFAULT.read_text()))  # This is what a crash would leave.
        raise KeyboardInterrupt

    monkeypatch.setattr(Model, "score", interrupt)
    result = selftest(tiny_checkpoint("llama"), "--backend=torch")
    assert (during[0]["result"], during[0]["checks"][-1]["name"]) == ("unfinished", "load")
    assert (result.exit_code, result.stdout.split()[-1]) == (130, str(DEFAULT))
    assert json.loads(DEFAULT.read_text())["result"] == "interrupted"
    assert "in _check_span" in last_check()["detail"]


def test_it_is_there_after_an_error_outside_any_check():
    with pytest.raises(InputError, match="backend must be"):
        selftest("--backend=tpu")
    report = json.loads(DEFAULT.read_text())
    assert (report["format"], report["version"]) == ("logitpack selftest report", 1)
    assert (report["result"], last_check()["verdict"]) == ("failed", "FAILED")


def test_it_replaces_an_earlier_report_at_the_path_that_was_chosen():
    for dtype in ("float32", "float16"):
        result = selftest("/no/such", "--backend=torch", f"--dtype={dtype}", "--report=mine.json")
        assert result.stdout.split()[-1] == "mine.json"
        assert json.loads(Path("mine.json").read_text())["options"]["dtype"] == dtype
    assert os.listdir() == ["mine.json"]


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"[1]", b'{"format": "theirs"}'])
@pytest.mark.parametrize("flags", [[], ["--report", DEFAULT]])
def test_it_replaces_no_other_file(content, flags):
    DEFAULT.write_bytes(content)
    with pytest.raises(InputError, match=r"not a report.*--report"):
        selftest(*flags)
    assert DEFAULT.read_bytes() == content


@pytest.mark.parametrize(("path", "message"), [(".", "not a report"), ("a/b", "cannot write")])
def test_a_path_that_cannot_hold_it_is_refused_at_once(path, message):
    with pytest.raises(InputError, match=message):
        selftest("--report", path)
