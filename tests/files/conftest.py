import shutil

import pytest
from gate import ROOT


@pytest.fixture
def model(tmp_path):
    """A copy of a small synthetic checkpoint, which the test may damage."""
    return shutil.copytree(ROOT / "manifests" / "synthetic" / "tiny-qwen3", tmp_path / "my model")
