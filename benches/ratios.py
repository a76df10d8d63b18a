"""The ratios that the project has aims for, from the figures of one round."""

import memory
from engines import NEW_TOKENS, PROMPT_TOKENS, Figures, Model

Round = dict[str, Figures]


def of_model(model: Model, got: Round) -> Figures:
    def peers(engine: str, key: str) -> list[float]:
        return [it[key] for name, it in got.items() if name.startswith(engine)] or [float("nan")]

    def over(of: str, against: str, key: str) -> float:
        return got[of][key] / got[against][key]

    two, one = "2 ranks, unchecked", "1 rank on 1 core, unchecked"
    answer = min(peers("transformers", "total s"))
    lines = {"verdict over transformers' answer": got["2 ranks"]["total s"] / answer}
    for phase in ("prefill", "decode"):
        rate, four = f"{phase} tok/s", f"{phase} on 4 ranks"
        lines[f"{phase} over llama.cpp's best"] = got[two][rate] / max(peers("llama.cpp", rate))
        lines[f"{phase}, 2 ranks over 1 on 1 core"] = over(two, one, rate)
        lines[f"cost of the checks in {phase}"] = over(four, f"{four}, unchecked", "work s")
    lines["cost of the checks, launch to verdict"] = over(
        "4 ranks", "4 ranks, unchecked", "total s"
    )
    lines["cost of exact"] = over("2 ranks, exact", "2 ranks", "work s")
    lines["memory over its allowance"] = max(
        got[name]["MB"] / memory.allowance(model.folder, ranks, PROMPT_TOKENS + NEW_TOKENS)
        for ranks, name in [(1, "1 rank"), (2, "2 ranks"), (4, "4 ranks")]
    )
    return lines


def of_long_prompts(got: Round) -> Figures:
    short, long = got.values()
    return {
        "time at ten times the prompt": long["work s"] / short["work s"],
        "memory at ten times the prompt": long["MB"] / short["MB"],
    }
