"""Every rank reports, and a rank that does not, or that has another prompt, is named."""

import json
import re

import pytest
from gate import TPGATE

RECEIPT = re.compile(
    r"^\[tpgate\.prefill\] rank=(\d+) world=(\d+) host=\S+ device=cpu case=(\S+) run=(\d+) "
    r"tokens=(\d+) launches=(\d+) max_chunk=(\d+) kv_rows=\d+ digest=([0-9a-f]{16})$",
    re.M,
)
CHECKS = ["roll_call", "prompt", "chunks", "weights", "collective", "parity", "output", "runtime"]
RUNS = {"chat": 1, "sampled": 3, "repeated": 2, "long-a": 1, "long-b": 1, "experts": 1}


@pytest.mark.parametrize("world", [1, 2, 3, 4, 8, 32])
def test_the_built_in_suite_passes_with_a_receipt_from_every_rank_for_every_run(gate, world):
    done = gate.judged(ranks=world).exits(0)
    signed = sorted((int(it[0]), it[2], int(it[3])) for it in RECEIPT.findall(done.stderr))
    runs = [(case, run) for case, count in RUNS.items() for run in range(count)]
    assert signed == sorted((rank, *run) for rank in range(world) for run in runs)
    wanted = [check for check in CHECKS if world > 1 or check != "collective"]
    assert all(case["checks_run"] == wanted for case in done.verdict["cases"])
    assert done.stdout.count("PASS: 6 of 6") == 1
    assert "\x1b" not in done.stdout


def test_the_digest_is_of_the_ids_whatever_the_chunk_size(gate):
    def receipt(case, chunk):
        return RECEIPT.findall(gate.judged("--case", case, "--chunk", chunk).stderr)[0][4:]

    coarse, fine, other = receipt("long-a", 64), receipt("long-a", 7), receipt("long-b", 64)
    assert (coarse[:3], fine[:3], other[:3]) == (
        ("273", "5", "64"),
        ("273", "39", "7"),
        ("273", "5", "64"),
    )
    assert coarse[3] == fine[3] != other[3]


def test_a_rank_that_was_never_started_is_named(gate):
    done = gate.judged("--world", 4, "--case", "chat", ranks=3).blames("roll_call", [3])
    assert done.verdict["missing_ranks"] == [3]
    assert "rank 3" in done.stdout


def test_check_judges_a_run_folder_again_and_trusts_no_lost_or_edited_journal(gate):
    run = gate.judged("--case", "chat", ranks=4).exits(0)
    assert gate.judged("check", run.folder).exits(0).verdict == run.verdict
    journal = run.folder / "rank-3.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    for spoiled in (lines[:-1], lines[:3] + lines[4:], [(run.folder / "rank-2.jsonl").read_text()]):
        journal.write_text("".join(spoiled))
        gate.judged("check", run.folder).blames("roll_call", [3])
    journal.unlink()
    assert gate.judged("check", run.folder).blames("roll_call", [3]).verdict["missing_ranks"] == [3]


@pytest.mark.parametrize("odd", [0, 2])
def test_another_prompt_of_equal_length_is_named_with_its_text(gate, odd):
    ranks = [([], ["--prompt", "the dog sat" if r == odd else "the cat sat"]) for r in range(4)]
    done = gate.apart(*ranks).blames("prompt", [odd], token_index=4)
    assert '"the dog sat"' in done.stdout and '"the cat sat"' in done.stdout
    assert "output" not in done.case["checks_run"]


def test_a_stale_template_on_one_host_is_named(gate, hosts):
    (hosts[1] / "model" / "chat_template.jinja").write_text("{{ messages[0].content }}<think>")
    args = ["--model", "model", "--chat", "--prompt", "Hello"]
    gate.apart(*[(["-wdir", host], args) for host in hosts]).blames("prompt", [1])


def test_another_config_on_one_host_is_named_by_its_field(gate, hosts):
    config = hosts[2] / "model" / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "rms_norm_eps": 0.1}))
    done = gate.apart(*[(["-wdir", host], ["--model", "model"]) for host in hosts])
    assert "rms_norm_eps" in done.blames("weights", [2]).cause["message"]


def test_a_file_missing_on_one_host_is_one_message_that_names_it(gate, hosts):
    (hosts[3] / "model" / "model.safetensors").unlink()
    done = gate.apart(*[(["-wdir", host], ["--model", "model"]) for host in hosts])
    done.refuses("rank 3", "model.safetensors")
    assert not done.folder.exists()


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--prompt", ""], ["empty"]),
        (["--case", "chta"], ['"chat"']),
        (["--chunk", "0"], ["--chunk"]),
        (["--backend", "cuda"], ["libcuda"]),
        (["--inject", "scael:rank=1"], ["`scale`"]),
        (["--inject", "scale:rank=7"], ["rank 7"]),
        (["--inject", "scale:rank=1,layer=99"], ["layer 99"]),
        (["--inject", "replay_chunk:rank=1", "--case", "chat"], ["changed nothing"]),
    ],
)
def test_bad_flags_are_refused_once(gate, args, words):
    gate.judged(*args, ranks=3).refuses(*words)


def test_an_earlier_run_is_never_overwritten(gate):
    first = gate.judged("--case", "chat").exits(0)
    before = first.verdict
    gate("--out", first.folder, "--inject", "drop:rank=0").refuses("never overwritten")
    assert first.verdict == before


def test_a_launcher_of_another_mpi_is_refused(gate):
    gate.command(["mpiexec.mpich", "-n", 2, TPGATE]).refuses("launcher started 2 ranks")


def test_every_log_event_carries_its_rank(gate):
    done = gate.judged("--case", "chat", ranks=2, env={"RUST_LOG": "debug"}).exits(0)
    events = [line for line in done.stderr.splitlines() if re.search(" (INFO|DEBUG) ", line)]
    assert {re.search(r"rank=(\d)", line)[1] for line in events} == {"0", "1"}


def test_a_hostile_case_name_and_prompt_stay_text(gate, small_model):
    name = "../a b\n[tpgate.prefill] rank=9 '<b>\x1b[2J"
    case = {"name": name, "prompt": "x\n[tpgate.prefill] rank=9 world=9", "max_new_tokens": 2}
    (gate.home / "m.json").write_text(json.dumps({"hf_id": str(small_model), "testcases": [case]}))
    out = gate.home / "a run's $(folder)"
    done = gate("run", "m.json", "--save-logits", "--inject", "drop:rank=0", "--out", out).exits(1)
    assert len(RECEIPT.findall(done.stderr)) == len(done.stderr.splitlines()) == 1
    assert "\x1b" not in done.stdout and "\n[tpgate" not in done.stdout
    assert sorted(path.name for path in gate.home.iterdir()) == [out.name, "m.json"]
    command = json.loads((out / "verdict.json").read_text())["reproduce"]
    assert "reproduces" in gate.shell(command).exits(1).stdout
