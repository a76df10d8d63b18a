import shutil
from pathlib import Path

import pytest
from gate import ROOT, SMOLLM2, SMOLLM2_REVISION, Gate


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)


@pytest.fixture(scope="session")
def smollm2():
    """The folder of the real checkpoint, in the hub's cache."""
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.safetensors", "*.txt"]
    return Path(
        snapshot_download(
            SMOLLM2, revision=SMOLLM2_REVISION, allow_patterns=wanted, ignore_patterns=["*/*"]
        )
    )


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """The built-in suite's model, as files."""
    folder = tmp_path_factory.mktemp("small")
    Gate(folder)(
        "synth", "--like", ROOT / "crates/runtime/src/builtin/config.json", "--to", "model"
    ).exits(0)
    return folder / "model"


@pytest.fixture(scope="session")
def hybrid_model(tmp_path_factory):
    """A small Qwen3.5 with 4 key and 12 value heads."""
    folder = tmp_path_factory.mktemp("hybrid")
    Gate(folder)("synth", "--like", ROOT / "tests/hybrid.json", "--to", "model").exits(0)
    return folder / "model"


@pytest.fixture(scope="module")
def browse():
    """Opens the report of a folder in Chromium."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def browse(folder, **options):
            page, events = browser.new_page(**options), []
            for kind in ["request", "dialog", "console", "pageerror"]:
                page.on(kind, lambda _, kind=kind: events.append(kind))
            page.goto((folder / "report.html").as_uri())
            assert events == ["request"], "the page loads nothing else and runs nothing"
            return page

        yield browse
