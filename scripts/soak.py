#!/usr/bin/env python3
"""Makes clean, seeded runs over many models, prompts, precisions, chunk sizes and 1 to 8 ranks.

Any failure is a false alarm. The CPU kernels give the same bits however the work is split, so
against themselves the error is zero. Here the reference runs on the plain kernels, which sum in
another order and in f64, and so differ from the ranks as another device would.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TPGATE = ROOT / "target/release/tpgate"
PRECISIONS = ["fp32", "fp16", "bf16"]
RUNS_A_LAUNCH = 6
WORDS = (ROOT / "LICENSE").read_text().split()

Json = dict[str, Any]


def experts(dice: random.Random) -> Json:
    family = dice.choice(["qwen2_moe", "qwen3_moe", "qwen3_5_moe_text", "granitemoe"])
    settings = {
        "model_type": family,
        "num_experts": dice.choice([8, 11, 32, 64]),
        "num_experts_per_tok": dice.choice([1, 2, 4, 8]),
        "moe_intermediate_size": dice.choice([24, 64, 100]),
        "shared_expert_intermediate_size": dice.choice([32, 90]),
    }
    if family == "granitemoe":
        factors = {"embedding_multiplier": 12, "attention_multiplier": 0.2, "logits_scaling": 6}
        return settings | factors | {"residual_multiplier": 0.22, "intermediate_size": 64}
    if family == "qwen3_5_moe_text":
        return settings
    dense_layers = dice.choice([[], [0], [1, 2]])
    return settings | {"norm_topk_prob": dice.random() < 0.5, "mlp_only_layers": dense_layers}


def config(dice: random.Random) -> Json:
    heads, kv_heads = dice.choice([(8, 2), (9, 3), (14, 2), (28, 4), (8, 1), (12, 12)])
    return {
        "model_type": dice.choice(["llama", "qwen2", "qwen3", "qwen3_5_text"]),
        "dtype": dice.choice(PRECISIONS),
        "vocab_size": dice.choice([263, 509, 1031]),
        "hidden_size": dice.choice([64, 96, 160]),
        "intermediate_size": dice.choice([200, 256, 333]),
        "num_hidden_layers": 4,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dice.choice([16, 32, 64]),
        "attention_bias": dice.random() < 0.3,
        "tie_word_embeddings": dice.random() < 0.5,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 12,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
    }


def manifest(dice: random.Random, folder: Path, name: str, args: argparse.Namespace) -> Json:
    if (model := args.model) is None:
        model, like = str(folder / name), folder / f"{name}.config"
        like.write_text(json.dumps(config(dice) | (experts(dice) if args.experts else {})))
        seed = str(dice.randrange(1 << 30))
        synth = [str(TPGATE), "synth", "--like", str(like), "--to", model, "--seed", seed]
        subprocess.run(synth, check=True, capture_output=True)
    first = dice.randrange(len(WORDS) - 40)
    case = {
        "name": name,
        "prompt": " ".join(WORDS[first : first + dice.choice([1, 3, 10, 25])]),
        "use_chat_template": dice.random() < 0.5,
        "max_new_tokens": dice.randint(1, 10),
        "do_sample": dice.random() < 0.3,
    }
    chunk, precision = dice.choice([1, 2, 7, 16, 64]), dice.choice(PRECISIONS)
    return {"hf_id": model, "precision": precision, "prefill_chunk": chunk, "testcases": [case]}


def launch(dice: random.Random, world: int, runs: int, args: argparse.Namespace) -> Json:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        paths = [folder / f"{run}.json" for run in range(runs)]
        for path in paths:
            path.write_text(json.dumps(manifest(dice, folder, f"run{path.stem}", args)))
        command = [str(TPGATE.with_name("tpgate-launch")), "-n", str(world), *map(str, paths)]
        flags = ["--reference", args.reference, "--backend", args.backend]
        if args.experts:
            flags += ["--reduce-precision", dice.choice(PRECISIONS)]
            flags += dice.choice([[], ["--expert-parallel"]])
        done = subprocess.run(
            [*command, *flags, "--out", str(folder / "run")], capture_output=True, text=True
        )
        if done.returncode != 0:
            print(done.stdout, *(it for it in done.stderr.splitlines() if "error" in it))
        verdict: Json = json.loads((folder / "run/verdict.json").read_text())
        return verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="a real checkpoint, in place of seeded ones")
    parser.add_argument(
        "--experts",
        action="store_true",
        help="mixtures of experts, sharded and summed in every way",
    )
    parser.add_argument("--reference", default="plain")
    parser.add_argument("--backend", default="cpu")
    args = parser.parse_args()
    dice, alarms = random.Random(args.seed), 0
    worst: dict[tuple[str, str], float] = {}
    for index, first in enumerate(range(0, args.runs, RUNS_A_LAUNCH)):
        verdict = launch(dice, index % 8 + 1, min(RUNS_A_LAUNCH, args.runs - first), args)
        failed = sum(case["verdict"] != "pass" for case in verdict["cases"])
        alarms += max(failed, verdict["verdict"] != "pass")
        for case in verdict["cases"]:
            for site in case["error_over_bound"]:
                key = (case["precision"], site["op"])
                worst[key] = max(worst.get(key, 0.0), *map(float, site["ranks"]))
    print(f"{alarms} false alarms in {args.runs} runs; the worst error over its bound:")
    for precision in PRECISIONS:
        ratios = (f"{op} {it:.3f}" for (own, op), it in sorted(worst.items()) if own == precision)
        print(f"  {precision}: {', '.join(ratios)}")
    return int(alarms > 0 or not worst)


if __name__ == "__main__":
    sys.exit(main())
