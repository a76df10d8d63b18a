"""The programs work away from the checkout, however they were installed."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import engine
import pytest
from gate import LAUNCH, MPIRUN, RELEASE, ROOT
from pages import blocks, script


@pytest.fixture
def target(tmp_path):
    """A copy of the release build, so that an install leaves the tested binaries alone."""
    shutil.copytree(
        RELEASE, tmp_path / "target/release", ignore=shutil.ignore_patterns("incremental")
    )
    yield tmp_path / "target"
    shutil.rmtree(tmp_path / "target")


@pytest.mark.long
def test_cargo_installs_both_programs_from_a_git_url(gate, target):
    # Cargo would take our own crates as built from the files that it installs, so they are removed.
    # They are compiled again without optimisation, which would be most of the test's time.
    for path in list(target.glob("**/*tpgate*")):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    root = gate.home / "installed"
    install = ["cargo", "install", "--locked", "--git", ROOT.as_uri(), "--root", root]
    for crate in ROOT.glob("crates/*"):
        install += ["--config", f"profile.release.package.tpgate-{crate.name}.opt-level=0"]
    subprocess.run([*install, "--target-dir", target], cwd=gate.home, check=True)
    done = gate.command([root / "bin/tpgate-launch", "-n", 2, "run", "--case", "sampled"]).exits(0)
    assert "PASS: 1 of 1" in done.stdout


@pytest.mark.long
def test_the_wheel_installs_without_rust_and_the_walkthrough_works_from_it(gate, target):
    dist, venv = gate.home / "dist", gate.home / "venv"
    building = {"CARGO_TARGET_DIR": str(target), "PYTHON": sys.executable}
    gate.command([ROOT / "scripts/package", dist], env=building, timeout=1800).exits(0)
    programs, tap = sorted(dist.iterdir())
    assert "tpgate_tap/__init__.py" in zipfile.ZipFile(tap).namelist()
    assert not [name for name in zipfile.ZipFile(programs).namelist() if ".so" in name]

    folders = os.environ["PATH"].split(":")
    without_rust = [folder for folder in folders if not shutil.which("cargo", path=folder)]
    env = {"PATH": ":".join([f"{venv}/bin", *without_rust])}
    gate.command([sys.executable, "-m", "venv", venv]).exits(0)
    gate.command([venv / "bin/pip", "install", "--no-index", programs], env=env).exits(0)
    for command in ([*MPIRUN, "-n", 4, "tpgate"], ["tpgate-launch", "-n", 4]):
        assert "PASS: 6 of 6" in gate.command(command, env=env).exits(0).stdout

    def on_any_host_and_day(text):
        return re.sub(r"\(\S+, cpu\)|since the pass of \S+ \S+| …$", "", text, flags=re.M)

    # vLLM gets the tap from its wheel, and the flags that it needs on a CPU.
    engine.install(tap)
    cpu = """--block-size 32 --compilation-config '{"custom_ops": ["none"]}'"""
    (venv / "bin/vllm").write_text(f'#!/bin/sh\nexec {engine.VENV}/bin/vllm "$@" {cpu}\n')
    (venv / "bin/vllm").chmod(0o755)
    page = ROOT / "docs/walkthrough.md"
    commands = f'python() {{ {engine.VENV}/bin/python "$@"; }}\n{script(page)}'
    how = engine.in_environment(["bash", "-ec", commands], "V1", **env, PYTHONPATH="")
    done = gate.command(how["args"], env=how["env"], timeout=1800)
    printed = on_any_host_and_day(done.exits(0).stdout)
    shown = on_any_host_and_day("".join(blocks(page, "text"))).splitlines()
    assert [line for line in shown if line not in printed] == [], done.stdout


def test_help_version_and_completions(gate):
    assert "mpirun -n 4 tpgate controls" in gate("--help").exits(0).stdout
    version = gate("--version").exits(0).stdout
    assert all(name in version for name in ["tpgate 0.", "Open MPI", "CUDA", "NCCL"])
    assert "--precision" in gate("completions", "bash").exits(0).stdout
    assert "nightly" in gate.command([LAUNCH, "completions", "zsh"]).exits(0).stdout


def test_the_laptop_commands_do_not_start_mpi(gate, small_model):
    run, again = (gate.judged("--case", "chat", ranks=2).exits(0).folder for _ in range(2))
    broken = {"OMPI_MCA_pml": "no-such-component"}
    assert gate("--case", "chat", env=broken).code != 0
    plan = ["plan", "--model", small_model, "--world", 4]
    for command in (["check", run], ["diff", run, again], ["replay", run, "--rank", 1], plan):
        gate(*command, env=broken).exits(0)
