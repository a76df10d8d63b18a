"""What `tpgate audit` makes of wrong checkpoints, damaged folders, budgets and killed engines."""

import json
import shutil
import signal
import stat
import sys

import handwritten
import made
import pytest
import torch
from gate import ROOT, TINY
from handwritten import PROMPT, answer


def two_requests(engine, tap):
    return [answer(engine, tap), answer(engine, tap, "b", PROMPT[::-1])]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, llama):
    home = tmp_path_factory.mktemp("recorded")
    for name in ("run", "earlier"):
        handwritten.run(llama, home / name, two_requests, source=llama)
    return home


@pytest.fixture
def run(recorded, tmp_path):
    return shutil.copytree(recorded / "run", tmp_path / "run")


def test_the_model_may_be_left_out_only_if_the_tap_recorded_it(gate, run, audit):
    done = gate.judged("audit", run).exits(0)
    names = {"verdict.json", "measurements.json", "junit.xml", "summary.md", "report.html"}
    assert {path.name for path in done.folder.iterdir()} == names
    assert "compiled graphs" in done.verdict["notes"][0]
    gate("audit", audit().exits(0).recording).refuses("--model")


def test_the_files_are_private(run, recorded):
    assert stat.S_IMODE((recorded / "run").stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in run.iterdir()} == {0o600}


def test_another_checkpoint_is_refused_and_blames_no_rank(gate, run, llama, audit, tmp_path):
    gate("audit", run, "--model", TINY).refuses(TINY, "another checkpoint")
    other, name = shutil.copytree(llama, tmp_path / "other"), "model.layers.1.mlp.up_proj.weight"
    gate("audit", run, "--model", other).exits(0)
    made.edit_tensors(other, lambda tensors: tensors[name][3, 3].add_(1))
    done = gate.judged("audit", run, "--model", other)
    done.refuses("another checkpoint", name)
    assert "FAIL" not in done.stdout and not (done.folder / "verdict.json").exists()

    without_digests = audit().recording
    made.edit_tensors(
        other, lambda all: [it.add_(torch.randn_like(it) / 50) for it in all.values()]
    )
    gate("audit", without_digests, "--model", other).refuses("another checkpoint", "every block")


@pytest.mark.parametrize("rank", [0, 2])
def test_a_missing_rank_fails_the_roll_call(gate, run, rank):
    (run / f"rank-{rank}.jsonl").unlink()
    done = gate.judged("audit", run).blames("roll_call", [rank])
    assert done.verdict["missing_ranks"] == [rank]
    assert [case["verdict"] for case in done.verdict["cases"]] == ["not_run"] * 2


def test_a_journal_from_another_run_fails_the_roll_call(gate, run, recorded):
    for name in ("rank-1.jsonl", "rank-1.bin"):
        shutil.copy(recorded / "earlier" / name, run)
        gate.judged("audit", run).blames("roll_call", [1])


def flip(data):
    return data[:9000] + bytes([data[9000] ^ 1]) + data[9001:]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("rank-1.bin", flip),
        ("rank-1.bin", lambda data: data[:-1]),
        ("rank-1.bin", None),
        ("rank-1.jsonl", lambda data: data.replace(b'"start":41', b'"start":40')),
        ("rank-1.jsonl", lambda data: data[:-900]),
        ("rank-1.jsonl", lambda data: b"".join(data.splitlines(True)[:-1])),
        ("rank-1.jsonl", lambda data: b""),
    ],
)
def test_a_damaged_file_blames_its_rank(gate, run, name, change):
    data = (run / name).read_bytes()
    (run / name).unlink()
    if change:
        (run / name).write_bytes(change(data))
    gate.judged("audit", run).blames("roll_call", [1])


def test_journals_with_other_line_endings_are_the_same(gate, run):
    for path in run.glob("*.json*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    gate("audit", run).exits(0)


def test_an_empty_recording_never_passes(gate, audit, tmp_path):
    assert "nothing was checked" in audit(lambda engine, tap: None).exits(1).stdout
    gate("audit", tmp_path).refuses("not a run folder")
    gate("audit", ROOT / "tests/stored/0.2.0/passed").refuses("tpgate check")


def test_a_rank_that_stops_recording_early_is_blamed(audit):
    def work(engine, tap):
        answer(engine, tap)
        if engine.rank.rank == 1:
            tap.close()
        engine.step(("b", 0, PROMPT))

    audit(work).blames("roll_call", [1])


def test_an_error_in_the_tap_fails_the_audit_and_leaves_the_engine_alone(llama, gate):
    expected = handwritten.run(llama, gate.fresh(), two_requests)

    def work(engine, tap):
        first = answer(engine, tap)
        tap._open[0]._tensors.file = open("/dev/full", "wb", buffering=0)  # noqa: SIM115
        return [first, answer(engine, tap, "b", PROMPT[::-1])]

    assert handwritten.run(llama, gate.home / "full", work) == expected
    done = gate.judged("audit", "full", "--model", llama).exits(1)
    assert done.cause["check"] in ("runtime", "roll_call") and "No space left" in done.stdout


KILLED = """
import os, sys, torch, transformers, tpgate_tap
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
ids = torch.arange(3, 30)[None]
for number in sys.argv[2:]:
    if os.fork():
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        continue
    tap = tpgate_tap.Tap(model, number)
    model.generate(ids, max_new_tokens=3)
    model.model.layers[1].register_forward_hook(lambda *_: os.kill(os.getpid(), int(number)))
    model(ids)
"""


def test_a_journal_is_whole_after_sigterm_and_readable_after_sigkill(gate, llama):
    term, kill = int(signal.SIGTERM), int(signal.SIGKILL)
    env = {"PYTHONPATH": str(ROOT / "tap"), "OMP_NUM_THREADS": "1"}
    done = gate.command([sys.executable, "-c", KILLED, llama, term, kill], env=env).exits(0)
    assert done.stdout.split() == [str(-term), str(-kill)]
    assert "stopped during a step" in gate.judged("audit", term).exits(0).stdout
    killed = gate.judged("audit", kill).blames("roll_call", [0])
    assert (killed.case["verdict"], killed.case["new_tokens"]) == ("pass", 3)


CRASH = """
import ctypes, pathlib, sys
from tpgate_tap import crash
crash.watch(pathlib.Path(sys.argv[1], "rank-0.crash"))()
crash.watch(pathlib.Path(sys.argv[1], "rank-1.crash"))
ctypes.string_at(1)
"""


def test_a_worker_that_crashed_is_named_although_its_journal_is_whole(gate, run):
    (run / "rank-2.crash").touch()
    gate("audit", run).exits(0)
    env = {"PYTHONPATH": str(ROOT / "tap"), "PYTHONFAULTHANDLER": ""}
    gate.command([sys.executable, "-c", CRASH, run], env=env).exits(-signal.SIGSEGV)
    assert "rank-1.crash" in gate.judged("audit", run).blames("roll_call", [1]).stdout


def test_a_requests_name_stays_text(audit):
    name = "<b>\x1b[31m&"
    done = audit(lambda engine, tap: answer(engine, tap, name)).exits(0)
    assert done.case["name"] == name and "\x1b" not in done.stdout
    assert "<b>\x1b" not in (done.folder / "report.html").read_text()


def test_the_verdict_fits_its_schema(audit):
    import jsonschema

    done = audit(spoil=lambda rank, name, tensor: tensor * float("nan")).exits(1)
    jsonschema.validate(
        done.verdict, json.loads((ROOT / "schemas/verdict.schema.json").read_text())
    )


@pytest.mark.parametrize("peer_failed", [False, True])
def test_a_worker_killed_in_a_step_is_blamed_only_if_a_peer_failed(audit, peer_failed):
    def work(engine, tap):
        recorder = tap._open[0]
        recorder._setup.always_sealed = True
        answer(engine, tap)
        if engine.rank.rank == 2:
            recorder._journal.write([], recorder._ending(interrupted=True, is_open=True))
            recorder._closed = True
        elif peer_failed:
            recorder.engine_raised("a step", OSError("connection closed by peer"))

    done = audit(work)
    if peer_failed:
        assert "died during a step" in done.blames("roll_call", [2]).stdout
    else:
        assert "workers were killed" in done.exits(0).stdout
