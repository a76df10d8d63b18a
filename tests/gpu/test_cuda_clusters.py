"""Nights and fleets on the CUDA path, with the doubles of NVIDIA's libraries."""

import itertools
import json
import os
import shlex

import pytest
from gate import LAUNCH, TPGATE

pytestmark = pytest.mark.alone

SMALL = ["--backend", "cuda", "--link-max-bytes", "1MiB", "--timeout", 4]


def manifest(gate, models):
    case = {"name": "a", "prompt_token_ids": [5, 6], "max_new_tokens": 1}
    case["expected_prompt_token_ids"] = case["prompt_token_ids"]
    (gate.home / "a.json").write_text(
        json.dumps({"hf_id": str(models / "tiny"), "testcases": [case]})
    )
    return "a.json"


def fleet(gate, models, hosts, env, *flags):
    words, folder = [LAUNCH, "fleet", "--hosts", hosts, manifest(gate, models)], gate.fresh()
    return gate.command([*words, *SMALL, *flags, "--out", folder], env=env, folder=folder)


def test_a_fleet_counts_a_hosts_gpus_and_names_the_bad_one_by_its_uuid(gate, host, models):
    done = fleet(gate, models, "localhost", host(bad_gpu=2)).exits(1)
    [suspect] = done.verdict["suspects"]
    assert suspect["device"].startswith("GPU-a2") and "ECC" in suspect["why"]
    assert done.verdict["cleared"] == []


def test_a_fleets_page_has_its_map_and_links_to_the_jobs(gate, host, models, browse):
    fault = 'case "$*" in *--devices=*2*) set -- "$@" --inject scale:rank=all;; esac'
    (gate.home / "wrapped").write_text(f'#!/bin/sh\n{fault}\nexec {TPGATE} "$@"\n')
    (gate.home / "wrapped").chmod(0o755)
    done = fleet(gate, models, "localhost", host(checked=0), "--tpgate", "wrapped").exits(1)
    page = browse(done.folder)
    states = [cell.get_attribute("class") for cell in page.locator("#hosts i").all()]
    assert states == ["cleared", "cleared", "suspect", "cleared"]
    assert "NodeName=localhost" in page.inner_text("#drain")
    page.locator("a.run").first.click()
    assert page.locator("td.over").count() > 0


def test_a_host_is_cleared_only_for_the_gpus_that_ran(gate, host, models):
    done = fleet(gate, models, "localhost:2", host(bad_gpu=2, checked=0)).exits(0)
    assert done.verdict["cleared_in_part"] == ["localhost"] and "only in part" in done.stdout
    line = (done.folder / "cleared.hosts").read_text()
    assert line == "localhost slots=2  # only the first 2 of its 4 GPUs ran\n"


def test_a_gpu_that_is_not_there_is_a_refusal_and_no_fault(gate, host, models):
    fleet(gate, models, "localhost:5", host(checked=0)).refuses("shows 4 GPUs", "index 4")
    fleet(gate, models, "localhost", host(gpus=0)).refuses("needs a GPU", "shows no GPU")


def test_a_broken_nvswitch_is_found_in_a_round_of_its_own(gate, host, models):
    done = fleet(gate, models, "localhost", host(nvswitch=1, bad_nvswitch=1, checked=0)).exits(1)
    assert [case["verdict"] for case in done.verdict["cases"]][-2:] == ["pass", "fail"]
    [suspect] = done.verdict["suspects"]
    assert (suspect["device"], suspect["runs"], done.verdict["cleared"]) == (None, ["nvls-1"], [])
    assert "NVSwitch" in suspect["why"]


@pytest.mark.long
def test_a_night_says_which_nccl_setting_a_failure_follows(gate, host, models):
    words = [LAUNCH, "nightly", manifest(gate, models), "-n", 2, "--nccl-protos", "simple,LL"]
    done = gate.command([*words, *SMALL], env=host(bad_proto="LL")).exits(1)
    assert "PASS    a n2 Simple" in done.stdout and "follows NCCL_PROTO=LL" in done.stdout
    [folder] = (gate.home / "nights").iterdir()
    assert "NCCL_PROTO=LL" in json.loads((folder / "verdict.json").read_text())["reproduce"]
    gate.command([*words, "--backend", "cpu"]).refuses("--nccl-protos", "CPUs")


@pytest.mark.long
def test_a_night_moves_a_world_of_one_off_a_gpu_that_the_scheduler_chose(gate, host, models):
    # Like Slurm, this wrapper overwrites the list of visible GPUs.
    wrapper = gate.home / "scheduled"
    wrapper.write_text(f'#!/bin/sh\nCUDA_VISIBLE_DEVICES=2,3 exec {TPGATE} "$@"\n')
    wrapper.chmod(0o755)
    words = [LAUNCH, "nightly", manifest(gate, models), "-n", 1, "--tpgate", wrapper, *SMALL]
    words += ["--skip", "weights"]
    assert "follows the device" in gate.command(words, env=host(bad_gpu=2)).exits(1).stdout
    assert {call[-1] for calls in host.calls("join") for call in calls} == {"2", "3"}


@pytest.mark.long
def test_a_fleet_finds_a_silent_fault_in_one_gpus_tensor_cores(gate, host, models):
    done = fleet(gate, models, "localhost:4", host(bad_tensor_cores=3, checked=0)).exits(1)
    [suspect] = done.verdict["suspects"]
    assert suspect["device"].startswith("GPU-a3") and "tensor cores" in suspect["why"]


def dry_run(gate, *flags, **env):
    return shlex.split(gate.command([LAUNCH, "--dry-run", *flags], env=env).exits(0).stdout)


def test_open_mpi_is_told_to_forward_what_other_hosts_need(gate):
    names = ["CUDA_VISIBLE_DEVICES", "UCX_TLS", "https_proxy", "NO_PROXY", "XDG_CACHE_HOME"]
    words = dry_run(gate, "--hosts", "a:1,b:1", **dict.fromkeys(names, "1"))
    assert set(names) <= {name for flag, name in itertools.pairwise(words) if flag == "-x"}
    assert names[0] not in dry_run(gate, "-n", 2, SLURM_JOB_ID="7", CUDA_VISIBLE_DEVICES="1")


def test_srun_is_told_not_to_hide_the_ranks_gpus_from_each_other(gate):
    (gate.home / "srun").write_text("#!/bin/sh\necho slurm 24.05\n")
    (gate.home / "srun").chmod(0o755)
    flags, path = ["-n", 2, "--launcher", "slurm"], f"{gate.home}:{os.environ['PATH']}"
    assert "--gpu-bind=none" in dry_run(gate, *flags, PATH=path, SLURM_GPUS_PER_TASK="1")
    assert "--gpu-bind=none" in dry_run(gate, *flags, "--launcher-arg=--gpus-per-task=1", PATH=path)
    assert "--gpu-bind=none" not in dry_run(gate, *flags, PATH=path)
