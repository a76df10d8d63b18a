import json

import gpu_doubles
import pytest
from gate import ROOT, Gate

TINY = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 263,
    "hidden_size": 40,
    "intermediate_size": 67,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "attention_bias": True,
    "max_position_embeddings": 4096,
    "rope_theta": 10000,
}
HYBRID = {
    **TINY,
    "model_type": "qwen3_5_text",
    "attention_bias": False,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 6,
}
# "wide" and "wider" between them use the attention and DeltaNet kernels' builds for large heads,
# and a row that the sketch kernel reads in several pieces.
WIDE = {**HYBRID, "num_attention_heads": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.3, "residual_multiplier": 0.6}
CONFIGS = {
    "shared": {**TINY, **EXPERTS, "model_type": "qwen2_moe", "shared_expert_intermediate_size": 19},
    "granite": {**TINY, **EXPERTS, **GRANITE, "model_type": "granitemoe", "logits_scaling": 3},
    "tiny": TINY,
    "hybrid": HYBRID,
    "wide": {**WIDE, "head_dim": 256, "linear_key_head_dim": 512, "vocab_size": 4211},
    "wider": {**WIDE, "head_dim": 512, "linear_key_head_dim": 130},
}


@pytest.fixture(scope="session")
def doubles(tmp_path_factory):
    folder = gpu_doubles.build(ROOT / "target" / "gpu-doubles")
    # The kernels are compiled now, so that no test's --timeout has to cover that.
    home = tmp_path_factory.mktemp("doubles")
    host = Host(folder, home)
    for checked in (0, 1):
        Gate(home)("kernels", "--precision", "fp16", env=host(checked=checked))
    return folder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    for name, config in CONFIGS.items():
        (home / f"{name}.json").write_text(json.dumps(config))
        Gate(home)("synth", "--like", f"{name}.json", "--to", name).exits(0)
    return home


class Host:
    """A simulated GPU host. Keyword arguments become DOUBLE_* variables."""

    def __init__(self, doubles, home):
        self.doubles, self.home, self.uses = doubles, home, 0

    def __call__(self, *, without=(), **settings):
        self.uses += 1
        self.log = self.home / f"calls-{self.uses}"
        self.log.mkdir()
        found = gpu_doubles.environment(self.doubles, self.home / f"lib-{self.uses}", without)
        settings["log"] = self.log
        return found | {f"DOUBLE_{name.upper()}": str(value) for name, value in settings.items()}

    def calls(self, *kinds):
        """For each process of the latest run, its calls of these kinds."""
        logs = [path.read_text().splitlines() for path in self.log.iterdir()]
        return [[line for line in lines if line.startswith(kinds)] for lines in logs]


@pytest.fixture
def host(doubles, tmp_path):
    return Host(doubles, tmp_path)
