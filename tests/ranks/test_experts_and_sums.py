"""Faults in a block of experts and in a 16-bit sum are blamed on their rank, layer and expert."""

import pytest
from gate import ROOT
from numpy.linalg import norm
from safetensors.numpy import load_file
from test_faults import tried

EP = "--expert-parallel"
CASE = ["--case", "experts"]
OF_EXPERTS = {"misroute", "scale_expert", "double_shared", "drop_token", "double_token"}
OF_ALL_TO_ALL = {"wrong_owner", "corrupt_dispatch:chunk=1", "corrupt_combine:chunk=1", "wrong_row"}


@pytest.mark.parametrize("world", [1, 4, 8])
def test_the_built_in_suite_reaches_every_expert(gate, world):
    done = gate.judged(*CASE, EP, ranks=world).exits(0)
    assert done.verdict["unreached_experts"] == [] and "output" in done.case["checks_run"]
    assert [site["op"] for site in done.case["error_over_bound"]].count("moe") == 2
    assert {it["call"] for it in done.verdict["ranks"][0]["link"]} == {"all_reduce", "all_to_all"}


def test_experts_that_a_short_prompt_leaves_out_are_listed(gate):
    gate("synth", "--like", ROOT / "crates/runtime/src/builtin/moe", "--to", "m").exits(0)
    done = gate.judged("--model", "m", "--prompt", "a", "--max-new-tokens", 1).exits(0)
    assert [len(it["experts"]) for it in done.verdict["unreached_experts"]] == [34 - 10] * 2
    assert "no token reached 48 of its experts" in done.stdout


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param([], marks=pytest.mark.long),
        [EP, "--precision", "bf16", "--reduce-precision", "bf16"],
        pytest.param([EP, "--exact"], marks=pytest.mark.long),
    ],
    ids=str,
)
def test_controls_catch_every_fault_on_every_rank(gate, flags):
    table = tried(gate.judged("controls", *CASE, *flags, ranks=3).exits(0))
    assert {table[fault] for fault in OF_EXPERTS | {"shift_experts", "scale:by=1.01"}} == {"3"}
    assert OF_ALL_TO_ALL & table.keys() == (OF_ALL_TO_ALL if EP in flags else set())


@pytest.mark.parametrize(
    ("fault", "flags", "check", "expert"),
    [
        ("scale_expert:expert=17", [], "parity", 17),
        (
            "scale_expert:expert=17",
            [EP, "--reference", "plain", "--precision", "bf16"],
            "parity",
            17,
        ),
        ("flip_bit:expert=20", [EP], "weights", 20),
        ("scale:op=moe,by=1.02", [EP], "parity", None),
        ("double_shared:op=moe", [EP], "parity", None),
    ],
)
def test_a_finding_names_the_expert_only_if_there_is_one_and_replays(
    gate, fault, flags, check, expert
):
    done = gate.judged(*CASE, "--inject", f"{fault},rank=1,layer=1", *flags, ranks=3)
    done.blames(check, [1], layer=1, op="moe", expert=expert)
    assert "the fault reproduces" in gate.shell(done.verdict["reproduce"]).exits(1).stdout


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ("misroute:rank=2", "parity", "routes the token to experts"),
        ("misroute:rank=all", "parity", "it chose expert"),
        ("drop_token:rank=2", "collective", "never reached expert"),
        ("double_token:rank=2", "collective", "2 times"),
        ("wrong_owner:rank=2", "collective", "against its route"),
    ],
)
def test_a_token_that_goes_astray_is_named_with_its_expert(gate, fault, check, words):
    done = gate.judged(*CASE, EP, "--inject", f"{fault},layer=0,chunk=1", ranks=3)
    done.blames(check, [0, 1, 2] if "all" in fault else [2], layer=0, op="moe", chunk=1)
    assert words in done.cause["message"] and str(done.cause["expert"]) in done.cause["message"]
    assert gate.judged("check", done.folder).exits(1).cause == done.cause


def test_a_fault_is_injected_into_the_models_that_have_its_site(gate):
    done = gate.judged("--inject", "scale:rank=0,op=moe").blames("parity", [0], case="experts")
    assert [case["verdict"] for case in done.verdict["cases"]] == ["pass"] * 5 + ["fail"]
    gate.judged("--case", "chat", "--inject", "misroute:rank=0").refuses("no moe")
    gate.judged(*CASE, "--inject", "zero_row:rank=0,expert=34").refuses("no expert 34")


def test_diff_and_replay_work_across_shardings(gate):
    split, dealt = (gate.judged(*CASE, *it, ranks=3).exits(0).folder for it in [[], [EP]])
    gate.judged("diff", split, dealt).exits(0)
    assert "all match the reference" in gate("replay", dealt, "--rank", 2).exits(0).stdout
    wrong = gate.judged(*CASE, EP, "--inject", "scale:rank=1,layer=1,by=1.2", ranks=3).folder
    gate.judged("diff", dealt, wrong).blames("parity", [1], layer=1, op="moe")


@pytest.mark.parametrize(("precision", "roundoff"), [("bf16", 2**-8), ("fp16", 2**-11)])
def test_a_16_bit_sum_really_rounds_and_a_wrong_one_is_still_found(gate, precision, roundoff):
    def logits(*flags):
        done = gate.judged("--case", "chat", "--save-logits", *flags, ranks=4).exits(0)
        return load_file(done.folder / "chat.logits.safetensors")["logits"][0]

    flags = ["--reduce-precision", precision]
    full, half = logits(), logits(*flags)
    assert roundoff / 4 < norm(half - full) / norm(full) < 8 * roundoff
    fault = f"cancel_result:rank=all,layer=1,by={10 * roundoff}"
    done = gate.judged("--case", "chat", *flags, "--inject", fault, ranks=4)
    done.blames("collective", [0, 1, 2, 3], layer=1, op="mlp")


def test_exact_mode_cannot_sum_in_16_bits(gate):
    gate.judged("--exact", "--reduce-precision", "bf16").refuses("--exact", "--reduce-precision")
