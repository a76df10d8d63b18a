"""`tpgate pack`, and replay from its file alone."""

import io
import json
import shutil
import tarfile

import made
import made_quantized
import pytest
from gate import SMOLLM2, Gate

FAULTS = [
    "scale:rank=2,layer=1,by=1.05",
    "zero_kv:rank=2",
    "vocab_edge:rank=2",
    "drop:rank=2,op=embed",
    "wrong_element:rank=2",
    "flip_bit:rank=2,layer=1",
    "zero_row:rank=2,op=embed",
]


def failed(gate, *flags):
    return gate.judged("--prompt", "Hello there", "--max-new-tokens", 2, *flags, ranks=4).exits(1)


def assert_replays_alike(gate, done, model=None):
    """It deletes the run folder and, if it is given, the checkpoint."""
    rank = done.verdict["blamed_ranks"][0]
    wanted = gate("replay", done.folder, "--rank", rank).exits(1).stdout
    said = gate("pack", done.folder, "--to", pack := gate.fresh()).exits(0).stdout
    assert "prompts" in said and f"--rank {rank}" in said and "first difference" in wanted
    for folder in filter(None, [done.folder, model]):
        shutil.rmtree(folder)
    nowhere = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(gate.fresh())}
    assert gate("replay", pack, "--rank", rank, env=nowhere).exits(1).stdout == wanted
    return pack


@pytest.mark.parametrize("fault", FAULTS)
def test_a_pack_replays_to_the_same_element_without_the_checkpoint(gate, small_model, fault):
    model = shutil.copytree(small_model, gate.home / "model")
    assert_replays_alike(gate, failed(gate, "--model", model, "--inject", fault), model)


def test_experts_replay_from_a_pack(gate):
    flags = ["--case", "experts", "--expert-parallel", "--inject", "scale_expert:rank=1"]
    assert_replays_alike(gate, gate.judged(*flags, ranks=3).exits(1))


def test_quantised_weights_replay_from_a_pack(gate):
    made.create(model := gate.home / "model", made.dense("qwen3", 4, 2, intermediate_size=64))
    made_quantized.gptq(model, desc_act=True)
    assert_replays_alike(gate, failed(gate, "--model", model, "--inject", FAULTS[0]), model)


@pytest.mark.long
@pytest.mark.parametrize("site", ["layer=14,op=mlp", "op=logits"])
def test_a_failure_on_smollm2_is_under_a_tenth_of_its_size(gate, smollm2, site):
    done = failed(gate, "--model", SMOLLM2, "--inject", f"scale:rank=1,{site},by=1.05")
    pack = assert_replays_alike(gate, done)
    assert pack.stat().st_size < (smollm2 / "model.safetensors").stat().st_size / 10
    if site == "op=logits":
        gate("replay", pack, "--rank", 0).refuses(pack.name, "lacks these weights", "--model")


def test_a_failure_without_tensors_packs_and_asks_for_the_checkpoint(gate, small_model):
    done = failed(gate, "--model", small_model, "--inject", "wrong_prompt:rank=1")
    assert "no weights" in gate("pack", done.folder, "--to", "p").exits(0).stdout
    gate("replay", "p", "--rank", 1).refuses("p: ", "--model")
    assert "in the data" in gate("replay", "p", "--rank", 1, "--model", small_model).exits(1).stdout
    gate("pack", done.folder, "--to", "p").refuses("p: ", "never overwritten")
    gate("pack", gate.judged("--case", "chat").folder, "--to", "q").refuses("no finding")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("pack"))
    gate("pack", failed(gate, "--inject", FAULTS[0]).folder, "--to", "whole").exits(0)
    return (gate.home / "whole").read_bytes()


def assert_refused(gate, data, *words):
    (gate.home / "bad.pack").write_bytes(data)
    (temporary := gate.fresh()).mkdir()
    done = gate("replay", "bad.pack", "--rank", 2, env={"TMPDIR": str(temporary)})
    done.refuses("bad.pack", *words)
    assert list(temporary.iterdir()) == []


def test_a_cut_or_altered_pack_is_refused(gate, whole):
    for at in [0, 20, len(whole) // 3, len(whole) // 2, len(whole) - 12, len(whole) - 1]:
        assert_refused(gate, whole[:at])
        assert_refused(gate, whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
    assert_refused(gate, whole + b"more")


def repacked(whole, change, link=None):
    with tarfile.open(fileobj=io.BytesIO(whole)) as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    listed = json.loads(files["pack.json"])
    change(files, listed)
    files["pack.json"] = json.dumps(listed).encode()
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w:gz", format=tarfile.GNU_FORMAT) as tar:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            if name == link:
                member.type, member.linkname, member.size = tarfile.SYMTYPE, "..", 0
            tar.addfile(member, io.BytesIO(data))
    return out.getvalue()


def test_a_file_that_is_changed_absent_or_too_large_is_named(gate, whole):
    def zeroed(files, _):
        files["weights.bin"] = bytes(len(files["weights.bin"]))

    def huge(_, listed):
        listed["files"]["weights.bin"]["bytes"] = 1 << 40

    (gate.home / "same").write_bytes(repacked(whole, lambda *_: None))
    assert "reproduces" in gate("replay", "same", "--rank", 2).exits(1).stdout
    assert_refused(gate, repacked(whole, zeroed), "weights.bin", "digest")
    assert_refused(gate, repacked(whole, lambda it, _: it.pop("rank-1.jsonl")), "rank-1.jsonl")
    assert_refused(gate, repacked(whole, huge), "limits")
    assert_refused(gate, repacked(whole, lambda _, it: it.update(schema=3)), "upgrade")


@pytest.mark.parametrize("is_listed", [False, True])
def test_unpacking_writes_nothing_outside_its_folder(gate, whole, is_listed):
    for name in ["../../outside", str(gate.home / "outside")]:

        def add(files, listed, name=name):
            files[name] = files["run.json"]
            listed["files"] |= {name: listed["files"]["run.json"]} if is_listed else {}

        assert_refused(gate, repacked(whole, add), "outside")
    assert_refused(gate, repacked(whole, lambda *_: None, link="run.json"), "not a regular file")
    assert not (gate.home / "outside").exists()


def test_a_full_temporary_folder_is_named_and_the_pack_is_not_blamed(gate, whole):
    (gate.home / "p").write_bytes(whole)
    (gate.home / "small").mkdir()
    replay = "trap '' XFSZ; ulimit -f 1; TMPDIR=$PWD/small tpgate replay p --rank 2"
    done = gate.shell(replay)
    done.refuses(gate.home / "small", "no room", "TMPDIR")
    assert "unaltered" not in done.stderr
