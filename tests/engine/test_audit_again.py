"""`tpgate check` judges what an audit measured again, without the checkpoint."""

import json
import shutil

import pytest
import torch
from gate import TINY
from test_audit_causes import load, prompt, scale_input
from tpgate_tap import Tap


def audit_and_delete_the_checkpoint(gate, factor):
    shutil.copytree(TINY, copy := gate.fresh())
    scale_input((model := load(copy)).model.layers[1].mlp.down_proj, factor)
    with Tap(model, gate.home / "recording"):
        model.generate(prompt(40), max_new_tokens=4, do_sample=True)
    done = gate.judged("audit", "recording")
    shutil.rmtree(copy)
    return done


@pytest.mark.parametrize(("factor", "code"), [(1.0, 0), (1.05, 1), (float("inf"), 1)])
def test_the_verdict_is_the_audits_own(gate, monkeypatch, factor, code):
    if factor == float("inf"):
        # PyTorch's sampler refuses logits that are not finite.
        monkeypatch.setattr(torch, "multinomial", lambda *_, **__: torch.tensor([[5]]))
    done = audit_and_delete_the_checkpoint(gate, factor).exits(code)
    assert gate.judged("check", done.folder).exits(code).verdict == done.verdict


def test_the_stored_measurements_decide_and_none_may_be_missing(gate):
    file = audit_and_delete_the_checkpoint(gate, 1.0).exits(0).folder / "measurements.json"
    whole = file.read_text()

    def edited(change):
        change((stored := json.loads(whole))["recordings"][0]["requests"][0]["measurements"])
        file.write_text(json.dumps(stored))
        return gate.judged("check", file.parent).exits(1)

    raised = edited(lambda measured: measured[2]["readings"][0].update(value=1.0))
    assert (raised.cause["layer"], raised.cause["op"]) == (0, "mlp")
    edited(lambda measured: measured.pop(2)).blames("roll_call", [0])


def test_another_recording_in_its_place_is_refused(gate):
    done = audit_and_delete_the_checkpoint(gate, 1.0)
    shutil.rmtree(gate.home / "recording")
    gate("check", done.folder).refuses("cannot read the recording")
    audit_and_delete_the_checkpoint(gate, 1.05)
    gate("check", done.folder).refuses("has changed", "audit it again")
