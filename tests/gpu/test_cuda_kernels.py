"""The CUDA kernels compile with the real NVRTC, and match the plain kernels on the host."""

import re
import struct

import pytest
from gpu_doubles import NVIDIA

REAL_NVRTC = {12: NVIDIA / "cuda_nvrtc" / "lib", 13: NVIDIA / "cu13" / "lib"}


def test_every_kernel_matches_its_plain_kernel_in_every_mode(gate, host):
    done = gate("kernels", "--backend", "cuda", env=host()).exits(0)
    rows = re.findall(r"^ok +(\w+(?: exact)?) .* (\S+) +(\S+)$", done.stdout, re.MULTILINE)
    assert len({mode for mode, _, _ in rows}) == 6
    assert all(float(error) <= float(bound) for _, error, bound in rows)
    assert {call.split()[-1] for call in host.calls("gemm")[0]} == {"16", "32"}


@pytest.mark.parametrize("gpu", [{"architecture": 75}, {"pools": 0}])
def test_a_gpu_without_bf16_or_memory_pools_gets_the_same_answers(gate, host, gpu):
    gate("kernels", "--backend", "cuda", "--precision", "bf16", env=host(**gpu)).exits(0)


def test_the_cpu_kernels_can_be_compared_too(gate):
    assert "PASS all" in gate("kernels", "--backend", "cpu", "--all").exits(0).stdout


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        pytest.param(
            "? -get(x, at + pairs)",
            "? get(x, at + pairs)",
            "FAIL fp32        rope",
            marks=pytest.mark.long,
        ),
        ("if (at < count) put", "if (at <= count) put", "add: a load outside any allocation"),
        pytest.param(
            "      __syncthreads();\n      if (!busy)",
            "if (!busy)",
            "product: a race in shared",
            marks=pytest.mark.long,
        ),
    ],
    ids=["sign", "bounds", "barrier"],
)
def test_a_bug_planted_in_a_kernel_is_found(gate, host, right, wrong, complaint):
    env = host(replace=right, **{"with": wrong})
    done = gate("kernels", "--backend", "cuda", "--precision", "fp32", env=env)
    assert done.code != 0
    assert complaint in done.stdout + done.stderr


def compile_with_real_nvrtc(gate, host, toolkit, architecture):
    """The code that tpgate gives the driver. The double can load it, but not run it."""
    image = gate.home / "image"
    env = host(without=["nvrtc"], architecture=architecture, toolkit=toolkit, image=image)
    env["LD_LIBRARY_PATH"] += f":{REAL_NVRTC[toolkit]}"
    done = gate("kernels", "--backend", "cuda", env=env | {"DOUBLE_DRIVER": f"{toolkit}000"})
    assert "CUDA_ERROR_NOT_SUPPORTED" in done.exits(1).stdout
    assert f"nvrtc: {toolkit}." in done.stdout
    return image.read_bytes(), {call.split()[1] for call in host.calls("kernel")[0]}


@pytest.mark.parametrize(
    ("toolkit", "architecture"),
    [
        pytest.param(13, 80, marks=pytest.mark.long),
        (13, 90),
        pytest.param(13, 100, marks=pytest.mark.long),
        pytest.param(13, 120, marks=pytest.mark.long),
        pytest.param(13, 75, marks=pytest.mark.long),
        pytest.param(12, 90, marks=pytest.mark.long),
    ],
)
def test_the_real_nvrtc_compiles_every_kernel(gate, host, toolkit, architecture):
    cubin, wanted = compile_with_real_nvrtc(gate, host, toolkit, architecture)
    (machine,), (flags,) = struct.unpack_from("<H", cubin, 18), struct.unpack_from("<I", cubin, 48)
    # EM_CUDA. The architecture moved to the second byte of the flags with version 8 of the ABI.
    assert (machine, flags >> 8 * (cubin[8] >= 8) & 0xFF) == (190, architecture)
    assert {name.decode() for name in re.findall(rb"\.text\.([a-z]\w+)", cubin)} == wanted


@pytest.mark.long
def test_a_gpu_newer_than_nvrtc_is_given_ptx(gate, host):
    ptx, wanted = compile_with_real_nvrtc(gate, host, 12, 150)
    assert set(re.findall(r"\.entry (\w+)", ptx.decode())) == wanted
    assert b"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" in ptx
