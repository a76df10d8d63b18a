"""`--exact`: the logits have the same digest however the model is split."""

import pytest


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        pytest.param("small_model", "bf16", marks=pytest.mark.long),
        pytest.param("small_model", "fp32", marks=pytest.mark.long),
        ("hybrid_model", "fp16"),
    ],
)
def test_logits_have_the_same_bits_at_every_world_and_chunk_size(gate, request, model, precision):
    flags = [
        "--model",
        request.getfixturevalue(model),
        "--precision",
        precision,
        "--case",
        "long-a",
    ]

    def digest(world, chunk, *more):
        done = gate.judged(*flags, "--chunk", chunk, *more, ranks=world).exits(0)
        return done.case["logits_digest"]

    splits = [(1, 64), (2, 1), (3, 7), (4, 64), (8, 64)]
    assert len({digest(world, chunk, "--exact") for world, chunk in splits}) == 1
    assert digest(1, 64) != digest(3, 64)


@pytest.mark.parametrize(
    ("model", "precision", "digest"),
    [
        (None, "fp32", "7090d283de0c96fa"),
        (None, "bf16", "6601867dc1fd15da"),
        (None, "fp16", "a8a8fee0e01be0e1"),
        ("hybrid_model", "bf16", "2f86bd1553df22a9"),
    ],
)
def test_the_digests_that_users_pin_are_those_that_were_released(
    gate, request, model, precision, digest
):
    flags = ["--model", request.getfixturevalue(model)] if model else []
    flags += ["--exact", "--backend", "cpu", "--precision", precision, "--case", "long-a"]
    assert gate.judged(*flags, ranks=2).exits(0).case["logits_digest"] == digest


@pytest.mark.parametrize("mode", [[], ["--exact"]], ids=str)
def test_one_ulp_in_a_partial_is_caught_and_replayed_where_bits_are_promised(gate, mode):
    flags = ["--case", "chat", "--inject", "ulp:rank=1,layer=2"]
    gate.judged(*flags, "--reference", "plain", ranks=3).exits(0)
    done = gate.judged(*flags, *mode, ranks=3).blames("parity", [1], layer=2, token_index=26)
    assert "token 26, element 42" in gate("replay", done.folder, "--rank", 1).exits(1).stdout


def test_overflow_is_an_error_and_never_a_wrap(gate):
    done = gate.judged("--case", "chat", "--exact", "--inject", "overflow:rank=2", ranks=3)
    assert "fixed point" in done.blames("runtime", [2]).cause["message"]
