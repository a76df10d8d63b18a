"""tpgate beside llama.cpp and transformers, interleaved in one run on the same cores.

Prints Markdown: each figure's median, and its spread (half the range, over the median).
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import engines
from engines import CORES, ROOT, TPGATE, UNCHECKED, Figures, Model
from huggingface_hub import snapshot_download
from to_gguf import convert
from tokenizers import Tokenizer

PROMPT_TOKENS = 512
STORE = ROOT / "target/bench"
COLUMNS = ["total s", "work s", "prefill tok/s", "decode tok/s", "MB", "folder MB"]
Trials = dict[str, Callable[[], Figures]]


def prepare(name: str) -> Model:
    folder = STORE / name
    if name == "smollm2-135m":
        manifest = json.loads((ROOT / f"manifests/llama/{name}.json").read_text())
        cached = snapshot_download(
            manifest["hf_id"],
            revision=manifest["hf_revision"],
            allow_patterns=["*.json", "*.safetensors"],
            ignore_patterns="*/*",
        )
        folder = Path(cached)
    elif not folder.exists():
        like = ROOT / f"manifests/synthetic/shapes/{name}/config.json"
        engines.timed([TPGATE, "synth", "--like", like, "--to", folder])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # Cut inside a sentence, so that a real model has something to say.
    ids = tokenizer.encode(" ".join((ROOT / "LICENSE").read_text().split())).ids[:PROMPT_TOKENS]
    model = Model(
        name, folder, tokenizer.decode(ids), STORE / f"{name}.json", STORE / f"{name}.gguf"
    )
    model.ids.write_text(json.dumps(ids))
    if not model.gguf.exists():
        convert(folder, model.gguf)
    return model


def trials(model: Model, llama: str) -> Trials:
    ours, work = partial(engines.tpgate, model), partial(engines.work, model)
    config = json.loads((model.folder / "config.json").read_text())
    kv_heads = config.get("text_config", config)["num_key_value_heads"]
    sharded = next(ranks for ranks in range(2, kv_heads + 1) if kv_heads % ranks == 0)
    every: Trials = {"1 rank on 1 core, unchecked": partial(ours, 1, *UNCHECKED, threads=1)}
    for ranks, name in [(1, "1 rank"), (2, "2 ranks"), (4, "4 ranks")]:
        every[f"{name}, unchecked"] = partial(ours, ranks, *UNCHECKED)
        every[name] = partial(ours, ranks)
    every["2 ranks, exact"] = partial(ours, 2, "--exact")
    for phase, prompt, new in [("prefill", model.prompt, 1), ("decode", model.prompt[:8], 64)]:
        every[f"{phase} on 4 ranks, unchecked"] = partial(work, 4, prompt, new, *UNCHECKED)
        every[f"{phase} on 4 ranks"] = partial(work, 4, prompt, new)
    return every | {
        "llama.cpp": partial(engines.llama, model, llama, 0),
        "llama.cpp, flash attention": partial(engines.llama, model, llama, 1),
        "transformers": partial(engines.transformers, model, 1, "bfloat16"),
        f"transformers, tp_plan on {sharded}": partial(
            engines.transformers, model, sharded, "bfloat16"
        ),
    }


def long_prompts() -> Trials:
    def run(tokens: int) -> Figures:
        text = " ".join(map(str, range(tokens)))[:tokens]
        model = ["--model", ROOT / "manifests/synthetic/tiny-qwen3", "--max-new-tokens", 1]
        case, figures = engines.judged(2, [*model, "--prompt", text])
        return figures | {"work s": sum(case["timing"].values()) / 1e3}

    return {f"{tokens} tokens, 2 ranks": partial(run, tokens) for tokens in (3277, 32769)}


def measure(title: str, every: Trials, rounds: int) -> dict[str, Figures]:
    seen: dict[str, list[Figures]] = {name: [] for name in every}
    for _ in range(rounds):
        for name in list(every):
            try:
                seen[name].append(every[name]())
            except subprocess.CalledProcessError as failure:
                if not name.startswith(("llama", "transformers")):
                    sys.exit(f"{name} failed:\n{failure.stdout}{failure.stderr}")
                print(f"{name} cannot run {title}:\n{failure.stderr[-2000:]}", file=sys.stderr)
                del every[name], seen[name]
    medians = {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for name, runs in seen.items()
    }

    def cell(name: str, key: str) -> str:
        if key not in medians[name]:
            return ""
        values, median = [run[key] for run in seen[name]], medians[name][key]
        spread = (max(values) - min(values)) / 2 / median
        return f"{median:.{0 if median >= 100 else 1 if median >= 10 else 2}f} ±{spread:.0%}"

    print(f"\n| {title} | {' | '.join(COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 1)}")
    for name in seen:
        print(f"| {name} | {' | '.join(cell(name, key) for key in COLUMNS)} |")
    return medians


def ratios(got: dict[str, Figures]) -> None:
    def peers(engine: str, key: str) -> list[float]:
        return [it[key] for name, it in got.items() if name.startswith(engine)] or [float("nan")]

    def cost(of: str, against: str) -> float:
        return got[of]["work s"] / got[against]["work s"]

    two, one = got["2 ranks, unchecked"], got["1 rank on 1 core, unchecked"]
    lines = {
        "verdict over transformers' answer": got["2 ranks"]["total s"]
        / min(peers("transformers", "total s"))
    }
    for phase in ("prefill", "decode"):
        rate, on_four = f"{phase} tok/s", f"{phase} on 4 ranks"
        lines[f"{phase} over llama.cpp's best"] = two[rate] / max(peers("llama.cpp", rate))
        lines[f"{phase}, 2 ranks over 1 on 1 core"] = two[rate] / one[rate]
        lines[f"cost of the checks in {phase}"] = cost(on_four, f"{on_four}, unchecked")
    lines["cost of the checks, launch to verdict on 4 ranks"] = (
        got["4 ranks"]["total s"] / got["4 ranks, unchecked"]["total s"]
    )
    lines["cost of exact"] = cost("2 ranks, exact", "2 ranks")
    print("", *(f"- {name}: {ratio:.2f}" for name, ratio in lines.items()), sep="\n", flush=True)


def machine() -> None:
    program, source = STORE / "machine", Path(__file__).with_name("machine.c")
    engines.timed(["cc", "-O2", "-march=native", "-funroll-loops", "-o", program, source])
    for count in sorted({1, CORES}):
        running = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(count)]
        each = [map(float, it.communicate()[0].split()) for it in running]
        fma, dot, memory = map(sum, zip(*each, strict=True))
        print(f"- {count} cores: {fma:.0f} GFLOP/s in f32, {dot:.0f} in bf16; {memory:.0f} GB/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("models", nargs="*", default=["smollm2-135m", "qwen3-0.6b", "qwen35-0.8b"])
    args = parser.parse_args()
    STORE.mkdir(parents=True, exist_ok=True)
    models = [prepare(name) for name in args.models]
    machine()
    measure("tiny-qwen3", long_prompts(), args.rounds)
    for model in models:
        ratios(measure(model.name, trials(model, args.llama_bench), args.rounds))


if __name__ == "__main__":
    main()
