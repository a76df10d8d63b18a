"""`scripts/gpu-check`, and the bundle that carries it to a GPU host."""

import json
import os
import re
import shutil
import sys
import tarfile

import pytest
from gate import ROOT

SCRIPTS = ROOT / "scripts"


def quick(gate, models):
    shapes = gate.home / "my shapes" / "tiny"
    shapes.mkdir(parents=True)
    shutil.copy(models / "tiny.json", shapes / "config.json")
    flags = ["--case", "sampled", "--inject", "scale:rank=1", "--tokens", 9, "--runs", 4]
    flags += ["--link-max-bytes", "1MiB"]
    return [*flags, "--shapes", shapes.parent, "--out", "my logs"]


@pytest.mark.long
def test_the_bundle_passes_on_its_own_mpi_and_says_what_it_could_not_test(gate, host, models):
    gate.command([SCRIPTS / "gpu-bundle", "packed.tar.gz"]).exits(0)
    assert (gate.home / "packed.tar.gz").stat().st_size < 64 << 20
    with tarfile.open(gate.home / "packed.tar.gz") as archive:
        archive.extractall(gate.home, filter="data")
    bundle = gate.home / "tpgate-gpu"
    env = host(gpus=2, checked=0) | {"PYTHON": "no-python", "LD_DEBUG": "files"}
    env["LD_DEBUG_OUTPUT"] = str(gate.home / "loaded")
    words = [bundle / "scripts" / "gpu-check", *quick(gate, models), "--keep"]
    done = gate.command(words, env=env).exits(0)

    steps = dict(re.findall(r"^PASS (\S+) *(.*)$", done.stdout, re.MULTILINE))
    assert {"kernels", "exact-digests", "cpu-witness", "controls", "tiny"} < steps.keys()
    assert {"bf16", "controls-bf16", "sums-in-bf16", "expert-parallel"} < steps.keys()
    assert any(name.startswith("kernels-GPU-a1") for name in steps)
    assert steps["bf16"].startswith("over nccl;")
    assert steps["suite-4"].startswith("over nccl, sharing GPUs")
    cases = json.loads((gate.home / "my logs/tiny-clean-bf16/verdict.json").read_text())["cases"]
    sites = [site for case in cases for site in case["error_over_bound"]]
    worst = max(max(site["ranks"]) for site in sites if site["op"] == "mlp")
    assert len(cases) == 2 and f"mlp {worst:.2g}" in steps["tiny-clean-bf16"]
    assert (gate.home / "my logs/figures.txt").read_text() == done.stdout
    assert re.search(r"tiny-timing +tpgate [\d.]+ ms", done.stdout)
    untested = done.stdout.split("Not tested here:")[1]
    assert "4 ranks on 4 GPUs" in untested and "PyTorch" in untested and "nvls" in untested
    assert "NCCL between ranks" not in untested

    logs = "".join(path.read_text() for path in gate.home.glob("loaded.*"))
    mpi = set(
        re.findall(
            r"calling init: (\S*/[^\s/]*(?:mpi|open-|pmix|hwloc|event|mca_)[^\s/]*)$", logs, re.M
        )
    )
    assert any("mca_" in path for path in mpi)
    assert [path for path in mpi if not path.startswith(str(bundle))] == []


@pytest.mark.long
def test_a_step_that_fails_fails_the_check_and_the_others_go_on(gate, host, models):
    env = host(checked=0, gpus=5, bad_tensor_cores=4, driver=12080, toolkit=12)
    env |= {"PYTHON": sys.executable}
    done = gate.command([SCRIPTS / "gpu-check", *quick(gate, models), "--keep"], env=env).exits(1)
    assert "FAIL suite-5" in done.stdout and "PASS suite-4" in done.stdout
    assert "FAIL kernels-GPU-a4" in done.stdout and "PASS audit" in done.stdout
    facts = json.loads((gate.home / "my logs/suite-1/verdict.json").read_text())["ranks"][0][
        "facts"
    ]
    assert "cuda_nvrtc" in facts["LD_LIBRARY_PATH"] and "cu13" not in facts["LD_LIBRARY_PATH"]


def test_steps_are_chosen_and_resumed_and_a_failure_is_not_forgotten(gate, host, models):
    words = [SCRIPTS / "gpu-check", *quick(gate, models)]
    env = host(checked=0, nvswitch=1, bad_nvswitch=1)
    gate.command([*words, "--steps", "sutie-1"], env=env).refuses("'sutie-1'", "suite-1")
    first = gate.command([*words, "--steps", "suite-1,nvls"], env=env).exits(1).stdout
    assert re.findall(r"^(PASS|FAIL) (\S+) ", first, re.M)[1:] == [
        ("PASS", "suite-1"),
        ("FAIL", "nvls"),
    ]
    again = gate.command([*words, "--resume", "--steps", "suite-[12]"], env=env).exits(1).stdout
    assert re.findall(r"^PASS (\S+) ", again, re.M) == ["suite-2"] and "FAIL: nvls" in again
    sizes = {path.name: path.stat().st_size for path in (gate.home / "my logs").iterdir()}
    assert sizes.keys() == {"figures.txt", "steps.tsv", "kernels.txt", "nvls.log"}
    assert sum(sizes.values()) < 64 << 10
    gate.command([*words, "--resume", "--tokens", 8], env=env).refuses("set of flags")


def test_one_gpu_with_an_older_nccl_does_not_show_nccl_between_ranks(gate, host, models):
    words = [SCRIPTS / "gpu-check", *quick(gate, models), "--steps", "suite-2"]
    done = gate.command(words, env=host(checked=0, gpus=1, nccl=22907)).exits(0)
    assert "NCCL between ranks: NCCL 2.29.7 takes one rank to a GPU" in done.stdout


def test_a_step_that_meets_the_time_limit_is_no_pass(gate, host, models):
    # bash counts on from the SECONDS that it is given, which brings the limit near.
    launcher = gate.home / "bin/mpirun"
    launcher.parent.mkdir()
    launcher.write_text("#!/bin/sh\nexec sleep 600\n")
    launcher.chmod(0o755)
    env = host(checked=0) | {"PATH": f"{launcher.parent}:{os.environ['PATH']}", "SECONDS": "50"}
    done = gate.command([SCRIPTS / "gpu-check", *quick(gate, models), "--minutes", 1], env=env)
    assert re.search(r"^FAIL \S+ +it hung, or --minutes 1", done.exits(1).stdout, re.MULTILINE)
    assert "controls: it did not fit" in done.stdout and "--resume --out" in done.stdout


def test_a_host_without_a_gpu_is_refused(gate, host):
    gate.command([SCRIPTS / "gpu-check"], env=host(gpus=0)).refuses("shows no GPU")
    assert not (gate.home / "runs").exists()


@pytest.mark.parametrize(
    "flags", [["--tokens", "0"], ["--shapes", "."], ["--out"], ["--out", "."], ["--resume"]]
)
def test_bad_flags_are_refused(gate, flags):
    gate.command([SCRIPTS / "gpu-check", *flags]).refuses()


@pytest.mark.long
def test_transformers_can_be_timed_on_a_synthetic_checkpoint(gate, models):
    words = [sys.executable, SCRIPTS / "gpu_peer.py", models / "hybrid", 9, 3, "--device", "cpu"]
    prefill, decode = map(float, gate.command(words).exits(0).stdout.split())
    assert prefill > 0 and decode > 0
