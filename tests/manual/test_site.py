"""The site builds, its links lead somewhere, and its reference is complete."""

import re
import subprocess
import sys

import pytest

import logitpack
from logitpack.options import LOAD_OPTIONS, SAMPLING_OPTIONS
from tests.manual.pages import ROOT


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A strict build fails on any link or anchor that leads nowhere."""
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert built.returncode == 0, built.stderr
    return folder


def anchors(site, page):
    folder = site if page == "index" else site / page
    return set(re.findall(r' id="([^"]+)"', (folder / "index.html").read_text()))


def test_the_readmes_links_lead_somewhere(site):
    links = re.findall(r"\]\((?!https://)([^)#]+)#?([^)]*)\)", (ROOT / "README.md").read_text())
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists()
        if anchor:
            assert anchor in anchors(site, (ROOT / path).stem.lower())


def test_the_reference_has_every_public_name_and_option(site):
    methods = [name for name in dir(logitpack.Model) if not name.startswith("_")]
    names = [
        *logitpack.__all__,
        *(f"Model.{name}" for name in methods),
    ]
    assert {f"logitpack.{name}" for name in names} <= anchors(site, "reference")
    page = (site / "reference" / "index.html").read_text()
    assert {*LOAD_OPTIONS, *SAMPLING_OPTIONS} <= set(re.findall(r"options\.\w+\.(\w+)\">", page))


def test_the_reference_has_no_private_name(site):
    assert not [name for name in anchors(site, "reference") if "._" in name]


def test_no_page_loads_anything_from_another_site(site):
    for page in site.rglob("*.html"):
        assert not re.findall(r'<(?:img|link|script)\b[^>]*"(?:https?:)?//[^>]*', page.read_text())
