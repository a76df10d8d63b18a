import shutil

import pytest


@pytest.fixture
def hosts(tmp_path, small_model):
    """Four working folders, each with its own copy of the checkpoint in `model`."""
    folders = [tmp_path / f"host-{rank}" for rank in range(4)]
    for folder in folders:
        shutil.copytree(small_model, folder / "model")
    return folders
