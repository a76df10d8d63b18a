"""The ratios that the project has aims for, from the figures of one round."""

import math

import memory
from engines import NEW_TOKENS, PROMPT_TOKENS, Figures, Model, stored_mb
from safetensors import safe_open

Round = dict[str, Figures]


def parameters_per_token(model: Model) -> tuple[float, float]:
    """How many weights one token is multiplied by in the layers, and in the LM head."""
    config = memory.config_of(model.folder)
    active = config.get("num_experts_per_tok", 1) / config.get("num_local_experts", 1)
    layers = 0.0
    with safe_open(model.folder / "model.safetensors", "numpy") as tensors:
        for name in filter(lambda name: ".layers." in name, tensors.keys()):
            shape = tensors.get_slice(name).get_shape()
            layers += math.prod(shape) * (active if len(shape) == 3 else 1)
    return layers, config["vocab_size"] * config["hidden_size"]


def of_model(model: Model, got: Round) -> Figures:
    def peers(engine: str, key: str) -> list[float]:
        return [it[key] for name, it in got.items() if name.startswith(engine)] or [float("nan")]

    def over(of: str, against: str, key: str) -> float:
        return got[of][key] / got[against][key]

    two, one = "2 ranks, unchecked", "1 rank on 1 core, unchecked"
    answer = min(peers("transformers", "total s"))
    lines = {"verdict over transformers' answer": got["2 ranks"]["total s"] / answer}
    machine, core = got["the machine's limits"], got["1 core's limits"]
    arithmetic = max("f32 GFLOP/s", "bf16 GFLOP/s", key=lambda limit: machine[limit])
    layers, head = parameters_per_token(model)
    # Each weight is two operations in prefill, and two bytes in decode. Attention is not counted.
    for phase, limit, work in [
        ("prefill", arithmetic, 2e-9 * layers),
        ("decode", "reading GB/s", 2e-9 * (layers + head)),
    ]:
        rate, four = f"{phase} tok/s", f"{phase} on 4 ranks"
        lines[f"cost of the checks in {phase}"] = over(four, f"{four}, unchecked", "work s")
        lines[f"{phase} over the machine's limit"] = got[two][rate] * work / machine[limit]
        if model.gguf.exists():
            lines[f"{phase} over llama.cpp's best"] = got[two][rate] / max(peers("llama.cpp", rate))
        gain = machine[limit] / core[limit]
        for name, both in [("2 ranks", two), ("2 threads", "1 rank, unchecked")]:
            lines[f"{phase}, gain of {name} over the machine's"] = over(both, one, rate) / gain
    lines["cost of exact"] = over("2 ranks, exact", "2 ranks", "work s")
    lines["bytes read over the checkpoint"] = got["prefill on 4 ranks"]["read MB"] / stored_mb(
        model.folder
    )
    allowed = memory.allowance(
        model.folder,
        4,
        PROMPT_TOKENS + NEW_TOKENS,
        margin=300e6 if "granite" in model.name else memory.MARGIN,
    )
    lines["memory over its allowance"] = got["4 ranks, no spare memory"]["MB"] / allowed
    return lines
