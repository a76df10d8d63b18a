"""What makes the GPU path fast, and what keeps it from costing a wrong verdict."""

import json

import pytest

WRONG_MASK = {"replace": "i % 2 <= position + 8 * row", "with": "i % 2 <= position + 7 * row"}


@pytest.fixture
def case(models):
    return ["--model", models / "hybrid", "--prompt", "Hello there", "--max-new-tokens", 3]


def after_set_up(host, *kinds):
    return [
        calls[[call.split()[0] for call in calls].index("join") + 1 :]
        for calls in host.calls("join", *kinds)
    ]


@pytest.mark.parametrize(
    ("flags", "gpu", "kernel"),
    [
        (["--precision", "bf16"], {}, "attend_mma_bf16_128"),
        (["--precision", "fp16"], {}, "attend_mma_fp16_128"),
        (["--precision", "fp32"], {}, "attend_128"),
        (["--precision", "bf16", "--exact"], {}, "attend_128"),
        (["--precision", "fp16"], {"architecture": 75}, "attend_128"),
    ],
)
def test_attention_is_on_tensor_cores_only_in_16_bits(gate, host, case, flags, gpu, kernel):
    gate.judged(*case, *flags, "--reference", "cpu", env=host(checked=0, **gpu)).exits(0)
    assert set(after_set_up(host, "launch attend")[0]) == {f"launch {kernel}"}


@pytest.mark.long
def test_a_bug_in_the_new_kernel_is_tpgates_and_no_ranks(gate, host, case):
    env = host(checked=0, **WRONG_MASK)
    done = gate.judged(*case, "--precision", "bf16", "--reference", "cpu", ranks=2, env=env)
    assert "a bug in tpgate" in " ".join(done.exits(0).stdout.split())
    assert all(set(calls) == {"launch attend_128"} for calls in after_set_up(host, "launch attend"))
    done = gate("kernels", "--backend", "cuda", "--precision", "bf16", env=env).exits(1)
    assert "FAIL bf16        attend" in done.stdout


def test_one_gpu_with_bad_tensor_cores_is_named_even_in_fp32(gate, host, case):
    env = host(checked=0, bad_tensor_cores=1)
    done = gate.judged(*case, "--precision", "fp32", ranks=3, env=env).blames("runtime", [1])
    assert "tensor cores are wrong" in done.cause["message"]


def test_a_lone_gpu_is_named_if_cublas_is_wrong_on_it_too(gate, host, case):
    env = host(checked=0, bad_tensor_cores=0, gemm_skew=50)
    assert "cuBLAS" in gate.judged(*case, env=env).blames("runtime", [0]).cause["message"]


def test_the_new_kernel_can_be_turned_off(gate, host, case):
    env = host(checked=0) | {"TPGATE_TENSOR_CORE_ATTENTION": "0"}
    done = gate.judged(*case, "--precision", "bf16", env=env).exits(0)
    assert done.verdict["ranks"][0]["facts"]["16-bit attention"] == "on CUDA cores"
    assert host.calls("launch attend_mma") == [[]]


def test_the_host_waits_neither_for_each_all_reduce_nor_for_each_summary(gate, host, models):
    def waits(tokens):
        words = ["--model", models / "tiny", "--prompt", "a" * tokens, "--max-new-tokens", 1]
        gate.judged(*words, "--chunk", 2, "--skip", "parity", ranks=2, env=host(checked=0)).exits(0)
        return [sum(map(len, host.calls(kind))) for kind in ("all-reduce", "wait")]

    (few_calls, few_waits), (many_calls, many_waits) = waits(4), waits(40)
    assert many_calls - few_calls == 2 * 18 * 5 and many_waits == few_waits


def test_kernels_are_compiled_once_for_each_gpu_and_nvrtc(gate, host, case):
    def compiles(**gpu):
        env = host(checked=0, **gpu) | {"XDG_CACHE_HOME": str(gate.home / "cache")}
        gate.judged(*case, env=env).exits(0)
        return len(host.calls("compile")[0])

    assert [compiles(), compiles()] == [1, 0]
    (stored,) = (path for path in (gate.home / "cache").rglob("*") if path.is_file())
    stored.write_bytes(b"x" + stored.read_bytes()[1:])
    assert [compiles(), compiles(), compiles(architecture=90), compiles(toolkit=12)] == [1, 0, 1, 1]


def test_a_cache_that_cannot_be_written_costs_only_time(gate, host, case):
    (gate.home / "file").touch()
    gate.judged(*case, env=host(checked=0) | {"XDG_CACHE_HOME": str(gate.home / "file")}).exits(0)


def test_a_large_weight_goes_through_pinned_buffers_that_are_reused(gate, host, models):
    config = json.loads((models / "tiny.json").read_text())
    config |= {"vocab_size": 5000, "hidden_size": 4096, "num_hidden_layers": 1}
    (gate.home / "big.json").write_text(json.dumps(config))
    gate("synth", "--like", "big.json", "--to", "big").exits(0)
    words = ["--model", "big", "--prompt", "Hi", "--max-new-tokens", 1, "--precision", "bf16"]
    gate.judged(*words, "--skip", "parity", env=host(checked=0)).exits(0)
    uploads = [call.split()[1:] for call in host.calls("upload")[0]]
    assert all(int(size) <= 1 << 16 or pinned for size, *pinned in uploads)
    assert uploads.count([str(8 << 20), "pinned"]) >= 8


def repeated(gate, models, env, reruns=1):
    case = {"name": "a", "prompt": "Hello", "max_new_tokens": 2, "determinism_reruns": reruns}
    manifest = {"hf_id": str(models / "tiny"), "precision": "fp32", "testcases": [case]}
    (gate.home / "m.json").write_text(json.dumps(manifest))
    done = gate.judged("run", "m.json", ranks=3, env=env).exits(0)
    pinned = done.verdict["ranks"][0]["facts"].get("NCCL_NVLS_ENABLE")
    return pinned, "not compared with each other" in " ".join(done.stdout.split())


def test_nvls_is_turned_off_only_where_repeats_need_the_same_bits(gate, host, models):
    assert repeated(gate, models, host(checked=0, nvswitch=1)) == ("0", False)
    assert repeated(gate, models, host(checked=0, nvswitch=1), reruns=0) == (None, False)


@pytest.mark.parametrize("asked", [{"NCCL_NVLS_ENABLE": "1"}, {"NCCL_ALGO": "NVLS,Ring"}])
def test_repeats_that_differ_under_nvls_are_no_fault(gate, host, models, asked):
    pinned, is_noted = repeated(gate, models, host(checked=0, nvswitch=1) | asked)
    assert pinned != "0" and is_noted
