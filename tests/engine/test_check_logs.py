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


def receipt(rank, tokens=20, launches=1, max_chunk=None):
    counts = f"tokens={tokens} launches={launches} max_chunk={max_chunk or tokens}"
    return f"[1,{rank}]<stderr>:[trtmc.prefill] {counts}\n"


def receipts(ranks=range(4), **counts):
    return "".join(receipt(rank, **counts) for rank in ranks)


def rows(count=256, ranks=range(4)):
    return "".join(f"[1,{r}]<stderr>:[trtmc] KV cache rows={count} (bundle max=9)\n" for r in ranks)


def result(rank=0, token_ids=(7, 8), text="Paris"):
    return f"[1,{rank}]<stdout>:{json.dumps({'token_ids': token_ids, 'text': text})}\n"


def ours(rank, **fields):
    said = {"rank": rank, "world": 3, "host": "n", "device": "cpu", "case": "france", "run": 0}
    said |= {"tokens": 20, "launches": 1, "max_chunk": 20, "kv_rows": 256, "digest": "a" * 16}
    return "[tpgate.prefill] " + " ".join(f"{k}={v}" for k, v in (said | fields).items()) + "\n"


@pytest.fixture
def check(gate):
    return lambda log, *flags: gate.judged("check", "-", *flags, stdin=log)


@pytest.fixture
def manifest(tmp_path):
    def write(**case):
        model = {"hf_id": "no-such-folder", "tensor_parallel_size": 4, "precision": "fp32"}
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


def test_files_named_for_their_ranks_need_no_tags(gate, tmp_path):
    gate.command([*MPIRUN, "-n", 4, "--output-filename", "logs", ENGINE, 20, 20, 20, 24]).exits(0)
    gate.judged("check", *tmp_path.glob("logs/*/rank.*/stderr"), *FOUR).blames("prompt", [3])


def test_a_log_without_receipts_fails(check):
    assert check("", *FOUR).exits(1).verdict["missing_ranks"] == [0, 1, 2, 3]
    check("all is well\n").blames("roll_call", [0])


def test_tagged_receipts_need_a_world_and_untagged_ones_are_one_rank(check, gate):
    gate("check", "-", stdin=receipts()).refuses("--world")
    untagged = receipt(0).partition(":")[2]
    check(untagged, "--expect-tokens", 20).exits(0)
    check(untagged * 4, *FOUR).exits(1)
    check(receipts(range(5)), *FOUR).blames("roll_call", [4])


def test_each_repeat_is_checked(check):
    check(receipts() * 3, *FOUR).exits(0)
    check(receipts() + receipts([0, 2, 3]) + receipt(1, 24), *FOUR).blames("prompt", [1])
    check(receipts() + receipts([0, 1, 3]), *FOUR).blames("roll_call", [2])
    check(receipts() + receipt(3), *FOUR).blames("roll_call", [3])


def test_without_an_expected_count_ranks_are_compared_and_the_verdict_says_so(check):
    check(receipts([0, 1, 2]) + receipt(3, 24), "--world", 4).blames("prompt", [3])
    assert "no count is expected" in check(receipts(), "--world", 4).exits(0).stdout


def test_a_torn_receipt_fails_beside_whole_ones(check):
    check(receipts() + receipt(2)[:-14], *FOUR).blames("roll_call", [2])


@pytest.mark.parametrize(
    "echo",
    [
        receipt(3).replace("stderr", "stdout"),
        "[1,0]<stdout>:" + receipt(3),
        "[1,0]<stderr>:prompt\r" + receipt(3),
        "+ engine --prompt '" + receipt(3),
        "3: " + receipt(3).partition(":")[2],
        result(text="\n" + receipt(3)),
    ],
)
def test_echoed_text_cannot_stand_in_for_a_missing_rank(check, echo):
    assert check(receipts([0, 1, 2]) + echo, *FOUR).exits(1).verdict["missing_ranks"] == [3]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "latin-1"])
def test_a_coloured_stamped_windows_log_is_read(gate, tmp_path, encoding):
    lines = [*receipts([0, 1, 2]).splitlines(), "café", receipt(3, 24).strip()]
    log = "".join(f"2026-12-25T03:00:00.1Z \x1b[32m{line}\x1b[0m\r\n" for line in lines)
    (tmp_path / "ci.log").write_bytes(log.encode(encoding))
    assert "ci.log:5" in gate.judged("check", "ci.log", *FOUR).blames("prompt", [3]).stdout


def test_chunks_and_cache_are_held_to_the_manifest(check, manifest):
    expected = {"prompt_tokens": 65, "prefill_chunks": 2, "prefill_chunk_limit": 64}
    flags = manifest(**{f"expected_{k}": v for k, v in (expected | {"kv_cache_rows": 256}).items()})
    three = receipts([0, 1, 2], tokens=65, launches=2, max_chunk=64)
    check(rows() + three + receipt(3, 65, 2, 64), *flags).exits(0)
    for launches, max_chunk in [(1, 65), (3, 32), (2, 32), (2, 40)]:
        check(rows() + three + receipt(3, 65, launches, max_chunk), *flags).blames("chunks", [3])
    four = three + receipt(3, 65, 2, 64)
    check(rows(2560, [0]) + rows(256, [1, 2, 3]) + four, *flags).blames("chunks", [0])
    check(rows(256, [0, 2, 3]) + four, *flags).blames("chunks", [1])


def test_the_result_is_judged_after_the_prompt_and_may_not_be_absent(check, manifest):
    flags = manifest(expected_prompt_tokens=20, expected_answers=["paris"])
    assert check(receipts() + result(), *flags).exits(0).case["token_ids"] == [7, 8]
    check(receipts() + result(text="Lyon"), *flags).blames("output", [0])
    check(receipts() + result(token_ids=[7, 8, 9]), *flags).blames("output", [0])
    check(receipts() + result()[:-5], *flags).blames("output", [0])
    check(receipts() + result() + result(token_ids=[7]), *flags).blames("output", [])
    check(receipts() + result(0) + result(1, [9]) + result(2), *flags).blames("output", [1])
    check(receipts(), *flags).blames("output", [])
    check(receipts(), *flags, "--prefill-only").exits(0)
    both = check(result(text="Lyon") + receipts(tokens=24), *flags).exits(1)
    assert [finding["check"] for finding in both.verdict["findings"]] == ["prompt", "output"]


def test_a_golden_gives_the_count_and_allows_only_a_near_tie(check, manifest, tmp_path):
    steps = [{"token": 7, "top": [[7, 9.0], [5, 8.9999], [6, 8.0]], "rms": 1.0}] * 2
    golden = {"schema": 1, "made_by": "test", "precision": "fp32", "prompt_token_ids": [1] * 20}
    (tmp_path / "goldens").mkdir()
    golden |= {"steps": steps, "text": "Paris", "digests": {}}
    (tmp_path / "goldens/france.json").write_text(json.dumps(golden))
    for token_ids, code in [([7, 7], 0), ([5, 1], 0), ([7, 6], 1), ([7], 1)]:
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


def test_an_error_fails_a_good_log_and_is_the_cause_of_missing_ranks(check):
    error = "[1,2]<stderr>:[trt] ERROR: an illegal memory access was encountered\n"
    check(receipts() + error, *FOUR).blames("runtime", [2])
    check(error, *FOUR).blames("runtime", [2])


def test_our_own_receipts_show_the_world_the_ids_and_the_devices(check):
    two = ours(0) + ours(1)
    check(two + ours(2)).exits(0)
    check(two).blames("roll_call", [2])
    check(two + ours(2, digest="b" * 16)).blames("prompt", [2])
    check(two + ours(2, world=1)).blames("roll_call", [2])
    check(two + ours(2, run=1)).blames("roll_call", [2])
    check(two + ours(2), "--case", "spain").blames("roll_call", [0, 1, 2])
    shared = ours(0, device="GPU-a") + ours(1, device="GPU-b") + ours(2, device="GPU-a")
    check(shared).blames("roll_call", [0, 2])
    check(shared, "--share-gpu").exits(0)


def test_the_log_of_a_tpgate_run_passes_and_shows_a_misfed_chunk(gate, check):
    check(gate.judged(ranks=3).exits(0).stderr).exits(0)
    misfed = gate.judged("--chunk", 4, "--inject", "misfeed:rank=1,chunk=2", ranks=3)
    check(misfed.exits(1).stderr).blames("prompt", [1])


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


def test_a_log_too_varied_to_hold_fails(check):
    varied = "".join(result(token_ids=[index]) for index in range(40_000))
    assert "too many" in check(receipts() + varied, *FOUR).exits(1).stdout


def test_bad_input_is_refused(gate, manifest, tmp_path):
    gate("check", "absent.log").refuses("absent.log")
    gate("check", tmp_path).refuses("not a run folder")
    gate("check", tmp_path, "--world", 4).refuses("flags for logs")
    gate("check", os.devnull, *manifest(), "--case", "frnace").refuses('"france"')
