"""`tpgate audit` on requests with a LoRA adapter. `scripts/audit-matrix` runs them on vLLM."""

import shutil

import adapters
import made
import pytest
from safetensors.torch import load_file, save_file
from test_audit_transformers import IDS
from test_pack_recording import assert_replays
from tpgate_tap import Tap
from tpgate_tap.request import Request
from xxhash import xxh3_64

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def adapter(gate, llama):
    return adapters.create(gate.home / "adapter", llama, size=0.1)


@pytest.fixture
def record(gate, model, adapter, monkeypatch):
    """The engine adds the adapter by hooks, and its journal names it as vLLM's does."""
    tensors, plain = load_file(adapter / WEIGHTS), Request.record

    def with_adapter(request):
        digest = xxh3_64(b"".join((adapter / it).read_bytes() for it in (CONFIG, WEIGHTS)))
        return plain(request) | {"adapter": {"path": str(adapter), "digest": digest.hexdigest()}}

    def record(without=None):
        for path, module in model.named_modules():
            if path.endswith("_proj") and path != without:
                a, b = (tensors[f"base_model.model.{path}.lora_{it}.weight"].float() for it in "AB")
                module.register_forward_hook(
                    lambda _, args, out, a=a, b=b: out + 1.5 * (args[0].float() @ a.T @ b.T).to(out)
                )
        monkeypatch.setattr(Request, "record", with_adapter)
        with Tap(model, gate.home / "run"):
            model(IDS)

    return record


def test_a_request_is_judged_only_with_the_files_that_the_engine_loaded(gate, adapter, record):
    record()
    gate.judged("audit", "run").exits(0)
    shutil.copytree(adapter, gate.home / "copy")
    made.edit_json(adapter / CONFIG, lambda it: it.update(lora_alpha=13))
    done = gate.judged("audit", "run").exits(1)
    assert "pass --adapter" in done.stdout and done.verdict["blamed_ranks"] == []
    gate.judged("audit", "run", "--adapter", "copy").exits(0)


def test_a_projection_that_lacks_its_adapter_is_named(gate, record):
    record(without="model.layers.1.mlp.down_proj")
    done = gate.judged("audit", "run").blames("parity", [0], layer=1, op="mlp")
    assert "uses the adapter" in done.cause["message"]
    assert_replays(gate, done)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("lm_head.lora_A.weight", "is not implemented"),
        ("model.layers.0.mlp.up_proj.lora_magnitude_vector", "is not implemented"),
        ("model.layers.0.mlp.up_proj.lora_B.weight", "has shape"),
    ],
)
def test_an_adapter_that_cannot_be_computed_is_no_pass(gate, adapter, record, name, words):
    extra = {f"base_model.model.{name}": IDS.float()}
    save_file(load_file(adapter / WEIGHTS) | extra, adapter / "new")
    (adapter / "new").replace(adapter / WEIGHTS)
    record()
    done = gate.judged("audit", "run").exits(1)
    assert name in done.stdout and words in done.stdout and done.verdict["blamed_ranks"] == []
