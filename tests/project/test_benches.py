"""The scripts that make the figures measure what they say."""

import sys

import engines
import pytest


@pytest.mark.long
def test_a_peer_s_memory_leaves_out_the_benchmark_s_own(small_model, tmp_path):
    ids = tmp_path / "ids.json"
    ids.write_text("[1, 2, 3]")
    model = engines.Model("small", small_model, "", ids, tmp_path / "unused.gguf")
    ballast = b"x" * (1536 << 20)
    assert 100 < engines.transformers(model, "bfloat16")["MB"] < len(ballast) / 2**20


@pytest.mark.long
def test_the_soak_passes_a_deltanet_token_whose_terms_cancel(gate):
    # In the 21st run, an fp32 query is nearly orthogonal to its keys, which magnifies rounding.
    words = [sys.executable, engines.ROOT / "scripts/soak.py", "--experts", "--runs", 24]
    assert "0 false alarms in 24 runs" in gate.command(words).exits(0).stdout
