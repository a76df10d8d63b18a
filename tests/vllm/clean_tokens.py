"""Audits a million tokens of correct engines, and counts the tail of the audit's comparisons.

The tokens are divided into seeded parts, each of which is one recording and one audit. A part's
result is kept in the home folder and its recording is deleted, so the study can be stopped and
resumed. A false alarm ends it with an error, and leaves that recording.
"""

import argparse
import itertools
import json
import math
import os
import random
import re
import shutil
import sysconfig
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import engine
import torch
import traffic
import transformers
from gate import GRANITE, ROOT, SMOLLM2, Gate
from rows import row
from tpgate_tap import Tap
from vllm_cpu_shim import linear

LONG = 8000
LEVELS = [5.0, 5.5, 6.0, 6.5, 7.0, 7.5]
COUNTED = re.compile(r"comparisons=(\d+) deviations=\[([^]]*)\]")


@dataclass(frozen=True)
class Part:
    engine: str
    dtype: str
    kind: str
    index: int

    def __str__(self):
        return f"{self.kind}-{self.index}-{self.engine}-{self.dtype}"

    @property
    def model(self):
        return GRANITE if self.kind == "granite" else SMOLLM2

    def requests(self, tokenizer):
        """Prose and code from anywhere in a corpus, with some of the tests' unusual requests."""
        draw = random.Random(str(self))
        code = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
        corpora = ["".join(topics.values()), "".join(path.read_text() for path in code)]

        def passage(length):
            text = draw.choice(corpora)
            start = draw.randrange(len(text) - 12 * length)
            ids = tokenizer.encode(text[start : start + 12 * length])[:length]
            return traffic.Request(ids, draw.randint(1, 6), draw.choice([0.0, 0.0, 0.8]))

        if self.kind == "long":
            return [passage(LONG) for _ in range(5)]
        requests = traffic.varied(tokenizer, 12, draw.randrange(1 << 30), longest_answer=6)
        while sum(len(it.prompt) for it in requests) < (
            10_000 if self.kind == "granite" else 19_000
        ):
            requests.append(passage(round(30 * 30 ** draw.random())))
        return requests


# Most parts are in bf16, which most engines are served in.
SHORT_PARTS = {"bfloat16": 16, "float16": 5}
PARTS = [
    Part(name, dtype, kind, index)
    for kind, name, dtype in itertools.product(
        ["long", "granite", "short"], ["transformers", "vllm"], SHORT_PARTS
    )
    for index in range(SHORT_PARTS[dtype] if kind == "short" else 1)
]


def record_transformers(part, requests, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(part.model, dtype=part.dtype)
    torch.manual_seed(part.index)
    with patch("torch.nn.functional.linear", linear), Tap(model, folder):
        for it in requests:
            ids = torch.tensor([it.prompt])
            how = {"max_new_tokens": it.max_tokens, "do_sample": it.temperature > 0}
            model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **how)


def record_vllm(part, requests, folder):
    """The second short part is tensor-parallel. The others run on one rank, in one process."""
    ranks = 3 if part.index == 1 else 1
    sizes = {"max_model_len": 8192, "max_num_batched_tokens": 1024, "tensor_parallel_size": ranks}
    recording = {"name": folder.name, "batches": [[vars(it) for it in requests]]}
    alone = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **engine.LIKE_A_GPU}
    env = alone | {"THREADS_PER_RANK": str(len(os.sched_getaffinity(0)))} if ranks == 1 else {}
    engine.record(
        folder.parent, "V1", [recording], env, model=part.model, dtype=part.dtype, **sizes
    )


def record(part, work):
    shutil.rmtree(work, ignore_errors=True)
    requests = part.requests(transformers.AutoTokenizer.from_pretrained(part.model))
    (record_vllm if part.engine == "vllm" else record_transformers)(part, requests, work / "run")
    (work / "requests").write_text(str(len(requests)))


def audit(work):
    shutil.rmtree(work / "run-1", ignore_errors=True)
    log = {"RUST_LOG": "tpgate_checker::series=debug"}
    done = Gate(work).judged("audit", "run", env=log, timeout=3600)
    assert done.code == 0, done.stdout + done.stderr[-2000:]
    cases = done.verdict["cases"]
    assert [it["verdict"] for it in cases] == ["pass"] * int((work / "requests").read_text())
    counted = COUNTED.findall(done.stderr)
    deviations = [float(it) for _, listed in counted for it in listed.split(",") if it]
    result = {
        "requests": len(cases),
        "long requests": sum(it["prompt_tokens"] >= LONG for it in cases),
        "tokens": sum(it["prompt_tokens"] + it["new_tokens"] for it in cases),
        "comparisons": sum(int(count) for count, _ in counted),
    }
    assert result["comparisons"] > result["tokens"]
    return result | {str(level): sum(it > level for it in deviations) for level in LEVELS}


def report(results):
    totals = {}
    for part, result in results.items():
        for key in ((part.engine, Path(part.model).name, part.dtype), ("all", "", "")):
            totals.setdefault(key, Counter()).update(result)
    for key, total in sorted(totals.items()):
        row(*key, *(f"{total[it]} {it}" for it in ("requests", "long requests", "tokens")))
    total = totals["all", "", ""]
    for level in LEVELS:
        allowed = 2 * math.exp(-(level**2) / 2) * total["comparisons"]
        row(f"beyond {level}", total[str(level)], f"{allowed:.2g} of {total['comparisons']} may be")
    row(f"{len(results)} of {len(PARTS)} parts")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="?", default="", help="a pattern in the parts' names")
    parser.add_argument("--home", type=Path, default=ROOT / "target/clean-tokens")
    parser.add_argument("--record-only", action="store_true", help="leave the audits for later")
    args = parser.parse_args()
    engine.install()
    stored = {part: args.home.resolve() / f"{part}.json" for part in PARTS}
    for part, file in stored.items():
        if file.exists() or not re.search(args.parts, str(part)):
            continue
        print(part, flush=True)
        if not ((work := file.with_suffix("")) / "requests").exists():
            record(part, work)
        if not args.record_only:
            file.write_text(json.dumps(audit(work)))
            shutil.rmtree(work)
    if results := {part: json.loads(it.read_text()) for part, it in stored.items() if it.exists()}:
        report(results)


if __name__ == "__main__":
    main()
