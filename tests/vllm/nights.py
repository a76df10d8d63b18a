"""The parts of `scripts/audit-matrix` in which a night or a fleet starts vLLM."""

import json
import shlex
import subprocess
import sys
import tarfile
import time

import compiled
import engine
import namespaces
from gate import LAUNCH, SMOLLM2, TPGATE
from probing import checkpoint
from rows import row
from test_served import marked, wait_until

SERVE = (
    f"vllm serve {SMOLLM2} --host 127.0.0.1 --port {{port}}"
    " --worker-extension-cls worker_faults.Faults"
    " --max-model-len 4096 --max-num-batched-tokens 512 --block-size 32"
    """ --compilation-config '{"custom_ops": ["none"]}'"""
)


def launcher(command, *flags, fault=None, how="1"):
    words = [LAUNCH, "nightly", "--serve", command, "--model", SMOLLM2, *flags]
    env = compiled.compiling(how) | ({"INJECT": json.dumps(fault)} if fault else {})
    return engine.in_environment(words, "V1", **env)


def night(gate, *words, **how):
    began, own = time.monotonic(), launcher(*words, **how)
    earlier = set(gate.home.glob("nights/*"))
    done = gate.command(own["args"], env=own["env"], timeout=3000)
    done.folder = max(set(gate.home.glob("nights/*")) - earlier or earlier)
    print(
        done.stdout.partition("night on server")[2], f"{time.monotonic() - began:.0f} s", flush=True
    )
    assert marked(str(gate.home / "nights")) == []
    return done


def hand_over(gate, run):
    pack, folder = gate.fresh(), gate.fresh()
    print(gate("pack", run, "--to", pack).exits(0).stdout)
    share = pack.stat().st_size / (checkpoint() / "model.safetensors").stat().st_size
    with tarfile.open(pack) as tar:
        tar.extractall(folder, filter="data")
    nowhere = ["unshare", "-rn", "env", "HF_HOME=nowhere", "HF_HUB_CACHE=nowhere"]
    for words in (
        [TPGATE, "replay", pack, "--rank", 1],
        [sys.executable, "-I", folder / "replay.py"],
    ):
        print(gate.command([*nowhere, *words]).exits(1).stdout)
    assert share < 0.1
    row("a pack", run.name, f"{share:.1%} of the checkpoint")


def nights(gate, _tokenizer, _setting, _count):
    command = f"{SERVE} --tensor-parallel-size 3"
    assert "the probe and the audit" in night(gate, command).exits(0).stdout
    done = night(gate, command, fault=["weight", 1, [14, "mlp"], 0.01])
    done.blames("parity", [1], layer=14, op="mlp")
    assert "audit server-1: new failure" in done.stdout and "in eager mode too" in done.stdout
    for attempt in (1, 2):
        hand_over(gate, done.folder / f"server-1.{attempt}")


def changes(gate, _tokenizer, _setting, _count):
    """On one eager rank. A template that the probe fails, a flag that it passes, and SIGKILL."""
    command, few = f"{SERVE} --enforce-eager", ["--tokens", 1000]
    night(gate, command, *few).exits(0)
    (gate.home / "t.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    other = ["--serve", f"{command} --chat-template t.jinja"]
    done = night(gate, f"{command} --max-num-seqs 8", *other, *few).exits(1)
    assert "`max_num_seqs` is 8 and was" in done.stdout and "it is NOT safe" in done.stdout
    assert "`chat template` is another" in done.stdout

    with subprocess.Popen(
        **launcher(f"{command} --tensor-parallel-size 3"), cwd=gate.home
    ) as killed:
        wait_until(lambda: len(list(gate.home.glob("nights/*/*/recording/rank-2.jsonl"))), 600)
        time.sleep(20)
        count = len(marked(str(gate.home / "nights")))
        killed.kill()
    wait_until(lambda: marked(str(gate.home / "nights")) == [], 10)
    row("SIGKILL", f"none of {count} processes is left")


def only_compiled(gate, _tokenizer, _setting, _count):
    fault = {"fault": ["compiled", 0, [14, "mlp"], 0.05], "how": "with factors"}
    done = night(gate, SERVE, "--tokens", 1000, **fault).blames("parity", [0], layer=14, op="mlp")
    assert "it needs the compiled code" in done.stdout


def fleet(gate, _tokenizer, _setting, _count):
    """The hosts are network namespaces, and h2's engine is 1% wrong."""
    fault = shlex.quote(json.dumps(["weight", 0, [14, "mlp"], 0.01]))
    command = f'[ "$(hostname)" != h2 ] || export INJECT={fault}; {SERVE} --enforce-eager'
    words = [LAUNCH, "fleet", "--serve", command, "--model", SMOLLM2, "--tokens", 1000]
    (folder := gate.home / "hosts").mkdir()
    with namespaces.hosts(folder, 2) as hosts:
        words = [*hosts.enter, *words, "--hosts", "h1,h2", "--out", "fleet"]
        how = engine.in_environment(words, "V1", HF_HUB_OFFLINE="1")
        done = gate.command(how["args"], env=how["env"], folder=gate.home / "fleet", timeout=3000)
    print(done.stdout)
    verdict = done.blames("parity", [0], layer=14, op="mlp").verdict
    assert ([it["host"] for it in verdict["suspects"]], verdict["cleared"]) == (["h2"], ["h1"])
    assert marked(str(gate.home / "fleet")) == []


PARTS = {"fleet": (fleet, None), "nights": (nights, None), "nights-changes": (changes, None)}
PARTS |= {"nights-compiled": (only_compiled, None)}
