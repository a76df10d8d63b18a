"""Builds the test doubles of NVIDIA's libraries, against NVIDIA's own headers.

tpgate knows nothing of them: it finds them as it would the real ones, on LD_LIBRARY_PATH.
Run as a program, this compiles kernel source from stdin for the double of NVRTC.
"""

import fcntl
import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "doubles"
NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
LIBRARIES = {
    "cuda": ["libcuda.so.1"],
    "nvrtc": ["libnvrtc.so", "libnvrtc.so.12", "libnvrtc.so.13"],
    "cublas": ["libcublas.so", "libcublas.so.12", "libcublas.so.13"],
    "nccl": ["libnccl.so.2"],
    "nvml": ["libnvidia-ml.so.1"],
}
# With these, memory accesses call the hooks in threads.cpp, without AddressSanitizer's runtime.
CHECKED = [
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
]


def compile_cpp(*words, source=None):
    flags = ["-std=c++17", "-O2", "-fPIC", "-march=native", "-ffp-contract=off", "-Wall", "-Werror"]
    flags += ["-U_FORTIFY_SOURCE", "-fno-strict-aliasing", f"-I{SOURCES}"]
    flags += [f"-isystem{NVIDIA / part / 'include'}" for part in ("cu13", "nccl")]
    subprocess.run(["g++", *flags, *map(str, words)], input=source, text=True, check=True)


@contextmanager
def building(target):
    """Yields a path to write, or None if the target is there. Several ranks may ask at once."""
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        draft = None if target.exists() else Path(f"{target}.draft")
        yield draft
        if draft:
            draft.rename(target)


def linked(folder):
    return ["-shared", "-Wl,-z,nodelete", folder / "cuda.so", f"-Wl,-rpath,{folder}"]


def stub_source(folder):
    """As in the toolkit's stub of the driver, each function returns CUDA_ERROR_STUB_LIBRARY."""
    symbols = subprocess.check_output(["nm", "-D", folder / "cuda.so"], text=True)
    names = re.findall(r" T (cu[A-Z]\w+)", symbols)
    return "".join(f'extern "C" int {name}() {{ return 34; }}\n' for name in names)


def build(cache):
    """The folder of the doubles, which is reused until their source changes."""
    files = [Path(__file__), *sorted(SOURCES.iterdir())]
    folder = cache / hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for name in LIBRARIES:
        with building(folder / f"{name}.so") as draft:
            if draft:
                link = ["-shared", "-Wl,-z,nodelete"] if name == "cuda" else linked(folder)
                compile_cpp(SOURCES / f"{name}.cpp", *link, "-o", draft)
    with building(folder / "stub.so") as draft:
        if draft:
            compile_cpp("-x", "c++", "-", "-shared", "-o", draft, source=stub_source(folder))
    with building(folder / "threads.o") as draft:
        if draft:
            compile_cpp("-c", "-fvisibility=hidden", SOURCES / "threads.cpp", "-o", draft)
    return folder


def environment(folder, links, without=()):
    """Links the doubles under their real names, and gives the variables that lead to them."""
    links.mkdir(parents=True, exist_ok=True)
    for name in LIBRARIES.keys() - without:
        for alias in LIBRARIES[name]:
            (links / alias).symlink_to(folder / f"{name}.so")
    return {
        "LD_LIBRARY_PATH": str(links),
        # What the double of NVRTC compiles depends on DOUBLE_* variables, so no cache is shared.
        "XDG_CACHE_HOME": str(links / "cache"),
        "DOUBLE_FOLDER": str(folder),
        "DOUBLE_PYTHON": sys.executable,
        "DOUBLE_COMPILER": os.path.abspath(__file__),
    }


def compile_kernels(source, target):
    # All macros but the two that mark a kernel are expanded, to find every kernel and its bounds.
    expanded = subprocess.run(
        ["g++", "-E", "-P", "-x", "c++", "-"], input=source, capture_output=True, text=True
    ).stdout
    kernels = re.findall(r"__global__ void (?:__launch_bounds__\(([^,)]*).*?\) )?(\w+)\(", expanded)
    exports = "".join(f"EXPORT({name}, {bound or 1024})\n" for bound, name in kernels)
    whole = f'#include "device.h"\n{source}\n{exports}'
    relaxed = ["-Wno-unknown-pragmas", "-Wno-sign-compare", "-Wno-maybe-uninitialized"]
    inputs = ["-x", "c++", "-", "-x", "none", target.parent / "threads.o", *linked(target.parent)]
    checks = ["-O3"] if source.startswith("// unchecked") else CHECKED
    with building(target) as draft:
        if draft:
            compile_cpp(
                "-fvisibility=hidden", *checks, *relaxed, *inputs, "-o", draft, source=whole
            )


if __name__ == "__main__":
    compile_kernels(sys.stdin.read(), Path(sys.argv[1]))
