from pathlib import Path

import pytest
from gate import SMOLLM2, SMOLLM2_REVISION, Gate


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)


@pytest.fixture(scope="session")
def smollm2():
    """The folder of the real checkpoint, in the hub's cache."""
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.safetensors", "*.txt"]
    return Path(
        snapshot_download(
            SMOLLM2, revision=SMOLLM2_REVISION, allow_patterns=wanted, ignore_patterns=["*/*"]
        )
    )
