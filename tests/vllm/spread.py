"""The parts of `scripts/audit-matrix` with pipeline stages, replicas, adapters and new weights."""

import shutil

import adapters
import compiled
import engine
import made
import made_moe
import transformers
from gate import SMOLLM2
from probing import checkpoint
from rows import check_offline, report_clean, row
from server import WITH_FAULTS, serving


def both_kinds(recordings):
    return recordings + [engine.of_the_cache(it) for it in recordings]


def named(gate, name, *place, **more):
    done = gate.judged("audit", name).blames(*place, **more)
    row(name, " ".join(done.cause["message"].splitlines()))
    return done.cause


def record_stages(gate, tokenizer, setting, count):
    runner, width = setting
    last = 2 * width - 1
    recordings = [engine.varied(tokenizer, "clean", count // 4, runner=runner)]
    recordings.append(compiled.one_request(tokenizer, "first", ["weight", 0, [7, "mlp"], 0.01]))
    recordings.append(
        compiled.one_request(tokenizer, "second", ["weight", last, [22, "mlp"], 0.01])
    )
    recordings.append(compiled.one_request(tokenizer, "sent", ["hand_over", last, 0, 0.01]))
    budget = {"name": "budget", "options": {"env": {"TPGATE_TAP_MAX_TOKENS": "450"}}}
    recordings = [*both_kinds(recordings[:-1]), recordings[-1], recordings[0] | budget]
    how = {"pipeline_parallel_size": 2, "tensor_parallel_size": width, "max_model_len": 320}
    engine.record(gate.home, runner, recordings, **how)


def judge_stages(gate, setting):
    runner, width = setting
    last = 2 * width - 1
    for kind in ("", "cache-"):
        check_offline(
            gate, f"vLLM {runner}, 2 stages of {width}, {kind}clean", gate.home / f"{kind}clean"
        )
        named(gate, f"{kind}first", "parity", [0], layer=7, op="mlp")
        named(gate, f"{kind}second", "parity", [last], layer=22, op="mlp")
    named(gate, "sent", "collective", [last], layer=15, op="attention")
    row("a small budget", gate.judged("audit", "budget").exits(0).verdict["coverage"])


def stages(gate, tokenizer, setting, count):
    record_stages(gate, tokenizer, setting, count)
    judge_stages(gate, setting)


def compiled_stages(gate, tokenizer, _setting, count):
    """It is served, so the workers are killed when it stops."""
    line = f"TPGATE_TAP=run {WITH_FAULTS} --pipeline-parallel-size 2"
    with serving(
        gate.home, "V1", line, settings=compiled.SHIPPED, **compiled.compiling()
    ) as server:
        answers = server.send(engine.varied(tokenizer, "", count // 4)["batches"][0])
        shutil.copytree(gate.home / "run", gate.home / "clean")
        server.inject("weight", 1, [22, "mlp"], 0.01)
        server.send([engine.greedy(compiled.text_of(tokenizer), 2)])
        server.stop()
    cause = named(gate, "run", "parity", [1], layer=22, op="mlp")
    done = gate.judged("audit", "run")
    assert done.verdict["coverage"]["audited"] == len(answers) + 1 and done.verdict["findings"] == [
        cause
    ]


def replicas(gate, tokenizer, setting, count):
    """`setting` has the model's kind, the ranks in each of two replicas, and further flags."""
    kind, width, flags = setting
    model, fault, place = SMOLLM2, ["mlp", [1, 0], 14, 0.02], {"layer": 14, "op": "mlp"}
    if kind != "dense":
        model, place = gate.home / "model", {"layer": 1, "op": "moe"}
        fault = ["expert_weights", [1, width - 1], 1, 0.1]
        seeded_mixture(model, kind)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    line = f"TPGATE_TAP=run {WITH_FAULTS.replace(SMOLLM2, str(model))} --data-parallel-size 2"
    line += f" --api-server-count 1 --tensor-parallel-size {width} --enforce-eager {flags}"
    with serving(gate.home, "V1", line) as server:
        answers = server.send(engine.varied(tokenizer, "", count // 4)["batches"][0])
        shutil.copytree(gate.home / "run", gate.home / "clean")
        server.inject(*fault)
        server.send(engine.varied(tokenizer, "", 12, seed=1)["batches"][0])
        server.stop()
    judge_replicas(gate, setting, len(answers), place)


def judge_replicas(gate, setting, count, place):
    done = gate.judged("audit", "clean").exits(0)
    assert done.verdict["coverage"]["requests"] == count
    report_clean(f"vLLM V1, two replicas, {setting}", done)
    named(gate, "run", "parity", [setting[1] - 1], replica=1, **place)
    shutil.rmtree(gate.home / "clean/dp-1")
    named(gate, "clean", "roll_call", [], replica=1)
    gate.judged("audit", "clean/dp-0").exits(0)


def seeded_mixture(folder, kind):
    if kind == "qwen2_moe":
        return made_moe.qwen2_moe(folder, head_dim=64, hidden_size=384, **made_moe.VLLM_WIDTHS)
    shape = {"hidden_size": 384, "head_dim": 128, "num_attention_heads": 4, "mlp_only_layers": []}
    shape |= {"num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    shape |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "vocab_size": 384}
    return made_moe.qwen3_next(folder, **shape, **made_moe.VLLM_WIDTHS)


def with_adapter(recording, *choices):
    """Its requests take turns to use each of the `choices`, which may be None."""
    batches = [
        [it | {"adapter": choices[at % len(choices)]} for at, it in enumerate(batch)]
        for batch in recording["batches"]
    ]
    return recording | {"batches": batches}


def record_adapters(gate, tokenizer, runner, count, width=3):
    first, second = (
        [
            f"own-{at}",
            at,
            str(
                adapters.create(
                    gate.home / f"adapter-{at}", checkpoint(), at, size=0.05, targets=targets
                )
            ),
        ]
        for at, targets in [(1, "_proj"), (2, ("q_proj", "v_proj"))]
    )
    clean = with_adapter(
        engine.varied(tokenizer, "clean", count // 4, runner=runner), first, None, second
    )
    wrong = compiled.one_request(tokenizer, "wrong", ["adapter", width - 1, [14, "mlp"], -1])
    wrong["batches"].append([engine.greedy(compiled.text_of(tokenizer, 40), 1)])
    wrong["batches"][0][0]["adapter"] = first
    # On a CPU, vLLM gives requests without an adapter the one in its last slot, which stays empty.
    how = {"enable_lora": True, "max_loras": 3, "tensor_parallel_size": width, "max_model_len": 320}
    engine.record(gate.home, runner, both_kinds([clean, wrong]), **how)


def judge_adapters(gate, width=3):
    for kind in ("", "cache-"):
        check_offline(gate, f"vLLM, two adapters and none, {kind}clean", gate.home / f"{kind}clean")
        done = gate.judged("audit", f"{kind}wrong")
        assert [it["verdict"] for it in done.verdict["cases"]] == ["fail", "pass"], done.stdout
        cause = named(gate, f"{kind}wrong", "parity", [width - 1], layer=14, op="mlp")
        assert "uses the adapter" in cause["message"]


def lora(gate, tokenizer, runner, count):
    record_adapters(gate, tokenizer, runner, count)
    judge_adapters(gate)


def updated(tokenizer, name):
    """Three requests, and three more after a trainer has doubled the final norm."""
    before = engine.probe(tokenizer, name)
    after = [[engine.greedy(list(range(at, at + 40)), 2) for at in (5, 6, 7)]]
    return before | {
        "batches": [*before["batches"], {"fault": ["replaced_weights", None, 0, 0]}, *after]
    }


def judge_updated(gate, folder, model):
    new = gate.home / "new"
    if not new.exists():
        shutil.copytree(model, new, ignore=shutil.ignore_patterns("onnx", "runs"))
        made.edit_tensors(new, lambda it: it["model.norm.weight"].mul_(2))
    for flags in ([], ["--model", model]):
        done = gate.judged("audit", folder, *flags).blames("roll_call", [])
        assert [it["verdict"] for it in done.verdict["cases"]] == 3 * ["pass"] + 3 * ["not_run"]
        assert "weights were replaced" in done.cause["message"]
    for flags in (["--model", new], ["--model", model, "--model", new]):
        assert gate.judged("audit", folder, *flags).exits(0).verdict["coverage"]["audited"] == 6


def weights(gate, tokenizer, runner, _count):
    """Weights that are read again are the checkpoint's, and those of a trainer are not."""
    recordings = [engine.probe(tokenizer, "reloaded", ["reloaded_weights", None, 0, 0])]
    engine.record(gate.home, runner, recordings + both_kinds([updated(tokenizer, "updated")]))
    check_offline(gate, "vLLM V1, reloaded weights", gate.home / "reloaded")
    for name in ("updated", "cache-updated"):
        judge_updated(gate, name, checkpoint())
        row(name, "judged only against the new weights")


PARTS = {
    f"stages-{runner}-{width}": (stages, (runner, width))
    for runner, width in [("V1", 1), ("V1", 3), ("V2", 1)]
}
PARTS |= {"stages-compiled": (compiled_stages, None), "adapters": (lora, "V1")}
PARTS |= {"weights": (weights, "V1")}
PARTS |= {
    "replicas": (replicas, ("dense", 1, "")),
    "replicas-experts-rows": (replicas, ("qwen2_moe", 1, "")),
    "replicas-split": (replicas, ("qwen3_next", 2, "--enable-expert-parallel")),
    "replicas-experts": (replicas, ("qwen2_moe", 2, "--enable-expert-parallel")),
}
