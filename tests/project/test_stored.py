"""This release must still use the files that each release stored. They are never made again.

The `data` tests of crates/judge check that the stored runs get the verdicts that they had.
"""

import shutil

import pytest
from gate import LAUNCH, ROOT

RELEASES = sorted((ROOT / "tests/stored").iterdir())
PACKS = sorted(ROOT.glob("tests/stored/*/*.pack"))
MODEL = ROOT / "manifests/synthetic/tiny-qwen3"
each_release = pytest.mark.parametrize("stored", RELEASES, ids=lambda it: it.name)


@each_release
def test_a_run_folder_is_checked_and_replayed(gate, stored):
    gate("check", stored / "passed").exits(0)
    gate("check", stored / "killed").exits(1)
    again = gate("replay", stored / "wrong", "--rank", 1, "--model", MODEL).exits(1)
    assert "the fault reproduces" in again.stdout


@each_release
def test_a_run_folder_is_compared_with_a_new_run(gate, stored):
    manifest = stored / "manifests/stored.json"
    new = gate.judged("run", manifest, "--model", MODEL, ranks=2).exits(0).folder
    gate("diff", stored / "passed", new).exits(0)
    gate.judged("diff", new, stored / "wrong").blames("parity", [1, 2], layer=1, op="mlp")


@each_release
def test_a_manifest_its_golden_and_the_history_of_nights_are_still_used(gate, stored):
    shutil.copytree(stored / "nights", gate.home / "nights")
    night = [LAUNCH, "nightly", stored / "manifests", "--model", MODEL, "--backend", "cpu"]
    done = gate.command([*night, "--worlds", 3]).exits(0)
    assert "stored n3: fixed" in done.stdout and "not checked" not in done.stdout


@pytest.mark.parametrize("pack", PACKS, ids=lambda it: it.parent.name)
def test_a_pack_is_replayed(gate, pack):
    assert "the fault reproduces" in gate("replay", pack, "--rank", 1).exits(1).stdout
