"""Where a probe's reference comes from: several MPI ranks, or transformers for another family."""

import json
import shutil
import sys

import pytest
from proxy import proxy
from safetensors.torch import load_file, save_file

PYTHON = {"PYTHON": sys.executable}
OWN_CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()
print("a line that must not be taken for a reply")
class Config(transformers.LlamaConfig):
    model_type = "own"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


@pytest.fixture
def other(gate, model):
    """The served model under the name of a family that computes the same, with these settings."""

    def other(url, *flags, env=PYTHON, **settings):
        config = json.loads((model / "config.json").read_text())
        config |= {"model_type": "smollm3", "no_rope_layers": [1, 1, 1]} | settings
        (gate.home / "other/config.json").write_text(json.dumps(config))
        words = ["probe", url, "--model", "other", "--tokens", 1000, "--seed", 1, *flags]
        return gate.judged(*words, env=env | {"HF_MODULES_CACHE": str(gate.home / "modules")})

    shutil.copytree(model, gate.home / "other")
    return other


def test_another_family_is_judged_by_transformers_and_no_layer_is_named(gate, other, llama):
    done = other(llama, "--world", 1).exits(0)
    assert "cannot name a layer" in done.stdout
    assert gate("check", done.folder).exits(0).stdout == done.stdout

    tensors = load_file(path := gate.home / "other/model.safetensors")
    save_file(
        {k: it * (1.05 if ".1." in k and it.dim() == 2 else 1) for k, it in tensors.items()}, path
    )
    cause = other(llama).blames("parity", []).cause
    assert cause["layer"] is None and cause["token_index"] is not None


def test_a_checkpoints_own_code_runs_only_if_that_is_asked(gate, other, llama):
    marker = gate.home / "ran"
    (gate.home / "other/own.py").write_text(OWN_CODE.format(marker=str(marker)))
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    other(llama, model_type="own", auto_map=names).refuses("--trust-remote-code")
    assert not marker.exists()
    other(llama, "--trust-remote-code", model_type="own", auto_map=names).exits(0)
    assert marker.exists()


def test_what_transformers_cannot_judge_is_refused(other, llama):
    other(llama, env={"PYTHON": "absent"}).refuses("smollm3", "PYTHON")
    other(llama, "--kv-cache-dtype", "fp8").refuses("cannot quantise")


def test_several_ranks_give_the_verdict_of_one_process(gate, model, llama):
    replies = {}

    def as_before(call):
        key = json.dumps([call.path, call.body | {"cache_salt": None}])
        return replies.get(key) or replies.setdefault(key, call.forward())

    with proxy(llama, as_before) as url:
        words = ["probe", url, "--model", model, "--seed", 1, "--tokens", 1000, "--world", 2]
        alone, several = (
            gate.judged(*words, ranks=it, env={"XDG_CACHE_HOME": str(gate.fresh())}).exits(0)
            for it in (None, 3)
        )
    assert "would have caught" in alone.stdout
    assert several.stdout == alone.stdout and several.verdict == alone.verdict
