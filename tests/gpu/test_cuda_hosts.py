"""GPU hosts with a missing library or GPU, with shared GPUs, or with failing hardware."""

import shutil

import pytest
from gpu_doubles import NVIDIA

pytestmark = pytest.mark.alone


@pytest.fixture
def case(models):
    return ["--model", models / "tiny", "--prompt", "Hello", "--max-new-tokens", 2]


def odd_one(gate, case, env, *variables, rank=2, world=4):
    """A job in which one rank has these variables as well."""
    extra = [word for variable in variables for word in ("-x", variable)]
    return gate.apart(*[(extra if n == rank else [], case) for n in range(world)], env=env)


@pytest.mark.parametrize(
    ("lack", "words"),
    [
        ({"gpus": 0}, ["--backend cuda needs a GPU", "shows no GPU"]),
        ({"driver": 11080}, ["CUDA 11.8", "update"]),
        ({"without": ["nvrtc"]}, ["NVRTC is not found", "libnvrtc.so.13", "LD_LIBRARY_PATH"]),
        ({"without": ["cublas"], "driver": 12040, "toolkit": 12}, ["nvidia-cublas-cu12"]),
        ({"without": ["nccl"]}, ["NCCL", "libnccl.so.2"]),
        ({"driver": 12080}, ["NVRTC 13.0 is too new for a CUDA 12 driver"]),
        ({"architecture": 70}, ["sm_70", "CUDA 12"]),
    ],
)
def test_cuda_says_what_is_missing(gate, host, case, lack, words):
    skip_if_installed(gate, lack.get("without", []))
    gate.judged(*case, "--backend", "cuda", ranks=2, env=host(**lack)).refuses(*words)


def skip_if_installed(gate, libraries):
    known = gate.command(["/sbin/ldconfig", "-p"]).stdout
    if any(f"lib{name}.so" in known for name in libraries):
        pytest.skip("the real library is installed on this host, and would be found")


def test_without_a_driver_cuda_is_refused_and_auto_says_why_it_took_the_cpu(gate, case):
    skip_if_installed(gate, ["cuda"])
    gate.judged(*case, "--backend", "cuda", ranks=2).refuses("no NVIDIA driver")
    done = gate.judged(*case, ranks=2).exits(0)
    assert done.verdict["backend"] == "cpu" and "no NVIDIA driver" in done.stdout


@pytest.mark.parametrize("toolkit", [12, 13])
def test_one_binary_finds_either_cuda_by_its_versioned_names(gate, host, case, toolkit):
    skip_if_installed(gate, ["cuda", "nvrtc", "cublas"])
    env = host(driver=toolkit * 1000, toolkit=toolkit, checked=0)
    for link in (gate.home / env["LD_LIBRARY_PATH"]).iterdir():
        if not link.name.endswith((".1", ".2", f".{toolkit}")):
            link.unlink()
    assert gate.judged(*case, env=env).exits(0).verdict["backend"] == "cuda"


def test_the_real_nccl_and_cublas_have_the_entry_points_that_are_asked_for(gate, host):
    env = host(without=["nccl", "cublas"], driver=12000, toolkit=12)
    env["LD_LIBRARY_PATH"] += f":{NVIDIA / 'nccl' / 'lib'}:{NVIDIA / 'cu13' / 'lib'}"
    assert "CUDA 12.0, NCCL 2." in gate("--version", env=env).exits(0).stdout
    gate("kernels", "--backend", "cuda", env=env).refuses("cuBLAS 13.", "too new")


def test_a_model_that_does_not_fit_is_refused_with_the_bytes_it_needed(gate, host, models):
    config = (models / "tiny.json").read_text().replace('"vocab_size": 263', '"vocab_size": 200000')
    (gate.home / "big.json").write_text(config)
    gate("synth", "--like", "big.json", "--to", "big").exits(0)
    done = gate.judged("--model", "big", "--prompt", "Hi", env=host(memory=12 << 20, checked=0))
    done.refuses("out of memory", "16000000 more bytes")


def test_a_launcher_may_show_each_rank_one_gpu(gate, host, case):
    ranks = [(["-x", f"CUDA_VISIBLE_DEVICES={gpu}"], case) for gpu in (3, 1)]
    gate.apart(*ranks, env=host(checked=0)).exits(0)
    assert sorted(host.calls("join")) == [["join 0 of 2 on GPU 3"], ["join 1 of 2 on GPU 1"]]


@pytest.mark.parametrize("trouble", ["DOUBLE_GPUS=0", "DOUBLE_INIT_ERROR=214"])
def test_auto_names_the_rank_whose_gpu_is_gone(gate, host, case, trouble):
    odd_one(gate, case, host(), trouble).blames("roll_call", [2])
    assert not any(host.calls("launch"))


def test_auto_does_not_take_the_cpu_when_a_host_is_one_gpu_short(gate, host, case):
    gate.judged(*case, ranks=4, env=host(gpus=3)).blames("roll_call", [3])


def test_auto_does_not_take_the_cpu_when_the_driver_is_broken(gate, host, case):
    gate.judged(*case, ranks=2, env=host(init_error=214)).refuses("ECC", "--backend cpu")


def test_auto_takes_the_cpu_on_a_workstation_and_points_to_share_gpu(gate, host, case):
    done = gate.judged(*case, ranks=2, env=host(gpus=1)).exits(0)
    assert done.verdict["backend"] == "cpu" and "--share-gpu" in done.stdout


def test_two_ranks_on_one_gpu_fail_the_roll_call(gate, host, case):
    done = gate.judged(*case, "--backend", "cuda", ranks=4, env=host(gpus=3, checked=0))
    assert "GPU-a0" in done.blames("roll_call", [0, 3]).cause["message"]


@pytest.mark.parametrize(
    ("ranks", "nccl", "collective"),
    [(2, {}, "nccl"), (4, {}, "mpi"), (2, {"nccl": 22705}, "mpi"), (2, {"no_sharing": 1}, "mpi")],
)
def test_sharing_a_gpu_names_the_collective_that_ran(gate, host, case, ranks, nccl, collective):
    done = gate.judged(*case, "--share-gpu", ranks=ranks, env=host(gpus=1, checked=0, **nccl))
    assert (done.exits(0).verdict["backend"], done.verdict["collective"]) == ("cuda", collective)
    assert any(host.calls("all-reduce")) == (collective == "nccl")


def test_a_link_that_flips_one_bit_is_caught_before_and_during_the_model(gate, host, case):
    for call, layer in [(5, None), (11, 0)]:
        done = odd_one(gate, case, host(checked=0), f"DOUBLE_NCCL_CORRUPT={call}")
        done.blames("collective", [2], layer=layer)


def test_an_asynchronous_error_aborts_and_leaves_nccls_warning(gate, host, case):
    done = odd_one(gate, case, host(checked=0), "DOUBLE_NCCL_ERROR=12")
    assert "the cable is cut" in done.blames("runtime", [2]).cause["message"]
    assert "NCCL WARN the cable is cut" in (done.folder / "rank-2.device.log").read_text()
    assert ["abort"] in host.calls("abort")


def test_ranks_that_wait_for_one_that_met_an_error_do_not_wait_for_the_timeout(gate, host, case):
    done = odd_one(gate, case, host(checked=0), "DOUBLE_NCCL_ERROR=3").blames("runtime", [2])
    assert "inside one collective call for 1 s" in done.verdict["findings"][-1]["message"]


def test_an_all_reduce_that_never_ends_is_aborted(gate, host, case):
    done = gate.judged(*case, "--timeout", 3, ranks=2, env=host(nccl_hang=12, checked=0))
    done.blames("collective", [0, 1], layer=0, op="mlp")
    assert host.calls("abort") == [["abort"]] * 2


def test_a_stuck_gpu_is_blamed_and_not_the_ranks_that_wait_for_it(gate, host, case):
    words = [*case, "--timeout", 4, "--skip", "weights"]
    odd_one(gate, words, host(checked=0), "DOUBLE_KERNEL_HANG=30").blames("roll_call", [2])


def test_a_gpu_with_a_memory_error_is_named_with_its_ecc_and_xid_state(gate, host, case):
    variables = ["DOUBLE_KERNEL_ERROR=30", "DOUBLE_ECC=2", "DOUBLE_XID=48"]
    done = odd_one(gate, [*case, "--skip", "weights"], host(checked=0), *variables)
    assert "uncorrectable ECC" in done.blames("runtime", [2]).cause["message"]
    bad, good = [(done.folder / f"rank-{rank}.device.log").read_text() for rank in (2, 0)]
    assert "Uncorrected ECC errors since the driver loaded: 2" in bad
    assert "during this run: 48" in bad and "during this run: none" in good


def test_a_failure_without_nvml_still_leaves_a_log(gate, host, case):
    skip_if_installed(gate, ["nvidia-ml"])
    done = gate.judged(*case, "--inject", "nan:rank=0", env=host(without=["nvml"], checked=0))
    assert "NVML does not give it" in (done.exits(1).folder / "rank-0.device.log").read_text()


def test_nccl_2_26_is_not_used_in_the_mode_in_which_it_hangs(gate, host, case):
    done = gate.judged(*case, "--timeout", 5, ranks=2, env=host(nccl=22605, checked=0)).exits(0)
    assert (done.verdict["collective"], done.verdict["ranks"][0]["facts"]["nccl"]) == (
        "nccl",
        "2.26.5",
    )


def test_ranks_that_cannot_join_do_not_hang(gate, host, case):
    done = gate.judged(*case, "--timeout", 3, ranks=2, env=host(join_hang=1, checked=0))
    done.refuses("ncclCommInitRankConfig did not finish")
    assert host.calls("abort") == [["abort"]] * 2


@pytest.mark.long
def test_the_first_folder_with_a_library_wins_whatever_its_name(gate, host):
    env = host(without=["nvrtc"], driver=13000, checked=0)
    later = gate.home / "later"
    later.mkdir()
    (later / "libnvrtc.so").symlink_to(host.doubles / "nvrtc.so")
    env["LD_LIBRARY_PATH"] += f":{NVIDIA / 'cuda_nvrtc' / 'lib'}:{later}"
    assert "nvrtc: 12." in gate("kernels", "--backend", "cuda", env=env).stdout


def test_a_library_that_is_too_new_for_the_driver_is_passed_over(gate, host, case):
    env = host(driver=12080, toolkit=12, checked=0)
    env["LD_LIBRARY_PATH"] = f"{NVIDIA / 'cu13' / 'lib'}:{env['LD_LIBRARY_PATH']}"
    assert gate.judged(*case, env=env).exits(0).verdict["ranks"][0]["facts"]["nvrtc"] == "12.0"


@pytest.mark.parametrize("name", ["libcuda.so", "libcuda.so.1"])
def test_a_toolkits_stub_does_not_hide_the_driver(gate, host, case, name):
    env, stubs = host(checked=0), gate.home / "stubs"
    stubs.mkdir()
    shutil.copy(host.doubles / "stub.so", stubs / name)
    env["LD_LIBRARY_PATH"] = f"{stubs}:{env['LD_LIBRARY_PATH']}"
    assert gate.judged(*case, env=env).exits(0).verdict["backend"] == "cuda"


def test_a_stub_alone_is_named(gate, host, case):
    skip_if_installed(gate, ["cuda"])
    shutil.copy(host.doubles / "stub.so", gate.home / "libcuda.so.1")
    done = gate.judged(*case, "--backend", "cuda", env={"LD_LIBRARY_PATH": str(gate.home)})
    done.refuses("toolkit's stub", str(gate.home))


def test_ranks_that_cannot_see_each_others_gpus_are_told_what_to_change(gate, host, case):
    ranks = [(["-x", f"CUDA_VISIBLE_DEVICES={gpu}"], case) for gpu in (0, 1)]
    done = gate.apart(*ranks, env=host(checked=0, isolated=1))
    done.refuses("invalid device ordinal", "--gpu-bind=none", "--gpus-per-node")


def test_mig_slices_run_and_are_named_as_nvidia_smi_names_them(gate, host, case):
    verdict = gate.judged(*case, ranks=2, env=host(mig=1, checked=0)).exits(0).verdict
    assert (verdict["backend"], verdict["collective"]) == ("cuda", "mpi")
    assert all("MIG-a" in rank["device"] for rank in verdict["ranks"])
    done = gate.judged(*case, "--inject", "nan:rank=0", env=host(mig=1, checked=0)).exits(1)
    assert "ECC errors since" in (done.folder / "rank-0.device.log").read_text()


def test_an_error_in_the_link_check_blames_only_the_rank_that_met_it(gate, host, case):
    done = odd_one(gate, [*case, "--timeout", 3], host(checked=0), "DOUBLE_NCCL_ERROR=3")
    assert "the cable is cut" in done.blames("runtime", [2]).cause["message"]
