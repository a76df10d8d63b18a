"""Measures how far clean runs are from transformers, which is what a golden's slack must cover.

python tests/models/measure_slack.py [--prompts N] [--tokens N] MODEL...
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
import made
import torch
import transformers
from gate import ROOT, Gate
from made import make_golden

STORY = json.loads((ROOT / "manifests/llama/smollm2-135m.json").read_text())["testcases"][1]
PROMPTS = [
    "What is the capital of France?",
    STORY["prompt"],
    "Write a Python function that reverses a list.",
    "17 * 23 =",
    "Übersetze ins Englische: Der Zug fährt um acht.",
    "Tell me a story about a lighthouse.",
    "a a a a a a a a a a a a a a a a",
    "Why is the sky blue?",
]


def errors(reference, done, case):
    """For each token, the worst error among the top logits, as a fraction of their scale."""
    fed = torch.tensor([case["prompt_token_ids"] + case["token_ids"][:-1]])
    wanted = reference(fed, logits_to_keep=len(case["token_ids"])).logits[0].float()
    top, ids = wanted.topk(make_golden.TOP)
    scale = torch.maximum(top.abs().amax(-1), wanted.square().mean(-1).sqrt())
    return (made.saved(done, case["name"]).gather(-1, ids) - top).abs().amax(-1) / scale


def measure(gate, model, prompts, tokens):
    cases = [
        dict(name=f"p{at}", prompt=prompt, use_chat_template=at % 4 < 2, max_new_tokens=tokens)
        for at, prompt in enumerate(PROMPTS[:prompts])
    ]
    path = made.manifest(gate.home, "slack", model, *cases, golden=False)
    flags = ["run", path, "--save-logits", "--skip", "parity,collective,weights", "--precision"]
    runs = {name: gate.judged(*flags, name, ranks=2).exits(0) for name in make_golden.DTYPES}
    for golden, dtype in make_golden.DTYPES.items():
        reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        for ours, done in runs.items():
            if golden in ("fp32", ours):
                found = torch.cat([errors(reference, done, it) for it in done.verdict["cases"]])
                figures = f"median {found.median():.1e}, worst {found.max():.1e}"
                print(f"{model}: {ours} against {golden}, {len(found)} tokens: {figures}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--prompts", type=int, default=len(PROMPTS))
    parser.add_argument("--tokens", type=int, default=24)
    args = parser.parse_args()
    for model in args.models:
        with tempfile.TemporaryDirectory() as home:
            measure(Gate(Path(home)), model, args.prompts, args.tokens)
