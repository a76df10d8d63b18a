"""`check` on logs: real launchers, its flags, stdin and its use of memory.

The `data` tests of crates/judge check which verdict each kind of log gets.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from gate import MPIRUN, TPGATE

ENGINE = Path(__file__).with_name("receipts.sh")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
LAUNCHERS = {
    "open-mpi": [*MPIRUN, "--tag-output", "--timestamp-output", "-n", 4],
    "mpich": ["mpiexec.mpich", "-prepend-rank", "-n", 4],
    "torchrun": [
        *TORCHRUN,
        "--local-addr=127.0.0.1",
        "--nproc-per-node=4",
        "--tee=3",
        "--no-python",
    ],
}
FOUR = ["--world", 4, "--expect-tokens", 20]


def receipt(rank, tokens=20):
    return f"[1,{rank}]<stderr>:[trtmc.prefill] tokens={tokens} launches=1 max_chunk={tokens}\n"


def receipts(ranks=range(4), **counts):
    return "".join(receipt(rank, **counts) for rank in ranks)


def result(token_ids=(7, 8), text="Paris"):
    return f"[1,0]<stdout>:{json.dumps({'token_ids': token_ids, 'text': text})}\n"


def ours(rank, **fields):
    said = {"rank": rank, "world": 3, "host": "n", "device": "cpu", "case": "france", "run": 0}
    said |= {"tokens": 20, "launches": 1, "max_chunk": 20, "kv_rows": 256, "digest": "a" * 16}
    return "[tpgate.prefill] " + " ".join(f"{k}={v}" for k, v in (said | fields).items()) + "\n"


@pytest.fixture
def check(gate):
    return lambda log, *flags: gate.judged("check", "-", *flags, stdin=log)


@pytest.fixture
def manifest(tmp_path):
    def write(hf_id="no-such-folder", **case):
        model = {"hf_id": hf_id, "tensor_parallel_size": 4, "precision": "fp32"}
        case = {"name": "france", "prompt": "Hi", "max_new_tokens": 2, **case}
        (tmp_path / "m.json").write_text(json.dumps({**model, "testcases": [case]}))
        return ["--manifest", tmp_path / "m.json"]

    return write


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_logs_of_real_launchers_are_judged_rank_by_rank(gate, check, launcher):
    def judged(*counts):
        job = gate.command([*LAUNCHERS[launcher], ENGINE, *counts]).exits(0)
        return check(job.stdout + job.stderr, *FOUR)

    assert "prompt identity was not checked" in judged(20, 20, 20, 20).exits(0).stdout
    judged(20, 20, 24, 20).blames("prompt", [2])
    assert judged(20, "-", 20, 20).blames("roll_call", [1]).verdict["missing_ranks"] == [1]
    judged(5, 5, 5, 5).blames("prompt", [0, 1, 2, 3])


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_rank_that_dies_after_its_receipt_fails_the_log(gate, check, launcher):
    script = (
        f'"{ENGINE}" 20 20 20 20; sleep 1; '
        '[ "${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$RANK}}" != 2 ] || kill -9 $$'
    )
    job = gate.command([*LAUNCHERS[launcher], "sh", "-c", script])
    assert job.code != 0
    assert check(job.stdout + job.stderr, *FOUR).exits(1).cause["check"] == "runtime"


def test_the_exit_code_is_judged_and_without_it_a_note_says_so(check):
    assert "--exit-code" in check(receipts(), *FOUR).exits(0).verdict["notes"][0]
    assert check(receipts(), *FOUR, "--exit-code", 0).exits(0).verdict["notes"] == []
    for code in [137, -9]:
        check(receipts(), *FOUR, "--exit-code", code).blames("runtime", [])


def test_files_named_for_their_ranks_need_no_tags(gate, tmp_path):
    gate.command([*MPIRUN, "-n", 4, "--output-filename", "logs", ENGINE, 20, 20, 20, 24]).exits(0)
    gate.judged("check", *tmp_path.glob("logs/*/rank.*/stderr"), *FOUR).blames("prompt", [3])


def test_tagged_receipts_need_a_world_and_untagged_ones_are_one_rank(check, gate):
    gate("check", "-", stdin=receipts()).refuses("--world")
    untagged = receipt(0).partition(":")[2]
    check(untagged, "--expect-tokens", 20).exits(0)
    check("all is well\n").blames("roll_call", [0])


def test_a_manifest_gives_the_world_the_chunks_and_the_result_to_expect(check, manifest):
    flags = manifest(expected_prompt_tokens=20, expected_answers=["paris"])
    assert check(receipts() + result(), *flags).exits(0).case["token_ids"] == [7, 8]
    check(receipts() + result(text="Lyon"), *flags).blames("output", [0])
    check(receipts() + result(token_ids=[7, 8, 9]), *flags).blames("output", [0])
    check(receipts() + result() + result(token_ids=[7]), *flags).blames("output", [])
    check(receipts(), *flags).blames("output", [])
    check(receipts(), *flags, "--prefill-only").exits(0)
    flags = manifest(expected_prompt_tokens=20, expected_prefill_chunks=2)
    check(receipts(), *flags).blames("chunks", [0, 1, 2, 3])


def test_with_a_golden_no_tokenizer_is_needed_and_only_a_near_tie_passes(check, manifest, tmp_path):
    steps = [{"token": 7, "top": [[7, 9.0], [5, 8.9999], [6, 8.0]], "rms": 1.0}] * 2
    golden = {"schema": 1, "made_by": "test", "precision": "fp32", "prompt_token_ids": [1] * 20}
    (tmp_path / "goldens").mkdir()
    golden |= {"steps": steps, "text": "Paris", "digests": {}}
    (tmp_path / "goldens/france.json").write_text(json.dumps(golden))
    for token_ids, code in [([5, 1], 0), ([7, 6], 1)]:
        check(receipts() + result(token_ids=token_ids), *manifest()).exits(code)


def test_the_count_is_worked_out_from_the_checkpoints_template(gate, check, manifest, smollm2):
    from transformers import AutoTokenizer

    chat = [{"role": "user", "content": "Hi"}]
    ids = AutoTokenizer.from_pretrained(smollm2).apply_chat_template(
        chat, add_generation_prompt=True
    )
    count, flags = len(ids["input_ids"]), manifest(use_chat_template=True)
    check(receipts(tokens=count), *flags, "--model", smollm2).exits(0)
    check(receipts(tokens=count + 4), *flags, "--model", smollm2).blames("prompt", [0, 1, 2, 3])
    gate("check", "-", *flags, env={"HF_HUB_OFFLINE": "1"}).refuses("m.json", "--expect-tokens")


def test_the_text_is_checked_with_a_tokenizer_that_is_at_hand(check, manifest, smollm2):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(smollm2)(" Paris")["input_ids"]
    case = {"expected_prompt_tokens": 20, "expected_answers": ["paris"]}
    wrong = receipts() + result(token_ids=[ids[0] + 1])
    assert "what the ids decode to" in check(wrong, *manifest(**case)).exits(0).stdout
    flags = manifest(hf_id=str(smollm2), **case)
    check(wrong, *flags).blames("output", [0])
    assert "decode" not in check(receipts() + result(token_ids=ids), *flags).exits(0).stdout


def test_a_flag_that_replaces_the_manifests_value_is_noted(check, manifest):
    flags = [*manifest(expected_prompt_tokens=24), "--exit-code", 0, "--expect-tokens", 20]
    world, tokens = check(receipts(range(2)), *flags, "--world", 2).exits(0).verdict["notes"]
    assert "`tensor_parallel_size` of 4" in world and "`expected_prompt_tokens` of 24" in tokens


def test_our_own_receipts_need_no_world_and_obey_case_and_share_gpu(check):
    check(ours(0) + ours(1)).blames("roll_call", [2])
    check(ours(0) + ours(1) + ours(2), "--case", "spain").blames("roll_call", [0, 1, 2])
    shared = ours(0, device="GPU-a") + ours(1, device="GPU-b") + ours(2, device="GPU-a")
    check(shared).blames("roll_call", [0, 2])
    check(shared, "--share-gpu").exits(0)


def test_the_log_of_a_tpgate_run_passes_and_shows_a_misfed_chunk(gate, check):
    passed = gate.judged(ranks=3).exits(0)
    assert "how the job ended" in check(passed.stderr).exits(0).stdout
    assert check(passed.stderr + passed.stdout).exits(0).verdict["notes"] == []
    failed = gate.judged("--case", "chat", "--inject", "nan:rank=1", ranks=3).exits(1)
    check(failed.stderr + failed.stdout).blames("runtime", [])
    misfed = gate.judged("--chunk", 4, "--inject", "misfeed:rank=1,chunk=2", ranks=3)
    check(misfed.exits(1).stderr).blames("prompt", [1])


@pytest.mark.long
def test_a_gigabyte_is_read_in_bounded_memory(tmp_path):
    words = [TPGATE, "check", "-", *FOUR, "--out", tmp_path / "out"]
    child = subprocess.Popen(map(str, words), stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    chatter = "[1,0]<stderr>:[engine] step done, and nothing to say about it\n" * 400
    block = ((receipts() + chatter) * 40).encode()
    for _ in range(900_000_000 // len(block)):
        child.stdin.write(block)
    for _ in range(200):
        child.stdin.write(b"x" * 1_000_000)
    child.stdin.flush()
    status = Path(f"/proc/{child.pid}/status").read_text()
    child.communicate(("\n" + receipts([0, 1, 2]) + receipt(3, 24)).encode())
    assert int(status.split("VmHWM:")[1].split()[0]) < 100_000
    assert json.loads((tmp_path / "out/verdict.json").read_text())["blamed_ranks"] == [3]


def test_bad_input_is_refused(gate, manifest, tmp_path):
    gate("check", "absent.log").refuses("absent.log")
    gate("check", tmp_path).refuses("not a run folder")
    gate("check", tmp_path, "--world", 4).refuses("flags for logs")
    gate("check", tmp_path, "--exit-code", 1).refuses("flags for logs")
    gate("check", os.devnull, *manifest(), "--case", "frnace").refuses('"france"')


@pytest.mark.parametrize(
    ("name", "flags", "code"),
    [
        ("error-at-shutdown", ["--exit-code", 0], 0),
        ("error-at-shutdown", [], 1),
        ("two-prefixes", ["--exit-code", 0], 0),
        ("error-in-a-field", ["--exit-code", 0], 1),
        ("error-in-a-field", [], 1),
        ("ends-waiting", [], 1),
    ],
)
def test_logs_of_vllm(gate, name, flags, code):
    log = Path(__file__).with_name("logs") / f"{name}.log"
    done = gate.judged("check", log, "--world", 2, "--expect-tokens", 20, *flags).exits(code)
    assert [finding["check"] for finding in done.verdict["findings"]] == ["runtime"] * code
    assert ("died unexpectedly" in done.stdout) == (name == "error-at-shutdown")
