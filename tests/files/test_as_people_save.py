"""A file gives the same result however it was saved."""

import json
import shutil

import pytest
import spoil

SAVERS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: (
        f"\n\n{text}\n\n" if text.startswith(('{"', "{\n")) else text
    ).encode(),
}
CASE = {"prompt": "Größe\n東京", "use_chat_template": True}


def outcome(done):
    keys = ["verdict", "precision", "prompt_token_ids", "logits_digest", "checks_run"]
    return [{key: case[key] for key in keys} for case in done.verdict["cases"]]


@pytest.mark.parametrize("saver", SAVERS)
def test_every_text_file_may_be_saved_another_way(gate, model, saver):
    home = model.parent
    path = spoil.manifest(home, model, case=CASE)
    first = gate.judged("run", path).exits(0).case

    # The run passes only with the threshold, and has a prompt oracle only with the golden.
    near = {"expected_continuation_text": first["text"] * 2, **CASE}
    spoil.manifest(home, model, case=near)
    gate.judged("run", path).blames("output", [])
    overrides = {"contract_ned_threshold": 0.6, "another_engines_key": 1}
    spoil.write(home / "thresholds" / "case.json", {"threshold_overrides": overrides})
    golden = dict(schema=1, made_by="", precision="fp32", steps=[], text="", digests={})
    golden.update(prompt_token_ids=first["prompt_token_ids"])
    spoil.write(home / "goldens" / "case.json", golden)
    clean = gate.judged("run", path, "--tier", "nightly").exits(0)

    path.write_text(json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False))
    for file in [path, *home.glob("*s/case.json"), *model.glob("*.json"), *model.glob("*.jinja")]:
        file.write_bytes(SAVERS[saver](file.read_text()))
    assert outcome(gate.judged("run", path, "--tier", "nightly").exits(0)) == outcome(clean)


def test_a_precision_may_be_spelt_the_usual_ways(gate, model):
    meant = {"BF16": "bf16", "bfloat16": "bf16", "Half": "fp16", "torch.float32": "fp32"}
    for spelling in meant:
        spoil.manifest(model.parent / "all", model, spelling, precision=spelling)
    cases = gate.judged("run", "all").exits(0).verdict["cases"]
    assert {case["name"]: case["precision"] for case in cases} == meant


def test_a_folder_of_links_with_spaces_in_its_path_is_the_same_checkpoint(gate, model):
    linked = model.parent / "a cache" / "snapshots" / "one two"
    linked.mkdir(parents=True)
    for file in model.iterdir():
        (linked / file.name).symlink_to(f"../../../{model.name}/{file.name}")
    runs = [gate.judged("run", "--model", at, "--prompt", "Hi").exits(0) for at in [model, linked]]
    assert outcome(runs[0]) == outcome(runs[1])


def test_a_model_and_its_thresholds_are_found_from_the_manifest(gate, model):
    home = model.parent / "family" / "manifests"
    spoil.manifest(home, "../weights", bundle="x.bundle", trust_remote_code=False)
    shutil.move(model, home.parent / "weights")
    spoil.write(home.parent / "thresholds" / "case.json", {"threshold_overrides": {"theirs": 1}})
    notes = " ".join(gate.judged("run", home).exits(0).verdict["notes"])
    assert all(key in notes for key in ["bundle", "trust_remote_code", "theirs"])


def test_bytes_that_are_not_text_are_refused_with_their_place(gate, tmp_path):
    (tmp_path / "case.json").write_bytes('{\n  "name": "Größe"}'.encode("latin-1"))
    gate("coverage", ".").refuses("case.json", "line 2 column 14", "UTF-8")
