"""The commands in the docs work as they are written, and the links lead somewhere."""

import json
import re
import sys
from pathlib import Path

import pytest
from gate import ROOT
from pages import blocks, script

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


# test_install.py runs the walk-through, from the wheel.
WITH_COMMANDS = [page for page in PAGES if blocks(page) and page.name != "walkthrough.md"]


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda it: it.name)
def test_the_commands_on_a_page_run_in_order(gate, page):
    for name in ["manifests", "scripts", "hostfiles", "tap", "target"]:
        (gate.home / name).symlink_to(ROOT / name)
    gate.shell(f"PATH={Path(sys.executable).parent}:$PATH\nset -x\n{script(page)}").exits(0)


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_links_lead_to_files_and_headings(page):
    def leads_somewhere(path, anchor):
        target = page.parent / path if path else page
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in titles]
        return anchor in anchors if anchor else target.exists()

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_failure_in_the_readme_is_what_the_program_prints(gate):
    readme = ROOT / "README.md"
    printed = gate.shell(re.sub(r"\s+# exits 1$", " || true", blocks(readme)[0], flags=re.M)).stdout
    shown = re.search(r"^```text\n(.*?)^```", readme.read_text(), re.M | re.S)[1].splitlines()
    printed = re.sub(r"\(\S+, cpu\)", "(node07, cpu)", printed)
    assert [line for line in shown if line.rstrip(" …") not in printed] == []


def test_every_kind_of_fault_is_documented(gate):
    kinds = gate("--inject", "x").stderr.split("The kinds are: ")[1].splitlines()[0].split(", ")
    page = (ROOT / "docs/faults.md").read_text()
    assert len(kinds) > 30 and [kind for kind in kinds if f"`{kind}`" not in page] == []


def test_the_quickstart_ends_in_a_pass(gate):
    done = gate.command([ROOT / "scripts/quickstart", "--out", gate.home / "run"]).exits(0)
    assert "tpgate: 4 ranks" in done.stdout and "PASS: 6 of 6" in done.stdout
    assert "\ufffd" not in done.stdout and "0.00" not in done.stdout
    checks = json.loads((gate.home / "run/verdict.json").read_text())["cases"][0]["checks_run"]
    proved, _, after = done.stdout.partition("Proved")[2].partition("Run next:")
    assert re.findall(r"^  (\w+) ", proved, re.M) == checks and len(checks) == 8
    assert "tpgate-launch -n 4 controls" in after


def test_only_a_pass_of_the_built_in_model_says_what_it_proved(gate, small_model):
    skipped = gate.judged("--case", "chat", "--skip", "parity", ranks=2).exits(0).stdout
    assert "\n  collective " in skipped and "\n  parity " not in skipped
    assert "Proved" not in gate.judged("--case", "chat", "--inject", "nan:rank=0").exits(1).stdout
    assert "Proved" not in gate.judged("--model", small_model, "--prompt", "Hi").exits(0).stdout
