"""Benchmarks tpgate, llama.cpp and transformers, interleaved in one run on the same cores.

Prints Markdown: each figure's median, and its spread (half the range, over the median). A ratio is
taken within each round.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import engines
import ratios
import samples
from engines import CORES, PROMPT_TOKENS, ROOT, TPGATE, UNCHECKED, Figures, Model
from huggingface_hub import snapshot_download
from ratios import Round
from tables import cell, table
from to_gguf import convert
from tokenizers import Tokenizer

STORE = ROOT / "target/bench"
MOE = "granite-3.1-1b-a400m"
MODELS = ["smollm2-135m", "qwen3-0.6b", "qwen35-0.8b", "qwen3-8b-thin", MOE]
COLUMNS = ["total s", "work s", "prefill tok/s", "decode tok/s", "MB", "read MB"]
LIMITS = ["f32 GFLOP/s", "bf16 GFLOP/s", "fresh pages GB/s", "reading GB/s"]
Trials = dict[str, Callable[[], Figures]]


def cached_checkpoint(manifest: dict[str, str]) -> Path:
    wanted = ["*.json", "*.safetensors"]
    revision = manifest["hf_revision"]
    return Path(
        snapshot_download(
            manifest["hf_id"], revision=revision, allow_patterns=wanted, ignore_patterns="*/*"
        )
    )


def with_prompt(name: str, folder: Path) -> Model:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # The prompt ends inside a sentence, so that a real model has something to continue.
    ids = tokenizer.encode(" ".join((ROOT / "LICENSE").read_text().split())).ids[:PROMPT_TOKENS]
    model = Model(
        name, folder, tokenizer.decode(ids), STORE / f"{name}.json", STORE / f"{name}.gguf"
    )
    model.ids.write_text(json.dumps(ids))
    return model


def prepare(name: str) -> Model:
    folder = STORE / name
    if name == "smollm2-135m":
        folder = cached_checkpoint(json.loads((ROOT / f"manifests/llama/{name}.json").read_text()))
    elif name == MOE:
        manifest = json.loads((ROOT / f"manifests/granitemoe/{name}.json").read_text())
        return with_prompt(name, cached_checkpoint(manifest))
    elif not folder.exists():
        places = [ROOT / "benches/shapes" / name, ROOT / "manifests/synthetic/shapes" / name]
        like = next(filter(Path.exists, places), places[-1]) / "config.json"
        engines.timed([TPGATE, "synth", "--like", like, "--to", folder])
    model = with_prompt(name, folder)
    if not model.gguf.exists():
        convert(folder, model.gguf)
    return model


def trials(model: Model, llama: str) -> Trials:
    ours, work = partial(engines.tpgate, model), partial(engines.work, model)
    every: Trials = {
        # These come first in each round, so that every ratio to them is from the same minutes.
        "1 core's limits": partial(limits, 1),
        "the machine's limits": partial(limits, CORES),
        "1 rank on 1 core, unchecked": partial(ours, 1, *UNCHECKED, TPGATE_THREADS="1"),
        "1 rank, unchecked": partial(ours, 1, *UNCHECKED),
        "2 ranks, unchecked": partial(ours, 2, *UNCHECKED),
        "2 ranks": partial(ours, 2),
        "2 ranks, exact": partial(ours, 2, "--exact"),
        "4 ranks, no spare memory": partial(ours, 4, TPGATE_SPARE_MEMORY="0"),
    }
    for phase, (prompt, new) in engines.phases(model).items():
        every[f"{phase} on 4 ranks, unchecked"] = partial(work, 4, prompt, new, *UNCHECKED)
        every[f"{phase} on 4 ranks"] = partial(work, 4, prompt, new)
    if model.gguf.exists():
        every["llama.cpp"] = partial(engines.llama, model, llama, 0)
        every["llama.cpp, flash attention"] = partial(engines.llama, model, llama, 1)
    return every | {"transformers": partial(engines.transformers, model)}


def limits(cores: int) -> Figures:
    done, _ = engines.timed([STORE / "machine"], OMP_NUM_THREADS=str(cores))
    return dict(zip(LIMITS, map(float, done.stdout.split()), strict=True))


def measure(title: str, every: Trials, count: int, columns: list[str] = COLUMNS) -> list[Round]:
    rounds: list[Round] = [{} for _ in range(count)]
    for figures in rounds:
        for name in list(every):
            try:
                figures[name] = every[name]()
            except subprocess.CalledProcessError as failure:
                if not name.startswith(("llama", "transformers")):
                    sys.exit(f"{name} failed:\n{failure.stdout}{failure.stderr}")
                print(f"{name} cannot run {title}:\n{failure.stderr[-2000:]}", file=sys.stderr)
                del every[name]
    rows = {name: [figures[name] for figures in rounds] for name in every}
    cells = ([name, *(cell(runs, key) for key in columns)] for name, runs in rows.items())
    table([title, *columns], cells)
    return rounds


def compare(columns: dict[str, list[Figures]]) -> None:
    names = dict.fromkeys(name for rounds in columns.values() for name in rounds[0])
    rows = ([name, *(cell(rounds, name) for rounds in columns.values())] for name in names)
    table(["ratio", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="sample tpgate with perf instead")
    parser.add_argument("models", nargs="*", default=MODELS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if args.profile and not shutil.which("perf"):
        parser.error("--profile needs perf, which Debian has in linux-perf")
    STORE.mkdir(parents=True, exist_ok=True)
    models = [prepare(name) for name in args.models]
    if args.profile:
        for model in models:
            measure(f"{model.name}, ms", samples.trials(model), args.rounds, list(samples.KINDS))
        return
    flags = ["-O2", "-march=native", "-funroll-loops", "-fopenmp"]
    engines.timed(["cc", *flags, "-o", STORE / "machine", Path(__file__).with_name("machine.c")])
    # This brings transformers' code into the page cache, and has Python cache its bytecode.
    engines.transformers(models[0])
    for model in models:
        engines.work(model, 1, "a", 1, *UNCHECKED)
        rounds = measure(model.name, trials(model, args.llama_bench), args.rounds, COLUMNS + LIMITS)
        compare({model.name: [ratios.of_model(model, figures) for figures in rounds]})


if __name__ == "__main__":
    main()
