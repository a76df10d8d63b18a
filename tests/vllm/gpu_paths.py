"""The paths through vLLM that GPUs' users take, as far as a CPU can be made to take them."""

import os
import re
import signal
import socket

import engine
from gate import SMOLLM2
from rows import check_offline, report_clean, row
from server import serving

ALONE = {"tensor_parallel_size": 1}


def asynchronous(gate, tokenizer, runner, count):
    """One rank in the `uni` executor. The scheduler runs a step ahead, and so past a stop token."""
    recordings = [engine.varied(tokenizer, "varied", count // 4, runner=runner)]
    stopping = {"prompt": [5, 6, 7], "temperature": 0, "min_tokens": 2, "frequency_penalty": 2}
    stopping |= {"max_tokens": 9, "allowed_token_ids": [8, 9], "stop_token_ids": [8]}
    recordings[0]["batches"].append([stopping])
    recordings.append(engine.probe(tokenizer, "wrong", ["mlp", 0, 14, 0.01]))
    engine.record(gate.home, runner, recordings, engine.LIKE_A_GPU, **ALONE)
    seen = engine.client_saw(gate.home / "varied")
    assert seen["async"] and seen["executor"] == "uni" and len(seen["answers"][-1]["tokens"]) < 9
    check_offline(gate, f"vLLM {runner}, asynchronous, uni", gate.home / "varied")
    gate.judged("audit", "wrong").blames("parity", [0], layer=14, op="mlp")


def nodes(gate, tokenizer, runner, _count):
    """Three nodes on loopback, each of which makes its own config."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = (
        f"TPGATE_TAP=run vllm serve {SMOLLM2} --tensor-parallel-size 3 --nnodes 3 --enforce-eager"
    )
    line += f" --master-addr 127.0.0.1 --master-port {port}"
    others = [f"{line} --headless --node-rank {node}" for node in (1, 2)]
    with serving(gate.home, runner, line, *others) as server:
        answers = server.send(engine.varied(tokenizer, "", 12)["batches"][0])
        server.stop()
    done = engine.audit(gate, "run")
    engine.assert_a_case_for_each(done, answers)
    report_clean("vLLM V1, three nodes", done)


def padded_drafts(gate, tokenizer, runner, _count):
    batch = [engine.greedy(tokenizer.encode("one two three one two three one two"), 24)]
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    how = {"speculative_config": ngram, "scheduler_cls": "padded_drafts.Padding", **ALONE}
    log = engine.record(gate.home, runner, [{"name": "run", "batches": [batch]}], **how)
    assert "padded a draft" in log
    check_offline(gate, "vLLM V1, drafts of -1", gate.home / "run")


def connector(gate, tokenizer, runner, _count):
    """With a KV connector set, a hit in the local prefix cache is still followed."""
    storage = {"shared_storage_path": str(gate.home / "kv")}
    transfer = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    transfer["kv_connector_extra_config"] = storage
    recordings = [engine.probe(tokenizer, "run")]
    engine.record(gate.home, runner, recordings, kv_transfer_config=transfer, **ALONE)
    assert engine.client_saw(gate.home / "run")["answers"][2]["cached"] == 32
    check_offline(gate, "vLLM V1, a KV connector", gate.home / "run")


def memory(gate, tokenizer, runner, _count):
    """The KV cache is planned with the tap's memory left out."""
    recordings, how = [engine.probe(tokenizer, "run")], {"gpu_memory_utilization": 0.25, **ALONE}
    log = engine.record(gate.home, runner, recordings, {"PLAN_THE_CACHE": "1"}, **how)
    free = float(re.search(r"Auto set \(([\d.]+)/", log)[1]) * 2**30
    tokens = int(re.search(r"KV cache size: ([\d,]+) tokens", log)[1].replace(",", ""))
    # SmolLM2 has 30 layers, each with keys and values of 192 elements in bf16.
    left = (free - tokens * 30 * 2 * 192 * 2) / 2**20
    assert 200 < left < 300, left
    row("vLLM V1, memory that is left for the tap", f"{left:.0f} MiB")
    check_offline(gate, "vLLM V1, a planned cache", gate.home / "run")


def unrecordable(gate, tokenizer, runner, _count):
    """An engine that cannot be audited is told so, and answers all the same."""
    line = f"TPGATE_TAP=run vllm serve {SMOLLM2} --load-format dummy --enforce-eager"
    with serving(gate.home, runner, line) as server:
        assert "runs unrecorded" in (gate.home / "engine.log").read_text()
        assert len(server.send([engine.greedy([5, 6, 7])])[0]["tokens"]) == 4
        server.stop()
    row("vLLM V1, dummy weights", gate.judged("audit", "run").exits(1).cause["message"])


def crash(gate, _tokenizer, runner, _count):
    """A worker's journal is whole after a crash, as it is after a stop, but the audit fails."""
    line = f"TPGATE_TAP=run vllm serve {SMOLLM2} --tensor-parallel-size 3 --enforce-eager"
    with serving(gate.home, runner, line) as server:
        server.send([engine.greedy([5, 6, 7])])
        worker = re.search(r"Worker_TP1 pid=(\d+)", (gate.home / "engine.log").read_text())[1]
        os.kill(int(worker), signal.SIGSEGV)
        server.process.wait(120)
    row("vLLM V1, a crash", gate.judged("audit", "run").blames("roll_call", [1]).cause["message"])


ON_V1 = [crash, nodes, padded_drafts, connector, memory, unrecordable]
