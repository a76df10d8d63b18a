import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def hosts(tmp_path, small_model):
    """Four working folders, each with its own copy of the checkpoint in `model`."""
    folders = [tmp_path / f"host-{rank}" for rank in range(4)]
    for folder in folders:
        shutil.copytree(small_model, folder / "model")
    return folders


@pytest.fixture
def preload(tmp_path):
    """Builds a library, from the C file of that name, that makes MPI itself go wrong."""

    def build(name):
        source, library = Path(__file__).with_name(f"{name}.c"), tmp_path / f"{name}.so"
        subprocess.run(["mpicc", "-shared", "-fPIC", "-o", library, source], check=True)
        return library

    return build
