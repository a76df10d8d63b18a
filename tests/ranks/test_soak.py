"""`--duration`, the link check with large messages, and the ranks' comparison of their programs."""

import json
import shutil

import pytest
from gate import MPIRUN, TPGATE

pytestmark = pytest.mark.alone


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_a_clean_soak_counts_its_work_and_keeps_none_of_it(gate):
    def soak(seconds):
        flags = ["--case", "chat", "--tier", "premerge", "--duration", seconds]
        return gate.judged(*flags, ranks=3).exits(0)

    short, long = soak(0.3), soak(3)
    totals = long.verdict["soak"]
    assert totals["seconds"] >= 3 and totals["cases"] > short.verdict["soak"]["cases"] > 0
    assert totals["bytes"] > 1000 * totals["tokens"] > 256_000
    assert f"{totals['tokens']} tokens" in long.stdout
    assert size(long.folder) < 1.01 * size(short.folder)
    assert gate.judged("check", long.folder).exits(0).verdict["soak"] == totals

    header = json.loads((long.folder / "run.json").read_text())
    (long.folder / "run.json").write_text(json.dumps(header | {"soak": None}))
    assert "--duration asked for 3 s" in gate("check", long.folder).exits(1).stdout


def test_each_model_gets_its_share_of_the_time(gate):
    done = gate.judged("--duration", 3, "--expert-parallel", ranks=2).exits(0)
    assert done.verdict["soak"]["cases"] > 2 and len(done.verdict["cases"]) == 6


def test_a_fault_that_strikes_once_ends_the_soak_and_replays(gate, preload):
    flags = ["--case", "chat", "--duration", "10m"]
    wrong = ["-x", f"LD_PRELOAD={preload('one_wrong_element')}", "-x", "WRONG_CALL=3000"]
    runs = [gate.apart(([], flags), (wrong, flags), ([], flags)) for _ in range(2)]
    done = runs[0].blames("collective", [1])
    passed = done.verdict["soak"]["cases"]
    assert passed > 3 and done.cause["case"] == f"soak-{passed + 1}"
    assert [case["verdict"] for case in done.verdict["cases"]] == ["pass", "fail"]
    assert gate.judged("check", done.folder).exits(1).cause == done.cause
    assert "element 5" in gate("replay", done.folder, "--rank", 1).exits(1).stdout
    prompts = [run.verdict["cases"][1]["prompt_token_ids"] for run in runs]
    assert prompts[0] == prompts[1]


def test_no_soak_follows_a_failure(gate):
    done = gate.judged("--duration", "10m", "--inject", "wrong_prompt:rank=1", ranks=3)
    assert done.blames("prompt", [1]).verdict["soak"]["cases"] == 0


def test_a_soak_has_every_check_and_some_length(gate):
    gate("--duration", "1m", "--skip", "parity").refuses("--duration", "--skip")
    gate("--duration", "0").refuses("--duration", "10m")


def test_large_messages_try_every_call_and_an_ordinary_run_does_not(gate):
    def largest(*flags):
        done = gate.judged("--case", "chat", *flags, ranks=2).exits(0)
        return {it["call"]: it["elements"] for it in done.verdict["ranks"][0]["link"]}

    assert largest() == {"all_reduce": 1 << 20}
    assert largest("--exact") == {"all_reduce": 1 << 20, "all_reduce_int64": 1 << 20}
    every = largest("--link-max-bytes", "32MiB")
    assert len(every) == 6 and min(every.values()) > 1 << 20
    assert (every["all_reduce_bf16"], every["all_reduce_int64"]) == (8 << 20, 4 << 20)


def test_a_fault_of_large_messages_alone_needs_the_large_check(gate, preload):
    wrong = ["-x", f"LD_PRELOAD={preload('wrong_when_large')}"]
    flags = ["--case", "chat"]
    gate.apart(([], flags), (wrong, flags)).exits(0)
    flags += ["--link-max-bytes", "32MiB"]
    done = gate.apart(([], flags), (wrong, flags)).blames("collective", [1])
    assert "from element 8388607 on" in done.cause["message"]


def test_a_rank_with_another_build_is_named(gate):
    other = shutil.copy(TPGATE, gate.home / "tpgate")
    with open(other, "ab") as file:
        file.write(b"\0")
    flags = ["--case", "chat", "--out", folder := gate.fresh()]
    words = [*MPIRUN, "-n", 2, TPGATE, *flags, ":", "-n", 1, other, *flags]
    done = gate.command(words, folder=folder).blames("roll_call", [2])
    assert "another build" in done.cause["message"]
