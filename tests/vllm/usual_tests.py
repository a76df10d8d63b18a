"""The usual comparisons of a server with transformers in fp32, on the answers of a probe."""

import functools
import json

import torch
import transformers
from gate import SMOLLM2


@functools.cache
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)


@torch.inference_mode()
def compare(folder):
    """The greedy answers that differ, the greedy tokens outside the best five, the mean KL
    divergence over the listed tokens, and the mean ratio of the likeliest token's probabilities."""
    differs, outside, divergences, ratios = [], 0, [], []
    for exchange in json.loads((folder / "probe.json").read_text())["round"]["exchanges"]:
        answer, prompt = exchange["outcome"].get("answered"), exchange["request"]["prompt"]
        if not answer or not answer["tokens"]:
            continue
        listed, tokens = answer["prompt_logprobs"] + answer["logprobs"], answer["tokens"]
        fed = torch.tensor([prompt + tokens[:-1]])
        right = model()(fed, logits_to_keep=len(listed)).logits[0].log_softmax(-1)
        if not exchange["request"]["sampling"]:
            among = right[-len(tokens) :].topk(5).indices == torch.tensor(tokens)[:, None]
            differs.append(not among[:, 0].all())
            outside += int((~among.any(-1)).sum())
        for own, logprobs in zip(right, listed, strict=True):
            ids, got = (torch.tensor(it) for it in zip(*logprobs["of"], strict=True))
            p, q = own[ids].log_softmax(-1), got.log_softmax(-1)
            divergences.append((p.exp() * (p - q)).sum())
            ratios.append((own[ids[0]] - got[0]).abs().exp())
    return [
        f"{sum(differs)} of {len(differs)} texts differ",
        f"{outside} outside the best five",
        f"KL {torch.stack(divergences).mean():.2g}",
        f"ratio {torch.stack(ratios).mean():.3f}",
    ]
