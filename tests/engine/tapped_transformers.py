"""Taps transformers, alone or under torchrun with its own tensor parallelism.

usage: tapped_transformers.py MODEL FOLDER. Each run gets a folder, with its text in text.txt.
"""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from tpgate_tap import Tap
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

PROMPT = "What is the capital of France? Answer in one word."
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def spoiled(model, rank, path, by):
    shard = model.get_parameter(path).data.to_local()
    kept = shard.clone()
    if rank == RANK:
        shard.mul_(by)
    yield
    shard.copy_(kept)


def main(source, home):
    tokenizer = AutoTokenizer.from_pretrained(source)
    chat = [{"role": "user", "content": PROMPT}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    sharded = {"distributed_config": DistributedConfig(tp_plan="auto")} if WORLD > 1 else {}

    def run(name, **how):
        with Tap(model, home / name):
            out = model.generate(**ids, max_new_tokens=4, do_sample=False, **how)
        if RANK == 0:
            (home / name / "text.txt").write_text(tokenizer.decode(out[0]))

    plan = [("fp32", torch.float32, 1.001, 1.001), ("bf16", torch.bfloat16, 1.05, 1.25)]
    for name, dtype, mlp, attention in plan:
        model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **sharded)
        run(f"{name}-{WORLD}")
        if WORLD == 1:
            run(f"{name}-chunked", prefill_chunk_size=16)
            continue
        with spoiled(model, 1, "model.layers.14.mlp.down_proj.weight", mlp):
            run(f"{name}-mlp")
        with spoiled(model, 2, "model.layers.7.self_attn.v_proj.weight", attention):
            run(f"{name}-attention")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
