"""The benchmark measures the engine, and not itself."""

import engines


def test_a_peer_s_memory_leaves_out_the_benchmark_s_own(small_model, tmp_path):
    ids = tmp_path / "ids.json"
    ids.write_text("[1, 2, 3]")
    model = engines.Model("small", small_model, "", ids, tmp_path / "unused.gguf")
    ballast = b"x" * (1536 << 20)
    assert 100 < engines.transformers(model, 1, "bfloat16")["MB"] < len(ballast) / 2**20
