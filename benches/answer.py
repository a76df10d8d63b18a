"""Generates an answer with transformers: answer.py MODEL IDS.json NEW_TOKENS DTYPE."""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def main(folder: str, prompt: str, new_tokens: str, dtype: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    ids, cache, times = torch.tensor([json.loads(Path(prompt).read_text())]), None, [time.time()]
    with torch.no_grad():
        for _ in range(int(new_tokens)):
            result = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            ids, cache = result.logits.argmax(-1), result.past_key_values
            times.append(time.time())
    print(json.dumps([times[1] - times[0], times[-1] - times[1]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
