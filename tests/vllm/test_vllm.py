"""The plugin and `tpgate audit` on real vLLM. `scripts/audit-matrix` has the long version."""

import re
import shutil
import subprocess
import time

import compiled
import engine
import pytest
import spread
import transformers
from gate import ROOT, SMOLLM2
from samplers import assert_all_were_checked, sampled_requests
from server import WITH_FAULTS, following, serving

# One fault each in prefill, in decode, after a cache hit and in the sum. The script has them all.
FAULTS = ["mlp", "stale_slot", "corrupt_prefix", "lost_term"]
OF_THE_CACHE = ["clean", "preempted", "stale_slot", "corrupt_prefix", "lost_term"]
# Each is a size in bytes. A token takes 8 KB on each rank.
HINDRANCES = {"full_disk": 900_000, "stuck_writer": 500_000}


def beyond_the_budget():
    """Each prompt's first token is its number, and the third asks to be recorded."""
    batches = [[engine.greedy(list(range(at, at + 30)), 1)] for at in range(10)]
    batches[2][0]["extra_args"] = {"tpgate_record": 1}
    return {"name": "budget", "batches": batches}


def hindered(kind, size):
    """One rank is hindered after the first of four requests, until the last."""
    first, *others, last = [[engine.greedy(list(range(at, at + 90)), 1)] for at in range(1, 5)]
    start, end = ({"fault": [it, 1, 0, size]} for it in (kind, "nothing"))
    return {"name": kind, "batches": [first, start, *others, end, last]}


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
    recordings += [engine.of_the_cache(it) for it in recordings if it["name"] in OF_THE_CACHE]
    recordings += [engine.of_the_cache(hindered(*it)) for it in HINDRANCES.items()]
    recordings.append(
        engine.of_the_cache(beyond_the_budget(), env={"TPGATE_TAP_MAX_TOKENS": "160"})
    )
    unknown = {"name": "unknown", "batches": [[engine.greedy([it], 1) for it in (5, 6)]]}
    recordings.append(engine.of_the_cache(unknown, scaled_cache=True))
    recordings.append(spread.updated(tokenizer, "updated"))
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


def test_replaced_weights_are_judged_only_against_a_checkpoint_with_them(gate, offline, smollm2):
    spread.judge_updated(gate, offline / "updated", smollm2)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named_at_its_first_site(gate, offline, fault):
    done = gate.judged("audit", offline / fault)
    engine.assert_named(done, fault)
    phase = {"corrupt_prefix": "after a cache hit", "stale_slot": "in decode"}
    assert phase.get(fault, "in prefill") in done.cause["message"].splitlines()[0]


@pytest.mark.parametrize("name", ["cache-clean", "cache-preempted"])
def test_a_clean_recording_of_the_cache_passes(gate, offline, name):
    done = engine.audit(gate, offline / name)
    engine.assert_a_case_for_each(done, engine.client_saw(offline / name)["answers"])
    assert "judged by its KV cache" in done.stdout and all(
        it["arrived"] for it in done.verdict["cases"]
    )


@pytest.mark.parametrize("fault", OF_THE_CACHE[2:])
def test_the_cache_names_a_lost_term_and_rows_that_went_bad(gate, offline, fault):
    (_, rank, *_), _, layer, op = engine.FAULTS[fault]
    gate.judged("audit", offline / f"cache-{fault}").blames("parity", [rank], layer=layer, op=op)


@pytest.mark.parametrize("name", HINDRANCES)
def test_a_tap_that_cannot_write_drops_requests_and_counts_them(gate, offline, name):
    assert len(engine.client_saw(offline / f"cache-{name}")["answers"]) == 4
    done = gate.judged("audit", offline / f"cache-{name}", "--metrics", "counts.prom").exits(0)
    audited = done.verdict["coverage"]["audited"]
    assert done.verdict["coverage"]["requests"] == 4 > audited
    assert f"dropped_total {4 - audited}\n" in (gate.home / "counts.prom").read_text()


def test_a_full_budget_keeps_the_first_the_last_and_the_one_that_asked(gate, offline):
    verdict = engine.audit(gate, offline / "cache-budget").exits(0).verdict
    kept = {case["prompt_token_ids"][0] for case in verdict["cases"]}
    assert {0, 2, 9} < kept and verdict["coverage"] == {"requests": 10, "audited": 160 // 30}


def test_an_unknown_cache_is_named_in_the_log_and_fails_the_audit(gate, offline):
    why = "does not know the KV cache of CPUAttentionBackendImpl"
    assert len(engine.client_saw(offline / "cache-unknown")["answers"]) == 2
    assert why in (offline / "engine.log").read_text()
    assert why in gate.judged("audit", offline / "cache-unknown").exits(1).cause["message"]


def test_the_cache_is_read_in_each_order_that_a_gpu_keeps(tokenizer):
    how = engine.in_environment(["python", engine.HERE / "gpu_layout.py"], "V2")
    done = subprocess.run(**how, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "BLNHC" in done.stdout and "4 ranks" in done.stdout, done.stderr


def test_follow_keeps_what_failed_and_counts_it(gate, offline):
    with following(gate, "run", "--metrics", "counts.prom") as audit:
        for number, name in enumerate(["clean", "stale_slot"], 1):
            shutil.copytree(offline / f"cache-{name}", gate.home / "arriving")
            (gate.home / "run").mkdir(exist_ok=True)
            (gate.home / "arriving").rename(gate.home / f"run/part-{number}")
        audit.wait_for("rank 1")
        done = audit.stop().blames("parity", [1], layer=0, op="attention")
    assert [path.parent.name for path in gate.home.glob("run/*/keep")] == ["part-2"]
    assert done.cause["case"] in (gate.home / "run/part-2/keep").read_text()
    counts = (gate.home / "counts.prom").read_text()
    assert 'audited_total{verdict="fail"} 2\n' in counts and "tpgate_passing 0\n" in counts


def test_diff_accepts_deferred_sums_and_cache_hits_and_compares_logits(gate, offline):
    done = gate.judged("diff", offline / "clean", offline / "deferred").exits(0)
    assert done.stdout.count("62 sites agree") == 3
    gate.judged("diff", offline / "clean", offline / "lost_term").exits(1)


@pytest.mark.long
def test_the_readmes_two_lines_work_after_a_restart_and_through_sigterm(gate, tokenizer, offline):
    """The engine is compiled by Inductor, on one rank to keep this short."""
    readme = (ROOT / "README.md").read_text()
    lines = re.search(r"^(TPGATE_TAP=.*?) +#.*\ntpgate audit (.*) --follow", readme, re.M)
    serve = lines[1].replace("MODEL", SMOLLM2).replace("size 4", "size 1")
    shutil.copytree(offline / "cache-clean", gate.home / "run")
    with (
        serving(gate.home, "V1", serve, **compiled.compiling()) as server,
        following(gate, lines[2], "--show-text") as audit,
    ):
        answers = server.send(sampled_requests(tokenizer, 12))
        answers += server.send([engine.greedy([8, 9]) | {"request_id": "order-17"}])
        with server.post(engine.greedy([5, 6, 7], 250)):
            time.sleep(1)
            server.process.terminate()
            time.sleep(1)
        # The server waits for its connections to close.
        server.process.wait(120)
        done = audit.stop()
    assert "AOT compil" in (gate.home / "engine.log").read_text()
    *whole, cut = done.exits(0).verdict["cases"][3:]
    assert cut["prompt_token_ids"] == [5, 6, 7] and cut["verdict"] == "not_run"
    assert_all_were_checked(whole, answers)
    asked = gate.judged("audit", "run", "--case", "order-17").exits(0)
    assert [case["prompt_tokens"] for case in asked.verdict["cases"]] == [2]


@pytest.mark.long
def test_a_probe_places_a_replayed_chunk_and_passes_the_requests_without_one(gate, tokenizer):
    line = f"{WITH_FAULTS} --enforce-eager --enable-prompt-tokens-details"
    with serving(gate.home, "V1", line) as server:
        words = ["probe", server.url, "--model", SMOLLM2, "--tokens", 1000, "--no-directions"]
        words += ["--seed", 1]
        server.inject("replayed_chunk", None, 0, 16)
        done = gate.judged(*words).exits(1)
    starts = {it["case"]: (it["check"], it["token_index"]) for it in done.verdict["findings"]}
    assert {starts["long-prompt"], starts["text"]} <= {("parity", at) for at in (32, 33, 34)}
    offered = done.verdict["server"]["offered"]
    assert offered.startswith("the prompt's ids and 20 logprobs for each of the prompt and")
    short = [it for it in done.verdict["cases"] if it["name"] in ("sampled", "many-at-once")]
    assert [(it["verdict"], len(it["checks_run"])) for it in short] == [("pass", 4)] * 2


STARTS = """
import os, sys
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
os.environ["TPGATE_TAP"] = "dummy"
vllm_plugin.register()
attempt(lambda: eager(load_format="dummy"))
attempt(eager)
os.environ["TPGATE_TAP_MAX_TOKENS"] = "many"
attempt(eager)
os.environ["TPGATE_TAP"] = "newer"
del EngineArgs.create_engine_config
attempt(vllm_plugin.register)
"""


def test_the_plugin_does_nothing_unasked_and_says_what_it_cannot_record(gate, tokenizer, smollm2):
    how = engine.in_environment(["python", "-c", STARTS, smollm2], "V1")
    done = subprocess.run(**how, cwd=gate.home, capture_output=True, text=True, timeout=300)
    outcomes = re.findall(r"^outcome: (.*)", done.stdout, re.M)
    assert outcomes == ["False"] * 4 + ["None"], done.stdout
    assert "weights are random" in done.stdout + done.stderr
    for folder, why in [("dummy", "TPGATE_TAP_MAX_TOKENS"), ("newer", "no EngineArgs.create_")]:
        assert why in done.stdout + done.stderr
        assert why in gate.judged("audit", folder).exits(1).cause["message"]
