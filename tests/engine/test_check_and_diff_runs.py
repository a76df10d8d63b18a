"""`check` and `diff` on tpgate's own run folders."""

import shutil

import pytest
from gate import Gate

FAULT = "scale:rank=2,layer=1,op=mlp,by=1.5"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("runs"))
    return {
        "one": gate.judged().exits(0),
        "three": gate.judged("--chunk", 5, ranks=3).exits(0),
        "spoiled": gate.judged("--inject", FAULT, ranks=3).exits(1),
    }


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_stored_run_gets_the_same_verdict_and_is_left_as_it_was(gate, runs):
    for run in runs.values():
        before = contents(run.folder)
        assert gate.judged("check", run.folder).exits(run.code).verdict == run.verdict
        gate("check", run.folder, "--out", run.folder).refuses("never overwritten")
        assert contents(run.folder) == before


def test_one_failed_folder_among_several_fails(gate, runs):
    gate("check", runs["one"].folder, runs["three"].folder).exits(0)
    done = gate("check", runs["spoiled"].folder, runs["one"].folder).exits(1)
    assert all(f"{runs[name].folder}:" in done.stdout for name in ["spoiled", "one"])


def test_runs_agree_across_worlds_and_chunks(gate, runs):
    done = gate.judged("diff", runs["one"].folder, runs["three"].folder).exits(0)
    assert len(done.verdict["cases"]) == len(runs["one"].verdict["cases"])


def test_a_fault_is_placed_and_its_rank_named_where_the_shardings_allow(gate, runs):
    spoiled, place = runs["spoiled"].folder, {"layer": 1, "op": "mlp"}
    gate.judged("diff", runs["three"].folder, spoiled).blames("parity", [2], **place)
    gate.judged("diff", runs["one"].folder, spoiled).blames("parity", [], **place)


def test_a_run_that_failed_its_own_checks_fails_diff(gate, runs):
    shared = gate.judged("--inject", "shared_gpu:rank=1", ranks=3).exits(1)
    done = gate.judged("diff", runs["one"].folder, shared.folder)
    done.blames("roll_call", shared.cause["ranks"])
    assert shared.cause["message"] in done.cause["message"]


def test_a_run_is_not_compared_with_itself(gate, runs, tmp_path):
    run = runs["three"].folder
    (tmp_path / "link").symlink_to(run)
    for same in [run, f"{run}/../{run.name}/", "link", shutil.copytree(run, tmp_path / "copy")]:
        gate("diff", run, same).refuses("the same run")


def test_a_journal_that_is_cut_short_fails_both_commands(gate, runs, tmp_path):
    copy = shutil.copytree(runs["three"].folder, tmp_path / "copy")
    journal = copy / "rank-1.jsonl"
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:-3]))
    gate.judged("check", copy).blames("roll_call", [1])
    gate.judged("diff", runs["one"].folder, copy).blames("roll_call", [1])


def test_diff_refuses_when_it_could_compare_nothing(gate, runs, tmp_path):
    one, untraced = runs["one"].folder, gate.judged("--trace-tokens", 0).exits(0).folder
    gate("diff", one, untraced).refuses(untraced, "nothing to compare")
    gate("diff", one, gate.judged("--prompt", "Other words").folder).refuses("no case")
    gate("diff", one, runs["three"].folder, "--case", "absent").refuses("selects nothing")
    gate("diff", one, tmp_path).refuses("not a run folder")
