"""Experts and 16-bit sums on the CUDA back end, with doubles in place of NVIDIA's libraries."""

import pytest
from test_cuda_runs import case, logits

EP = "--expert-parallel"


@pytest.mark.parametrize(("model", "flags"), [("shared", []), ("granite", [EP])])
def test_a_cpu_reference_accepts_the_experts_and_the_logits_are_the_cpus(
    gate, host, models, model, flags
):
    flags = [*flags, "--precision", "fp32", "--chunk", 7, "--save-logits"]
    on_gpu = gate.judged(*case(models, model), *flags, "--reference", "cpu", ranks=4, env=host())
    ours, wanted = logits(on_gpu), logits(gate.judged(*case(models, model, backend="cpu"), *flags))
    assert (ours - wanted).norm() < 1e-5 * wanted.norm()
    assert all(bool(calls) == (EP in flags) for calls in host.calls("send"))


def test_exact_logits_do_not_depend_on_how_the_experts_are_sharded(gate, host, models):
    def digest(world, *flags):
        done = gate.judged(
            *case(models, "shared"), "--exact", *flags, ranks=world, env=host(checked=0)
        )
        return done.exits(0).case["logits_digest"]

    assert digest(2) == digest(3, EP, "--chunk", 5)
    assert any(call.endswith("i64") for call in host.calls("send")[0])


@pytest.mark.parametrize(("precision", "name"), [("bf16", " bf16"), ("fp16", " f16")])
def test_partials_are_summed_by_nccl_in_16_bits(gate, host, models, precision, name):
    flags = ["--precision", precision, "--reduce-precision", precision, "--reference", "cpu"]
    gate.judged(*case(models, "shared"), *flags, ranks=3, env=host(checked=0)).exits(0)
    # Nine are the link check's, and there are four blocks in each of three steps.
    assert [sum(it.endswith(name) for it in calls) for calls in host.calls("all-reduce")] == [
        21
    ] * 3


@pytest.mark.parametrize(("call", "words"), [(5, "link check"), (12, "layer 1 moe")])
def test_one_wrong_bit_from_nccls_receive_is_named(gate, host, models, call, words):
    args = [*case(models, "granite"), EP]
    faulty = (["-x", f"DOUBLE_RECEIVE_CORRUPT={call}"], args)
    done = gate.apart(([], args), faulty, ([], args), env=host(checked=0)).blames("collective", [1])
    assert "all-to-all" in done.cause["message"] and words in done.cause["message"]
