import sys

import pytest
from gate import ROOT

sys.path[:0] = [str(ROOT / "tap")]


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A small Llama with every bias, 9 heads and 3 KV heads."""
    import made

    folder = tmp_path_factory.mktemp("llama")
    options = {"hidden_size": 72, "attention_bias": True, "mlp_bias": True}
    made.create(folder, made.dense("llama", 9, 3, **options))
    return folder


@pytest.fixture
def model(llama):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(llama, dtype="bfloat16")


@pytest.fixture
def audit(gate, llama):
    """Records the hand-written engine into a new folder, and audits it."""
    import handwritten

    def record_and_audit(work=handwritten.answer, tap=None, **setup):
        folder = gate.fresh()
        handwritten.run(llama, folder, work, handwritten.Setup(**setup), **(tap or {}))
        done = gate.judged("audit", folder, "--model", llama, "--show-text")
        done.recording = folder
        return done

    return record_and_audit
