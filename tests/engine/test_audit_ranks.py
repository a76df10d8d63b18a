"""An audit on several ranks gives the verdict of one process, and so does a shared prefix."""

import copy
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import made
import made_moe
import pytest
import torch
import transformers
import transformers_traffic
from gate import MPIRUN, TPGATE, Done
from safetensors.torch import load_file, save_file
from test_audit_cache import IDS, load
from tpgate_tap import Tap, step
from traffic import varied

KINDS = pytest.mark.parametrize("cache_only", [False, True], ids=["eager", "cache"])


def dense(folder):
    made.create(folder, made.dense("llama", 4, 2, num_hidden_layers=4))


def record(gate, model, cache_only):
    requests = varied(transformers.AutoTokenizer.from_pretrained(gate.home / "model"), 8, 0, 6)
    with Tap(model, folder := gate.fresh(), cache_only=cache_only), torch.no_grad():
        transformers_traffic.generate(model, requests[:4])
        transformers_traffic.reusing_a_prefix(model, requests[4:])
    return folder


@KINDS
@pytest.mark.parametrize("maker", [dense, made_moe.qwen3_next])
def test_any_number_of_ranks_measures_what_one_process_does(gate, maker, cache_only):
    maker(gate.home / "model")
    model = load(gate.home / "model")
    for code in (0, 1):
        folder = record(gate, model, cache_only)
        alone = gate.judged("audit", folder, "--show-text").exits(code)
        several = gate.judged("audit", folder, "--show-text", ranks=3 - code).exits(code)
        assert several.stdout == alone.stdout and several.verdict == alone.verdict
        stored = [(it.folder / "measurements.json").read_text() for it in (alone, several)]
        assert stored[0] == stored[1]
        # Both the first rank of an eager audit and the last then have a fault among their sites.
        for layer in (0, -1):
            for tensor in model.model.layers[layer].mlp.parameters():
                tensor.data *= 1.05
    assert several.cause["layer"] == 0


def test_each_rank_reads_only_the_weights_of_its_own_sites(gate):
    dense(gate.home / "model")
    folder = record(gate, load(gate.home / "model"), False)
    for layer in (0, 3):
        wrong = shutil.copytree(gate.home / "model", gate.home / f"wrong-{layer}/model")
        tensors = load_file(wrong / "model.safetensors")
        tensors[f"model.layers.{layer}.mlp.up_proj.weight"] *= 2
        save_file(tensors, wrong / "model.safetensors")

    def audit(*layers):
        words = ["audit", folder, "--model", "model"]
        return gate.apart(*((["--wdir", gate.home / f"wrong-{it}"], words) for it in layers))

    audit(3, 0).exits(0)
    audit(3, 3).refuses("rank 1", "layers.3.mlp.up_proj")
    gate.apart(([], ["audit", folder]), ([], ["audit", "other"])).refuses(
        "ranks 0 and 1", "arguments"
    )


def pid_of_rank(launcher, rank):
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    wanted = f"OMPI_COMM_WORLD_RANK={rank}".encode()
    return next(int(it) for it in children if wanted in Path(f"/proc/{it}/environ").read_bytes())


@pytest.mark.parametrize(
    "sent", [signal.SIGTERM, signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)]
)
def test_ranks_follow_a_live_recording_and_a_lost_one_fails_the_roll_call(gate, model, sent):
    folder, out, log = gate.fresh(), gate.fresh(), gate.home / "log"
    words = map(str, [*MPIRUN, "-n", 3, TPGATE, "audit", folder, "--follow", "--out", out])
    with log.open("w") as file:
        job = subprocess.Popen(list(words), stdout=file, stderr=file)
    try:
        with Tap(model, folder):
            deadline = time.monotonic() + 60
            while log.read_text().count("PASS") < 3:
                assert job.poll() is None and time.monotonic() < deadline, log.read_text()
                model.generate(IDS[:, :20], max_new_tokens=3)
                time.sleep(0.05)
        os.kill(pid_of_rank(job, 0 if sent == signal.SIGTERM else 2), sent)
        done = Done(min(job.wait(90), 1), log.read_text(), "", out)
    finally:
        job.terminate()
    if sent == signal.SIGTERM:
        assert done.exits(0).verdict["coverage"]["audited"] >= 3
    else:
        assert done.blames("roll_call", [2]).verdict["missing_ranks"] == [2]


def test_a_followed_recording_that_never_gets_its_seal_fails(gate, model):
    with Tap(model, folder := gate.fresh()):
        model.generate(IDS[:, :20], max_new_tokens=3)
        done = gate.command(
            ["timeout", "--preserve-status", 2, TPGATE, "audit", folder, "--follow"]
        )
    assert "no seal" in done.exits(1).stdout


@KINDS
@pytest.mark.parametrize("maker", [dense, made_moe.qwen3_next])
def test_of_short_requests_in_one_batch_only_the_wrong_one_fails(gate, maker, cache_only):
    maker(gate.home / "model")
    model = load(gate.home / "model")
    requests = [IDS[:, 20 * at :][:, : 9 + at] for at in range(5)]
    with Tap(model, folder := gate.fresh(), cache_only=cache_only), torch.no_grad():
        for index, ids in enumerate(requests):
            for tensor in model.model.layers[1].mlp.parameters():
                tensor.data *= {3: 2, 4: 0.5}.get(index, 1)
            model(ids)
    done = gate.judged("audit", folder).exits(1)
    assert [it["verdict"] == "pass" for it in done.verdict["cases"]] == [1, 1, 1, 0, 1]


@KINDS
def test_a_request_that_lacks_a_layer_fails_alone_in_its_batch(gate, monkeypatch, cache_only):
    dense(gate.home / "model")
    model = load(gate.home / "model")
    add_rows = step.Step.add_rows

    def without_a_layer(self, path, *more, **named):
        if "layers.2." not in path:
            add_rows(self, path, *more, **named)

    with Tap(model, folder := gate.fresh(), cache_only=cache_only), torch.no_grad():
        for index in range(3):
            monkeypatch.setattr(step.Step, "add_rows", without_a_layer if index == 1 else add_rows)
            model(IDS[:, 20 * index :][:, :9])
    cases = gate.judged("audit", folder).exits(1).verdict["cases"]
    assert sorted(it["name"] for it in cases if it["verdict"] == "pass") == ["prompt", "prompt-3"]


def test_a_recurrent_model_computes_a_shared_prefix_once_and_judges_each_tail(gate):
    made.qwen3_5_text(gate.home / "model")
    model = load(gate.home / "model")
    cache = transformers.DynamicCache(config=model.config)
    with Tap(model, folder := gate.fresh(), cache_only=True), torch.no_grad():
        model(IDS[:, :150], cache=cache)
        for index in range(4):
            own = copy.deepcopy(cache)
            if index == 2:
                own.layers[0].recurrent_states[0].zero_()
            model(IDS[:, 150 + index :][:, :1], cache=own)
    done = gate.judged("audit", folder, env={"RUST_LOG": "tpgate_checker=debug"}).exits(1)
    assert [it["verdict"] == "pass" for it in done.verdict["cases"]] == [1, 1, 1, 0, 1]
    assert done.stderr.count("a prefix tokens=150 seeds=0..1") == 1


@KINDS
def test_a_request_behind_a_shared_prefix_is_judged_on_its_own_rows(gate, model, cache_only):
    """The third has some of the second's tokens in its prefix, and the fourth has wrong values."""
    ids, cache = torch.cat([IDS, IDS.flip(1)], 1), transformers.DynamicCache(config=model.config)
    with Tap(model, folder := gate.fresh(), cache_only=cache_only), torch.no_grad():
        model(ids[:, :300], cache=cache)
        for index, kept in enumerate([290, 295, 270, 280]):
            cache.crop(kept - cache.get_seq_length())
            right = cache.layers[1].values.clone()
            cache.layers[1].values[:, :, :kept] *= 1 + (index == 2)
            model(ids[:, 7 * index :][:, :12], cache=cache)
            cache.layers[1].values[:, :, :kept] = right
    verdict = gate.judged("audit", folder).exits(1).verdict
    assert [it["verdict"] for it in verdict["cases"]][:4] == ["pass", "pass", "pass", "fail"]
