"""Families and quantised formats on the CUDA back end, with doubles for NVIDIA's libraries."""

import made
import made_families
import made_moe
import pytest
import written

MAKERS = [made.granite, made.qwen2_5_vl, made.qwen3_vl]
MAKERS += [made_moe.qwen3_next, made_moe.qwen3_vl_moe_transposed, *made_families.USUAL]
WORLDS = [3, *(pytest.param(it, marks=pytest.mark.long) for it in (1, 2, 4))]


@pytest.mark.parametrize("world", WORLDS)
def test_fp32_logits_are_within_1e_4_of_transformers(gate, host, world):
    (home := gate.home / "manifests").mkdir()
    written.write_manifests(home, golden=False)
    for maker in MAKERS:
        maker(model := gate.home / maker.__name__)
        case = dict(prompt="Hi there, beyond the window", max_new_tokens=2)
        made.manifest(home, model.name, model, case, golden=False, precision="fp32")
    flags = ["--backend", "cuda", "--reference", "cpu", "--save-logits"]
    done = gate.judged("run", home, *flags, ranks=world, env=host(checked=0)).exits(0)
    errors = written.errors(done)
    for name in (it.__name__ for it in MAKERS):
        wanted = made.theirs(gate.home / name, made.case_of(done, name))
        errors[name] = made.distance(made.saved(done, name), wanted)
    print(errors)
    assert all(it <= 1e-4 for it in errors.values()), errors
