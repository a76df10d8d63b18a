"""The plugin and `tpgate audit` on real vLLM. `scripts/audit-matrix` has the long version."""

import re
import subprocess
import time

import engine
import pytest
import transformers
from gate import ROOT, SMOLLM2
from samplers import assert_all_were_checked, sampled_requests
from server import serving

# One fault each in prefill, in decode, after a cache hit and in the sum. The script has them all.
FAULTS = ["mlp", "stale_slot", "corrupt_prefix", "lost_term"]


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    engine.install()
    return transformers.AutoTokenizer.from_pretrained(smollm2)


@pytest.fixture(scope="module")
def offline(tmp_path_factory, tokenizer):
    """Recordings of the V2 runner, which schedules asynchronously and has YaRN by an override. Its
    cache is so small that two long answers do not fit."""
    home = tmp_path_factory.mktemp("offline")
    recordings = [engine.probe(tokenizer, "clean") | {"gpu_warm_up": True}]
    recordings.append(engine.probe(tokenizer, "deferred", ["deferred_sums", None, 0, 0]))
    recordings += [engine.probe(tokenizer, name, engine.FAULTS[name][0]) for name in FAULTS]
    recordings.append(engine.preempted("preempted"))
    recordings += [
        engine.shifted("shifted"),
        engine.shifted("min_tokens", temperature=0, min_tokens=2, max_tokens=2),
    ]
    recordings.append(engine.probe(tokenizer, "replaced", ["replaced_weights", None, 0, 0]))
    engine.record(
        home, "V2", recordings, engine.LIKE_A_GPU, **engine.SMALL_CACHE, **engine.WITH_YARN
    )
    return home


@pytest.mark.parametrize("name", ["clean", "deferred", "preempted"])
def test_a_clean_run_passes_with_a_case_for_each_request(gate, offline, name):
    done = engine.audit(gate, offline / name)
    engine.assert_a_case_for_each(done, engine.client_saw(offline / name)["answers"])
    assert all(len(case["checks_run"]) == 5 for case in done.verdict["cases"])
    assert done.verdict["ranks"][2]["facts"]["model_runner"] == "V2"
    assert "own config was used" in done.stdout and "yarn" in done.stdout.lower()


def test_the_recordings_have_a_cache_hit_a_preemption_and_asynchronous_steps(offline):
    assert engine.client_saw(offline / "clean")["answers"][2]["cached"] == 32
    assert engine.recomputed_tokens(offline / "preempted") > 0
    assert engine.client_saw(offline / "clean")["async"]


@pytest.mark.parametrize("name", ["shifted", "min_tokens"])
def test_a_sampler_that_answers_in_gibberish_fails(gate, offline, name):
    gate.judged("audit", offline / name).blames("output", [])


def test_replaced_weights_blame_no_rank(gate, offline):
    done = gate.judged("audit", offline / "replaced").exits(1)
    assert "weights were replaced" in done.cause["message"] and done.verdict["blamed_ranks"] == []


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named_at_its_first_site(gate, offline, fault):
    done = gate.judged("audit", offline / fault)
    engine.assert_named(done, fault)
    phase = {"corrupt_prefix": "after a cache hit", "stale_slot": "in decode"}
    assert phase.get(fault, "in prefill") in done.cause["message"].splitlines()[0]


def test_diff_accepts_deferred_sums_and_cache_hits_and_compares_logits(gate, offline):
    done = gate.judged("diff", offline / "clean", offline / "deferred").exits(0)
    assert done.stdout.count("62 sites agree") == 3
    gate.judged("diff", offline / "clean", offline / "lost_term").exits(1)


def test_the_readmes_two_lines_work_and_sigterm_may_come_during_a_step(gate, tokenizer):
    lines = re.search(
        r"^(TPGATE_TAP=.*?) +#.*\n(tpgate audit.*)", (ROOT / "README.md").read_text(), re.M
    )
    serve = lines[1].replace("MODEL", SMOLLM2).replace("size 4", "size 3")
    with serving(gate.home, "V1", serve) as server:
        answers = server.send(sampled_requests(tokenizer, 12))
        with server.post(engine.greedy([5, 6, 7], 200)):
            time.sleep(3)
            server.process.terminate()
            time.sleep(3)
        # The server waits for its connections to close.
        server.process.wait(120)
    assert "Eager mode is on" in (gate.home / "engine.log").read_text()
    done = gate.shell(f"{lines[2]} --out verdict --show-text")
    done.folder = gate.home / "verdict"
    *whole, cut = done.exits(0).verdict["cases"]
    assert cut["prompt_token_ids"] == [5, 6, 7] and cut["verdict"] == "not_run"
    assert_all_were_checked(whole, answers)


STARTS = """
import os, sys, pathlib
from vllm.engine.arg_utils import EngineArgs
from tpgate_tap import vllm_plugin

def attempt(action):
    try:
        print("outcome:", action())
    except Exception as error:
        print("outcome:", error)

def eager(**more):
    return EngineArgs(model=sys.argv[1], **more).create_engine_config().model_config.enforce_eager

attempt(eager)
os.environ["TPGATE_TAP"] = "stages"
vllm_plugin.register()
attempt(lambda: eager(pipeline_parallel_size=2))
os.rename("stages", "unrecorded")
attempt(eager)
os.mkdir("stages")
pathlib.Path("stages/run.json").touch()
attempt(eager)
os.environ["TPGATE_TAP"] = "newer"
del EngineArgs.create_engine_config
attempt(vllm_plugin.register)
"""


def test_the_plugin_does_nothing_unasked_and_says_what_it_cannot_record(gate, tokenizer, smollm2):
    how = engine.in_environment(["python", "-c", STARTS, smollm2], "V1")
    done = subprocess.run(**how, cwd=gate.home, capture_output=True, text=True, timeout=300)
    outcomes = re.findall(r"^outcome: (.*)", done.stdout, re.M)
    words = ["False", "False", "True", "never overwritten", "None"]
    assert len(outcomes) == 5 and all(map(str.__contains__, outcomes, words)), done.stdout
    for folder, why in [("unrecorded", "pipeline-parallel"), ("newer", "no EngineArgs.create_")]:
        assert why in done.stdout + done.stderr
        assert why in gate.judged("audit", folder).exits(1).cause["message"]
