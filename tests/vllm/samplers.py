"""Sampled traffic for real vLLM: varied settings raise no alarm, and a wrong temperature does."""

import random
import re

import engine
import traffic
from gate import SMOLLM2
from rows import report_clean, row
from server import serving


def sampled_requests(tokenizer, count, runner="V1"):
    """Each request has some of the settings that the OpenAI API and vLLM offer."""
    draw = random.Random(0)
    common = tokenizer.encode(" the a is of and to, in.")
    settings = {
        "top_k": [1, 5, 20, 50],
        "top_p": [0.3, 0.8, 0.95],
        "min_p": [0.02, 0.2],
        "repetition_penalty": [0.9, 1.05, 1.5],
        "frequency_penalty": [-0.5, 0.5, 2.0],
        "presence_penalty": [-1.0, 1.5],
        "logit_bias": [{str(it): draw.uniform(-8, 8) for it in common}, {str(common[0]): -100}],
        "allowed_token_ids": [list(range(200, 4000, 7))],
        "bad_words": [["the", "is a"]],
        "min_tokens": [1],
        "stop": [["."], [" the", "\n"], ["e t"]],
        "n": [2, 3],
    }
    # On a CPU, the V1 runner raises an error if it divides a prompt that has a seed into chunks.
    settings |= {"seed": [1, 2, 3]} if runner == "V2" else {}
    requests = []
    for it in traffic.varied(tokenizer, count, 0, 24 if runner == "V1" else 4):
        own = {
            name: draw.choice(values) for name, values in settings.items() if draw.random() < 0.3
        }
        temperature = draw.choice([0.2, 0.7, 1.0, 1.4] + [0.0, 0.0] * ("n" not in own))
        own |= {"min_tokens": it.max_tokens} if "min_tokens" in own else {}
        requests.append({**vars(it), **own, "temperature": temperature})
    return requests


def assert_all_were_checked(cases, answers):
    """The engine may have run on for a few tokens after a stop string."""
    assert len(cases) == len(answers)
    assert all(case["verdict"] == "pass" and "output" in case["checks_run"] for case in cases)
    for answer in answers:
        alike = (it["token_ids"] for it in cases if it["prompt_token_ids"] == answer["prompt"])
        assert answer["tokens"] in [tokens[: len(answer["tokens"])] for tokens in alike]


def sampled(gate, tokenizer, runner, count):
    requests = sampled_requests(tokenizer, count, runner)
    ranks = 3 if runner == "V1" else 1
    line = f"TPGATE_TAP=run vllm serve {SMOLLM2} --tensor-parallel-size {ranks} --enforce-eager"
    with serving(gate.home, runner, line) as server:
        answers = server.send(requests)
        server.stop()
    done = engine.audit(gate, "run").exits(0)
    assert_all_were_checked(done.verdict["cases"], answers)
    assert "not checked: output" not in done.stdout
    report_clean(f"vLLM {runner}, served with varied samplers", done)


def temperature(gate, tokenizer, runner, _count):
    """How many sampled tokens it takes to show a temperature that is wrong by a factor."""
    count, factors = (250, [2, 0.5, 1.25, 1.1]) if runner == "V1" else (40, [2])
    prompts = [it.prompt[-24:] for it in traffic.varied(tokenizer, count)]
    usual = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
    plan = {}
    for name, settings in [("default", {}), ("Qwen's", usual)]:
        batch = [{"prompt": it, "max_tokens": 8, "ignore_eos": True, **settings} for it in prompts]
        for factor in factors:
            fault = ["temperature", None, 0, factor]
            plan[name, factor] = {"name": f"wrong-{len(plan)}", "batches": [batch], "fault": fault}
    engine.record(gate.home, runner, list(plan.values()), tensor_parallel_size=1)
    for (name, factor), recording in plan.items():
        done = engine.audit(gate, recording["name"])
        verdicts = [case["verdict"] for case in done.verdict["cases"]]
        assert {it["check"] for it in done.verdict["findings"]} <= {"output"}
        assert "fail" in verdicts or factor not in (2, 0.5)
        needed = 8 * (verdicts.index("fail") + 1) if "fail" in verdicts else f"over {8 * count}"
        how = re.search(r"rules out|draws \w+ tokens|$", done.stdout)[0]
        row(
            f"vLLM {runner}, {name} settings",
            f"temperature times {factor}",
            f"{needed} tokens",
            how,
        )
