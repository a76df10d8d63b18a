"""Nights and fleets on the CUDA path, with the doubles of NVIDIA's libraries."""

import json

from gate import LAUNCH

SMALL = ["--backend", "cuda", "--link-max-bytes", "1MiB", "--timeout", 4]


def manifest(gate, models):
    case = {"name": "a", "prompt_token_ids": [5, 6], "max_new_tokens": 1}
    case["expected_prompt_token_ids"] = case["prompt_token_ids"]
    (gate.home / "a.json").write_text(
        json.dumps({"hf_id": str(models / "tiny"), "testcases": [case]})
    )
    return "a.json"


def test_a_fleet_names_one_gpu_of_a_host_by_its_uuid(gate, host, models):
    words = [LAUNCH, "fleet", "--hosts", "localhost:4", manifest(gate, models), *SMALL]
    done = gate.command([*words, "--out", "f"], env=host(bad_gpu=2), folder=gate.home / "f").exits(
        1
    )
    [suspect] = done.verdict["suspects"]
    assert suspect["device"].startswith("GPU-a2") and "ECC" in suspect["why"]
    assert done.verdict["cleared"] == []


def test_a_night_says_which_nccl_setting_a_failure_follows(gate, host, models):
    words = [LAUNCH, "nightly", manifest(gate, models), "-n", 2, "--nccl-protos", "simple,LL"]
    done = gate.command([*words, *SMALL], env=host(bad_proto="LL")).exits(1)
    assert "PASS    a n2 Simple" in done.stdout and "follows NCCL_PROTO=LL" in done.stdout
    [folder] = (gate.home / "nights").iterdir()
    assert "NCCL_PROTO=LL" in json.loads((folder / "verdict.json").read_text())["reproduce"]
    gate.command([*words, "--backend", "cpu"]).refuses("--nccl-protos", "CPUs")
