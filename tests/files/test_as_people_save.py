"""A run uses the files around a manifest, however they were saved.

The `data` tests of crates/manifest and crates/checkpoint try the other encodings and spellings.
"""

import json
import shutil

import spoil

# The case is a sampled one, because such a case's golden needs no logits.
CASE = {"prompt": "Größe\n東京", "use_chat_template": True, "do_sample": True, "top_k": 1}


def outcome(done):
    keys = ["verdict", "precision", "prompt_token_ids", "logits_digest", "checks_run"]
    return [{key: case[key] for key in keys} for case in done.verdict["cases"]]


def test_a_run_gives_the_same_result_when_every_text_file_is_utf_16(gate, model):
    home = model.parent
    path = spoil.manifest(home, model, case=CASE)
    first = gate.judged("run", path).exits(0).case

    # This expected text is too far off to pass unless the thresholds file is read, and the
    # nightly tier fails the case unless the golden is read.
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
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert outcome(gate.judged("run", path, "--tier", "nightly").exits(0)) == outcome(clean)


def test_each_case_runs_in_the_precision_of_its_manifest(gate, model):
    meant = {"Half": "fp16", "torch.float32": "fp32"}
    for spelling in meant:
        spoil.manifest(model.parent / "all", model, spelling, precision=spelling)
    cases = gate.judged("run", "all").exits(0).verdict["cases"]
    assert {case["name"]: case["precision"] for case in cases} == meant


def test_a_model_and_its_thresholds_are_found_from_the_manifest(gate, model):
    home = model.parent / "family" / "manifests"
    spoil.manifest(home, "../weights", bundle="x.bundle", trust_remote_code=False)
    shutil.move(model, home.parent / "weights")
    spoil.write(home.parent / "thresholds" / "case.json", {"threshold_overrides": {"theirs": 1}})
    notes = " ".join(gate.judged("run", home).exits(0).verdict["notes"])
    assert all(key in notes for key in ["bundle", "trust_remote_code", "theirs"])
