"""The reports of real runs, read as CI and a browser read them."""

import json
from xml.etree import ElementTree

import pytest
from gate import MPIRUN, ROOT, TPGATE, Gate
from markdown_it import MarkdownIt

HOSTILE = "../<img src=x onerror=alert(1)>\"'&]]>`|\\|```\n# [a](b) \x1b[2J\x00"
SHOWN = HOSTILE.replace("\n", "\\n").replace("\x1b", "\\u{1b}").replace("\x00", "\\u{0}")
FAULT = "scale:rank=2,layer=1,op=mlp,by=1.05"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("reports"))
    model = str(ROOT / "manifests" / "synthetic" / "tiny-qwen3")
    case = dict(name=HOSTILE, prompt=HOSTILE, max_new_tokens=2, expected_answers=[HOSTILE])
    for name, fields, own in [("a", {}, case), ("b", {"quantization": HOSTILE}, {"name": "fp8"})]:
        manifest = dict(hf_id=model, testcases=[{**case, **own}], **fields)
        (gate.home / f"{name}.json").write_text(json.dumps(manifest))
    odd = gate.home / "<i>run `x`"
    hostile = [*MPIRUN, "-n", 3, TPGATE, "run", "a.json", "b.json", "--out", odd]
    return {
        "clean": gate.judged(ranks=4).exits(0),
        "faulty": gate.judged("--inject", FAULT, ranks=4).exits(1),
        "short": gate.judged("--world", 4, ranks=3).exits(1),
        "hostile": gate.command(hostile, folder=odd).exits(1),
    }


def junit(done):
    """Each test's name, with its failure, error or skip."""
    cases = ElementTree.parse(done.folder / "junit.xml").iter("testcase")
    marks = ["failure", "error", "skipped"]
    return {it.get("name"): next((part for part in it if part.tag in marks), None) for it in cases}


def test_junit_has_a_green_test_for_each_case_of_a_clean_run(runs):
    assert junit(runs["clean"]) == {case["name"]: None for case in runs["clean"].verdict["cases"]}


def test_junit_gives_the_cause_of_a_failure(runs):
    failure = junit(runs["faulty"])["chat"]
    assert (failure.tag, failure.get("type")) == ("failure", "parity")
    assert "rank 2" in failure.get("message") and "tpgate replay" in failure.text


def test_junit_fails_for_a_finding_outside_any_case(runs):
    assert junit(runs["short"])["(run)"].get("type") == "roll_call"


def test_junit_keeps_hostile_text_as_text_and_a_case_not_run_as_an_error(runs):
    marks = {name: mark.tag for name, mark in junit(runs["hostile"]).items()}
    assert marks == {SHOWN: "failure", "fp8": "error"}


def markdown(done):
    tokens = (
        MarkdownIt("commonmark").enable("table").parse((done.folder / "summary.md").read_text())
    )
    return [part for token in tokens for part in token.children or [token]]


def test_the_summary_names_the_verdict_the_rank_and_the_next_step(runs):
    clean, faulty = (" ".join(it.content for it in markdown(runs[n])) for n in ["clean", "faulty"])
    assert "tpgate: PASS" in clean and "6 of 6 cases passed" in clean
    assert all(words in faulty for words in ["tpgate: FAIL", "rank 2", FAULT, "tpgate replay"])


def test_the_summary_shows_hostile_text_only_as_code(runs):
    parts = markdown(runs["hostile"])
    assert {part.type for part in parts if "onerror" in part.content} == {"code_inline", "fence"}
    assert sum(part.content == SHOWN for part in parts) >= 2
    assert not [part for part in parts if part.type.startswith(("html", "link", "image"))]


@pytest.fixture(scope="module")
def show(runs, browse):
    return lambda name, **options: browse(runs[name].folder, **options)


def colour(cell):
    return cell.evaluate("cell => getComputedStyle(cell).backgroundColor")


def test_the_heat_map_marks_the_faulty_rank_and_layer_and_nothing_else(show):
    page = show("faulty")
    assert page.locator("h1").inner_text() == "tpgate: FAIL"
    heat = page.locator(".heat").first
    wrong = heat.locator("td.over")
    assert wrong.is_visible() and wrong.get_attribute("title").startswith("rank 2, layer 1 mlp: ")
    assert colour(wrong) != colour(heat.locator("td").first)
    cell = wrong.bounding_box()
    row = heat.get_by_role("rowheader", name="rank 2").bounding_box()
    column = heat.get_by_role("columnheader", name="1", exact=True).bounding_box()
    assert cell["y"] == row["y"] and column["x"] < cell["x"] < column["x"] + column["width"]


def test_a_clean_page_has_no_mark_and_opens_a_case_on_a_click(show):
    page = show("clean")
    assert page.locator("td.over, td.none").count() == 0
    assert page.locator(".heat").first.locator("td").count() == 4 * 10
    last = page.locator(".case").last
    assert not last.locator(".heat").is_visible()
    last.locator("summary").click()
    assert last.locator(".heat").is_visible()


def test_the_page_keeps_hostile_text_as_text_and_fits_a_phone(show):
    page = show("hostile", viewport={"width": 360, "height": 640})
    assert page.locator(".name").all_text_contents() == [SHOWN, "fp8"]
    assert page.locator("img, a, script, pre i").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
