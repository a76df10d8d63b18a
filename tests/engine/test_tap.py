"""The PyTorch tap, on transformers and on a small decoder, judged by `tpgate diff`."""

import inspect
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from gate import MPIRUN, ROOT, Gate
from tpgate_tap import Tap
from tpgate_tap.job import launcher_id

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


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_same_recordings_are_audited_one_by_one(gate, runs, precision):
    for name in ("1", "chunked", "3"):
        done = gate.judged("audit", runs / f"{precision}-{name}").exits(0)
        assert ("collective" in done.case["checks_run"]) == (name == "3")
    for op, rank, layer in [("mlp", 1, 14), ("attention", 2, 7)]:
        gate.judged("audit", runs / f"{precision}-{op}").blames(
            "parity", [rank], layer=layer, op=op
        )


def test_the_partial_is_caught_before_the_all_reduce(runs):
    assert '"partial"' in (runs / "fp32-3/rank-1.jsonl").read_text()


def test_a_journal_from_an_earlier_tap_in_the_same_job_is_blamed(gate, runs, tmp_path):
    mixed = shutil.copytree(runs / "fp32-mlp", tmp_path / "mixed")
    for path in runs.glob("fp32-3/rank-1.*"):
        shutil.copy(path, mixed)
    done = gate.judged("diff", runs / "fp32-1", mixed).blames("roll_call", [1])
    assert "different numbers of taps" in done.stdout


def test_the_tap_under_test_is_this_checkouts():
    assert Path(inspect.getfile(Tap)).is_relative_to(ROOT / "tap")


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


class Generator(Homemade):
    """A decoder in bf16, with an LM head whose logits are all between 0.5 and 1.5."""

    def __init__(self):
        super().__init__()
        self.lm_head = torch.nn.Linear(24, 4096)
        self.lm_head.weight.data *= 0.1
        self.lm_head.bias.data.fill_(1.0)
        self.bfloat16()

    def forward(self, ids):
        return self.lm_head(super().forward(ids))


def generate(folder, count, logits):
    """Generates `count` tokens. `logits` sets the logits of ids 1 and 2 at some steps."""
    model, fed = Generator(), IDS
    model.lm_head.weight.data[1:3] = 0
    with Tap(model, folder, names=NAMES):
        for step in range(count):
            model.lm_head.bias.data[1:3] = torch.tensor(logits.get(step, (3.0, 2.0)))
            fed = model(fed)[-1:].argmax(1)


@pytest.mark.parametrize("step", [1, 3], ids=["in the middle", "last"])
def test_another_token_passes_only_at_a_measured_near_tie(gate, tmp_path, step):
    pairs = {"wide": (3.0, 2.5), "near": (3.0, 2.97)}
    for name, pair in pairs.items():
        generate(tmp_path / name, 4, {step: pair})
        generate(tmp_path / f"{name}-swapped", 4, {step: pair[::-1]})
    gate.judged("diff", "wide", "wide-swapped").blames("output", [], token_index=20 + step)
    done = gate.judged("diff", "near", "near-swapped").exits(0)
    assert "output" not in done.case["checks_run"]
    assert f"near tie at token {20 + step}, with a gap of 3.1e-2" in done.stdout


def test_a_continuation_that_is_cut_short_fails(gate, tmp_path):
    for name, count in [("whole", 4), ("again", 4), ("short", 3), ("first", 1)]:
        generate(tmp_path / name, count, {})
    assert "output" in gate.judged("diff", "whole", "again").exits(0).case["checks_run"]
    gate.judged("diff", "whole", "short").blames("output", [], token_index=22)
    gate.judged("diff", "first", "whole").blames("output", [], token_index=20)
    shutil.copytree(tmp_path / "whole", tmp_path / "copy")
    gate("diff", "whole", "copy").refuses("the same run")


def test_a_forward_pass_that_raised_fails_although_the_engine_caught_it(gate, tmp_path):
    model = Homemade()
    tapped(tmp_path / "good", model, IDS)
    with Tap(model, tmp_path / "caught", names=NAMES):
        model(IDS)
        with pytest.raises(IndexError):
            model(torch.tensor([99]))
    assert "IndexError" in gate.judged("diff", "good", "caught").blames("runtime", [0]).stdout


@pytest.mark.parametrize("told_by", ["run_id", "launcher", "clock"])
def test_a_journal_from_an_earlier_run_is_blamed(gate, tmp_path, monkeypatch, told_by):
    model = Homemade()
    tapped(tmp_path / "good", model, IDS)
    for number, name in enumerate(["earlier", "today"]):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", name if told_by == "launcher" else "none")
        now = number * (60.0 if told_by == "clock" else 0.1)
        monkeypatch.setattr("tpgate_tap.job.time", SimpleNamespace(time=lambda now=now: now))
        for rank in range(2):
            run_id = name if told_by == "run_id" else None
            tapped(tmp_path / name, model, IDS, rank=rank, world=2, run_id=run_id)
    gate("diff", "good", "today").exits(0)
    shutil.copy(tmp_path / "earlier/rank-1.jsonl", tmp_path / "today")
    gate.judged("diff", "good", "today").blames("roll_call", [1])


STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "2", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (STEP, "SLURM_JOB_ID=7 SLURM_STEP_ID=2"),
        (STEP | {"TORCHELASTIC_RUN_ID": "f3"}, "TORCHELASTIC_RUN_ID=f3"),
        (STEP | {"PMIX_NAMESPACE": "slurm.pmix.7.2"}, "PMIX_NAMESPACE=slurm.pmix.7.2"),
        (STEP | {"PMI_RANK": "1", "PMI_JOBID": "7.2"}, "PMI_JOBID=7.2"),
        (STEP | {"TORCHELASTIC_RUN_ID": "none"}, None),
        (STEP | {"PMI_RANK": "1", "PMI_SIZE": "4"}, None),
        (STEP | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"SLURM_JOB_ID": "7"}, None),
    ],
)
def test_the_id_comes_from_the_launcher_that_started_the_ranks(env, expected):
    assert launcher_id(env, 4) == expected


def test_open_mpi_gives_all_its_ranks_one_id(gate):
    script = "env | grep -E '^(OMPI_COMM_WORLD_|PMIX_NAMESPACE)' > $OMPI_COMM_WORLD_RANK"
    gate.command([*MPIRUN, "-n", 2, "sh", "-c", script]).exits(0)
    texts = [(gate.home / rank).read_text() for rank in "01"]
    ids = {launcher_id(dict(line.split("=", 1) for line in text.split()), 2) for text in texts}
    assert len(ids) == 1 and None not in ids


def test_the_tap_refuses_a_bad_argument_and_a_used_folder(tmp_path):
    with pytest.raises(ValueError, match="`run_id` must be"):
        tapped(tmp_path / "unnamed", Homemade(), IDS, run_id="")
    tapped(tmp_path / "batch", Homemade(), IDS.reshape(2, 10))
    with pytest.raises(FileExistsError, match="never overwritten"):
        tapped(tmp_path / "batch", Homemade(), IDS)
