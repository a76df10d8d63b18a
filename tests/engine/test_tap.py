"""The PyTorch tap, on transformers and on a small decoder, judged by `tpgate diff`."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from gate import ROOT, Gate

sys.path.insert(0, str(ROOT / "tap"))
from tpgate_tap import Tap

PROMPT = "What is the capital of France? Answer in one word."
SCRIPT = Path(__file__).with_name("tapped_transformers.py")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, smollm2):
    """Installs the tap with pip, taps transformers on one and three ranks, and runs tpgate too."""
    home = tmp_path_factory.mktemp("tapped")
    gate, source = Gate(home), home / "source"
    shutil.copytree(ROOT / "tap", source, ignore=shutil.ignore_patterns("build"))
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    gate.command([*pip, "--no-index", "--target", "site", source]).exits(0)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    for launcher in [[], [*torchrun, "--nproc-per-node=3"]]:
        words = [sys.executable, *launcher, SCRIPT, smollm2, home]
        gate.command(words, env={"PYTHONPATH": str(home / "site")}).exits(0)
    for precision, ranks in [("fp32", 3), ("bf16", 4)]:
        case = ["--chat", "--prompt", PROMPT, "--max-new-tokens", 4, "--chunk", 16]
        run = gate.judged("run", "--model", smollm2, "--precision", precision, *case, ranks=ranks)
        run.exits(0).folder.rename(home / f"{precision}-tpgate")
    return home


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("pair", [("1", "3"), ("chunked", "3"), ("tpgate", "3"), ("1", "tpgate")])
def test_clean_runs_agree_whatever_the_engine_world_and_chunks(gate, runs, precision, pair):
    done = gate.judged("diff", *(runs / f"{precision}-{name}" for name in pair)).exits(0)
    assert "62 sites agree on 45 " in done.stdout
    assert "output" in done.case["checks_run"]


def test_runs_in_different_precisions_agree_within_the_coarser(gate, runs):
    gate("diff", runs / "fp32-tpgate", runs / "bf16-3").exits(0)
    gate("diff", runs / "fp32-tpgate", runs / "bf16-3", "--precision", "fp32").exits(1)


@pytest.mark.parametrize("good", ["fp32-1", "fp32-3", "fp32-tpgate", "bf16-1", "bf16-3"])
@pytest.mark.parametrize(("op", "rank", "layer"), [("mlp", 1, 14), ("attention", 2, 7)])
def test_a_spoiled_shard_is_named_although_the_text_is_the_same(gate, runs, good, op, rank, layer):
    spoiled = runs / f"{good[:4]}-{op}"
    assert (spoiled / "text.txt").read_text() == (runs / f"{good[:4]}-1/text.txt").read_text()
    gate.judged("diff", runs / good, spoiled).blames("parity", [rank], layer=layer, op=op)


def test_the_partial_is_caught_before_the_all_reduce(runs):
    assert '"partial"' in (runs / "fp32-3/rank-1.jsonl").read_text()


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.feed_forward = torch.nn.Sequential(torch.nn.Linear(24, 48), torch.nn.Linear(48, 24))

    def forward(self, x):
        return x + self.feed_forward(x)


class Homemade(torch.nn.Module):
    """A decoder whose module names are not transformers' and which takes no position ids."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens = torch.nn.Embedding(50, 24)
        self.layers = torch.nn.Sequential(Layer(), Layer())

    def forward(self, ids):
        return self.layers(self.tokens(ids))


NAMES = {"tokens": "embed_tokens", "feed_forward": "mlp"}
IDS = torch.arange(20)


def tapped(folder, model, *chunks, **how):
    with Tap(model, folder, names=NAMES, **how):
        return [model(chunk) for chunk in chunks]


def test_any_decoder_can_be_tapped_and_is_not_changed_by_it(gate, tmp_path):
    model = Homemade()
    assert torch.equal(tapped(tmp_path / "whole", model, IDS)[0], model(IDS))
    tapped(tmp_path / "chunked", model, *IDS.split(7), tokens=10)
    assert "on 10 of 20 tokens" in gate("diff", "whole", "chunked").exits(0).stdout
    tapped(tmp_path / "replayed", model, IDS[:10], IDS[:10])
    gate.judged("diff", "whole", "replayed").blames("prompt", [], token_index=10)
    model.layers[1].feed_forward[1].bias.data[3] += 0.1
    tapped(tmp_path / "spoiled", model, IDS)
    gate.judged("diff", "whole", "spoiled").blames("parity", [], layer=1, op="mlp")


def test_a_tap_that_saw_nothing_or_a_crash_is_no_pass(gate, tmp_path):
    model = Homemade()
    tapped(tmp_path / "good", model, IDS)
    tapped(tmp_path / "idle", model)
    gate("diff", "good", "idle").refuses("idle", "nothing to compare")
    gate("check", "good").refuses("tpgate diff")
    with pytest.raises(IndexError):
        tapped(tmp_path / "crashed", model, IDS, torch.tensor([99]))
    gate.judged("diff", "good", "crashed").blames("runtime", [0])
    tapped(tmp_path / "half", model, IDS, rank=0, world=2)
    gate.judged("diff", "good", "half").blames("roll_call", [1])


def test_the_tap_refuses_what_it_cannot_follow(tmp_path):
    with pytest.raises(ValueError, match="map its names"):
        Tap(Homemade(), tmp_path / "unnamed")
    with pytest.raises(ValueError, match="one sequence"):
        tapped(tmp_path / "batch", Homemade(), IDS.reshape(2, 10))
    with pytest.raises(FileExistsError, match="never overwritten"):
        tapped(tmp_path / "batch", Homemade(), IDS)
