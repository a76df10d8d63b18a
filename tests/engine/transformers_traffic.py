"""Sends varied requests through tapped transformers, alone or under torchrun.

usage: transformers_traffic.py HOME COUNT MODEL[:DTYPE[:ATTENTION]]...
Each model is recorded into a numbered folder under HOME, and what was sent is written beside it.
"""

import copy
import json
import os
import sys
from pathlib import Path

import torch
import traffic
import transformers
from tpgate_tap import Tap

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def generate(model, requests, **how):
    """One batch, padded on the left. Returns each request's prompt and answer."""
    width = max(len(request.prompt) for request in requests)
    rows = [[0] * (width - len(it.prompt)) + it.prompt for it in requests]
    mask = [[0] * (width - len(it.prompt)) + [1] * len(it.prompt) for it in requests]
    first = requests[0]
    out = model.generate(
        torch.tensor(rows),
        attention_mask=torch.tensor(mask),
        max_new_tokens=first.max_tokens,
        do_sample=first.temperature > 0,
        pad_token_id=0,
        **how,
    )
    return [(it.prompt, row[width:].tolist()) for it, row in zip(requests, out, strict=True)]


def reusing_a_prefix(model, requests):
    """The first request is only prefilled, and the others go on from copies of its cache."""
    prefix = requests[0].prompt
    cache = transformers.DynamicCache(config=model.config)
    model(torch.tensor([prefix]), cache=cache, use_cache=True)
    longer = [traffic.Request(prefix + it.prompt[:20], it.max_tokens, 0) for it in requests[1:]]
    return [(prefix, [])] + [generate(model, [it], cache=copy.deepcopy(cache))[0] for it in longer]


def packed(model, requests):
    ids = [token for request in requests for token in request.prompt]
    positions = [at for request in requests for at in range(len(request.prompt))]
    model(torch.tensor([ids]), position_ids=torch.tensor([positions]), use_cache=False)
    return [(request.prompt, []) for request in requests]


def one_by_one(**how):
    return lambda model, requests: [generate(model, [it], **how)[0] for it in requests]


def send(model, requests):
    ways = [generate, one_by_one(prefill_chunk_size=7), reusing_a_prefix]
    # A recurrent layer of transformers can neither go back nor tell packed sequences apart.
    if "linear_attention" not in (getattr(model.config, "layer_types", None) or []):
        ways += [packed, one_by_one(prompt_lookup_num_tokens=3)]
    groups = [requests[at : at + 4] for at in range(0, len(requests), 4)]
    return [sent for at, group in enumerate(groups) for sent in ways[at % len(ways)](model, group)]


def main(home, count, models):
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for index, spec in enumerate(models):
        source, dtype, attention = [*spec.split(":"), None, None][:3]
        plan = transformers.distributed.DistributedConfig(tp_plan="auto") if WORLD > 1 else None
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            dtype=dtype or "bfloat16",
            attn_implementation=attention,
            distributed_config=plan,
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        requests = traffic.varied(tokenizer, count, index, longest_answer=6)
        torch.manual_seed(index)
        with Tap(model, home / str(index)):
            sent = send(model, requests)
        if RANK == 0:
            (home / f"{index}.json").write_text(json.dumps(sent))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
