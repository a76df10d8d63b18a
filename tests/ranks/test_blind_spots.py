"""Faults that keep a row's norm and sum, or that few tokens show, are still caught."""

import json
import subprocess
from pathlib import Path

import pytest
from gate import ROOT, TINY

CONFIG = json.loads((ROOT / "crates/runtime/src/builtin/config.json").read_text())
GPU_BOUNDS = ["--precision", "bf16", "--reference", "plain"]


def with_swapping_mpi(gate, where, ranks, width, *flags):
    library, source = gate.home / "swap.so", Path(__file__).with_name("swap_columns.c")
    subprocess.run(["mpicc", "-shared", "-fPIC", "-o", library, source], check=True)
    preload = ["-x", f"LD_PRELOAD={library}", "-x", f"SWAP={where}", "-x", f"SWAP_WIDTH={width}"]
    args = ["--case", "chat", *flags]
    return gate.apart(*[(preload if rank in ranks else [], args) for rank in range(4)])


@pytest.mark.parametrize("flags", [[], GPU_BOUNDS, ["--exact"]], ids=str)
@pytest.mark.parametrize(("where", "ranks"), [("result", [0, 1, 2, 3]), ("input", [1])])
def test_an_mpi_library_that_swaps_two_columns_fails(gate, where, ranks, flags):
    done = with_swapping_mpi(gate, where, ranks, CONFIG["hidden_size"], *flags).exits(1)
    assert done.cause["check"] == "collective" and done.cause["op"] is not None


@pytest.mark.parametrize(
    ("flags", "op"),
    [([], "mlp"), (GPU_BOUNDS, "mlp"), (GPU_BOUNDS, "attention"), (["--exact"], "logits")],
    ids=str,
)
def test_two_columns_swapped_in_one_ranks_partial_are_blamed_on_it(gate, flags, op):
    fault = ["--inject", f"swap_columns:rank=1,op={op}"]
    gate.judged("--case", "chat", *flags, *fault, ranks=4).blames("parity", [1], op=op)


@pytest.mark.parametrize("by", [1.02, 1.05])
def test_a_small_fault_in_one_generated_token_is_caught_under_a_gpus_bounds(gate, by):
    fault = f"scale:rank=1,layer=1,op=mlp,token=54,by={by}"
    done = gate.judged("--case", "chat", *GPU_BOUNDS, "--inject", fault, ranks=4)
    done.blames("parity", [1], layer=1, op="mlp", token_index=54)
    assert "the fault reproduces" in gate("replay", done.folder, "--rank", 1).exits(1).stdout


@pytest.mark.parametrize("by", [1.02, 1.05])
def test_a_small_fault_in_a_six_token_run_is_caught_under_a_gpus_bounds(gate, by):
    case = ["--model", TINY, "--prompt", "Hi", "--max-new-tokens", 4, *GPU_BOUNDS]
    gate.judged(*case, ranks=4).exits(0)
    done = gate.judged(*case, "--inject", f"scale:rank=1,layer=1,op=mlp,by={by}", ranks=4)
    done.blames("parity", [1], layer=1, op="mlp")
