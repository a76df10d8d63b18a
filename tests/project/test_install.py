"""The programs work away from the checkout, however they were installed."""

import shutil
import subprocess
import tarfile

import pytest
from gate import LAUNCH, RELEASE, ROOT


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A copy of the built dependencies, so that an install leaves the tested binaries alone."""
    folder = tmp_path_factory.mktemp("target")
    shutil.copytree(RELEASE, folder / "release", ignore=shutil.ignore_patterns("incremental"))
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("source", ["git", "archive"])
def test_an_installed_tpgate_passes_its_suite_from_another_folder(gate, target, source):
    def cargo(*args, cwd=gate.home):
        subprocess.run(["cargo", *args, "--locked", "--target-dir", target], cwd=cwd, check=True)

    origin = ["--git", ROOT.as_uri()]
    if source == "archive":
        cargo("package", "--no-verify", "--allow-dirty", cwd=ROOT)
        (archive,) = target.glob("package/*.crate")
        with tarfile.open(archive) as packed:
            packed.extractall(gate.home)
        origin = ["--path", gate.home / archive.stem]
    cargo("install", *origin, "--root", gate.home / "installed")
    done = gate.command([gate.home / "installed/bin/tpgate-launch", "-n", 4]).exits(0)
    assert "PASS: 5 of 5" in done.stdout


def test_help_version_and_completions(gate):
    assert "mpirun -n 4 tpgate controls" in gate("--help").exits(0).stdout
    version = gate("--version").exits(0).stdout
    assert all(name in version for name in ["tpgate 0.", "Open MPI", "CUDA", "NCCL"])
    assert "--precision" in gate("completions", "bash").exits(0).stdout
    assert "nightly" in gate.command([LAUNCH, "completions", "zsh"]).exits(0).stdout


def test_the_laptop_commands_do_not_start_mpi(gate, small_model):
    run = gate.judged("--case", "chat", ranks=2).exits(0).folder
    broken = {"OMPI_MCA_pml": "no-such-component"}
    assert gate("--case", "chat", env=broken).code != 0
    plan = ["plan", "--model", small_model, "--world", 4]
    for command in (["check", run], ["diff", run, run], ["replay", run, "--rank", 1], plan):
        gate(*command, env=broken).exits(0)
