"""A wrong value is blamed on its rank, layer and operation, and replays in one process."""

import re
import sys

import pytest
from gate import ROOT
from safetensors.numpy import load_file


def tried(done):
    """The faults in the table of `controls`, with how many trials each had."""
    return dict(re.findall(r"^(\S+) +(\d+) .* caught$", done.stdout, re.M))


@pytest.mark.parametrize(
    "flags",
    [
        ["--precision", "fp32"],
        pytest.param(["--precision", "bf16", "--reference", "plain"], marks=pytest.mark.long),
        pytest.param(["--exact"], marks=pytest.mark.long),
    ],
)
def test_controls_catch_every_fault_on_every_rank(gate, flags):
    done = gate.judged("controls", "--case", "chat", *flags, ranks=4).exits(0)
    table = tried(done)
    assert len(table) >= 35
    assert all(count == ("1" if "rank=all" in fault else "4") for fault, count in table.items())
    assert ("ulp:chunk=1" in table) == ("plain" not in flags)
    assert {f"scale:by=1.02@{it}" for it in ["decode", "last-token", "six-token-run"]} <= set(table)
    assert {"swap_columns", "permute_columns", "cancel", "swap_result:rank=all"} <= set(table)
    assert "output-only" in done.stdout and "smallest scale error" in done.stdout


@pytest.mark.long
def test_controls_cover_deltanet(gate, hybrid_model):
    done = gate.judged("controls", "--model", hybrid_model, "--prompt", "Hi", ranks=4).exits(0)
    assert {"slab", "stale_state", "drop_state:chunk=1"} <= tried(done).keys()


@pytest.mark.parametrize("world", [pytest.param(1, marks=pytest.mark.long), 2])
def test_controls_work_where_blame_cannot_be_exact(gate, world):
    assert "drop" in tried(gate.judged("controls", "--case", "chat", ranks=world).exits(0))


@pytest.mark.parametrize(
    ("check", "fault"),
    [("parity", "scale"), ("weights", "flip_bit"), ("collective", "wrong_element")],
)
def test_controls_fail_when_a_check_is_off(gate, check, fault):
    flags = ["--case", "chat", "--skip", check, "--inject", f"{fault}:rank=1"]
    done = gate.judged("controls", *flags, ranks=3).exits(1)
    assert done.cause["check"] == check and "WRONG" in done.stdout
    gate("check", done.folder).exits(1)


@pytest.mark.parametrize(("rank", "blamed"), [(2, [2]), ("all", [0, 1, 2, 3])])
def test_a_replayed_third_chunk_is_found_behind_intact_receipts(gate, rank, blamed):
    def receipts(done):
        return sorted(line for line in done.stderr.splitlines() if "[tpgate.prefill]" in line)

    clean = gate.judged("--case", "long-a", ranks=4).exits(0)
    done = gate.judged("--case", "long-a", "--inject", f"replay_chunk:rank={rank},chunk=2", ranks=4)
    done.blames("parity", blamed, op="embed", chunk=2)
    assert receipts(done) == receipts(clean)
    assert not any("inject" in path.read_text() for path in done.folder.glob("rank-*.jsonl"))
    assert "reproduces" in gate.shell(done.verdict["reproduce"]).exits(1).stdout


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        ("scale:rank=2,layer=1,op=mlp,by=1.01", {"layer": 1, "op": "mlp", "token_index": 0}),
        ("rope_base:rank=2,layer=3,token=1500", {"layer": 3, "op": "attention", "chunk": 23}),
        ("nan:rank=2,layer=0,token=1602", {"layer": 0, "chunk": None, "token_index": 1602}),
        ("vocab_edge:rank=2", {"layer": None, "op": "logits", "token_index": 1599}),
    ],
)
def test_a_fault_replays_with_its_cause_and_not_without_it(gate, fault, place):
    prompt = " ".join(str(number) for number in range(1000))[:1600]
    flags = ["--prompt", prompt, "--max-new-tokens", 6, "--inject", fault]
    done = gate.judged(*flags, ranks=4).blames("parity", [2], **place)
    again = gate("replay", done.folder, "--rank", 2, "--dump", "both.safetensors").exits(1)
    assert "the fault reproduces" in again.stdout and "first difference" in again.stdout
    both = load_file(gate.home / "both.safetensors")
    assert both["recorded"].tobytes() == both["replayed"].tobytes() != both["expected"].tobytes()
    without = gate("replay", done.folder, "--rank", 2, "--no-inject").exits(1)
    assert "does not reproduce" in without.stdout
    assert "no difference" in gate("replay", done.folder, "--rank", 1).stdout or "nan" in fault


def test_a_small_fault_late_in_a_bf16_run_is_caught(gate):
    flags = ["--case", "long-a", "--precision", "bf16", "--inject", "scale:rank=1,by=1.01,chunk=4"]
    gate.judged(*flags, ranks=3).blames("parity", [1], chunk=4, token_index=256)


def test_a_fault_in_every_repeat_replays_from_the_first(gate):
    done = gate.judged("--case", "sampled", "--inject", "drop:rank=1,token=20", ranks=3)
    done.blames("parity", [1], token_index=20)
    assert "token 20" in gate("replay", done.folder, "--rank", 1).exits(1).stdout


def test_a_clean_run_replays_with_no_difference(gate, hybrid_model):
    done = gate.judged("--model", hybrid_model, "--case", "long-a", ranks=3).exits(0)
    assert "redid 10 sites" in gate("replay", done.folder, "--rank", 1).exits(0).stdout
    gate("replay", done.folder, "--rank", 3).refuses("ranks 0 to 2")


@pytest.mark.parametrize("rank", [0, 3])
def test_one_changed_bit_on_one_disk_is_blamed_on_that_rank(gate, hosts, small_model, rank):
    file = hosts[rank] / "model" / "model.safetensors"
    stored = bytearray(file.read_bytes())
    stored[len(stored) // 2] ^= 1
    file.write_bytes(stored)
    args = ["--model", "model", "--prompt", "Hello"]
    done = gate.apart(*[(["-wdir", host], args) for host in hosts]).blames("weights", [rank])
    place = re.search(r"row \d+, column \d+", done.cause["message"])[0]
    again = gate("replay", done.folder, "--rank", rank).exits(1).stdout
    assert place in again and "the fault reproduces" in again
    sound = gate("replay", done.folder, "--rank", rank, "--model", small_model).exits(1)
    assert "does not reproduce" in sound.stdout


@pytest.mark.parametrize(("rank", "call", "layer"), [(0, 3, 1), (2, 26, 2)])
def test_one_wrong_element_from_mpi_is_blamed_on_its_rank(gate, preload, rank, call, layer):
    library = preload("one_wrong_element")
    wrong = ["-x", f"LD_PRELOAD={library}", "-x", f"WRONG_CALL={call}", "-x", "NCCL_KEY=hunter2"]
    done = gate.apart(*[(wrong if r == rank else [], ["--case", "chat"]) for r in range(4)])
    done.blames("collective", [rank], layer=layer)
    assert f"ranks differ in LD_PRELOAD: {str(library)[:20]}" in done.stdout
    assert not any(b"hunter2" in path.read_bytes() for path in done.folder.iterdir())
    again = gate("replay", done.folder, "--rank", rank).exits(1).stdout
    assert "element 5" in again and "does not reproduce" in again


def test_a_straggler_is_reported_and_a_slow_rank_is_not_a_dead_one(gate):
    flags = ["--case", "chat", "--timeout", 3, "--inject", "slow:rank=1,by=0.5"]
    notes = gate.judged(*flags, ranks=3).exits(0).verdict["notes"]
    assert any(note.startswith("rank 1") and "straggler" in note for note in notes)


@pytest.mark.long
def test_a_sample_of_clean_runs_raises_no_false_alarm(gate):
    gate.command([sys.executable, ROOT / "scripts/soak.py", "--runs", 48, "--seed", 1]).exits(0)
