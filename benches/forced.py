"""The peer of the audit and the probe: forced.py MODEL ANSWERS.json.

transformers runs in fp32 through each request's own tokens, and gives the logprobs of the positions
from the request's `first` on. It prints its processor time, which leaves out imports and loading.
"""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


@torch.no_grad()
def main(folder: str, answers: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    began = time.process_time()
    for it in json.loads(Path(answers).read_text()):
        ids = torch.tensor([(it["prompt"] + it["tokens"])[:-1]])
        rows = ids.shape[1] - it.get("first", len(it["prompt"]) - 1)
        model(ids, use_cache=False, logits_to_keep=rows).logits.log_softmax(-1).topk(20)
    print(time.process_time() - began)


if __name__ == "__main__":
    main(*sys.argv[1:])
