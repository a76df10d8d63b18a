#!/usr/bin/env python3
"""Runs transformers for gpu-check: to be timed beside tpgate, or to record a tap for `audit`."""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

try:
    import torch
    from transformers import AutoModelForCausalLM
except ImportError as error:
    sys.exit(f"it cannot be imported ({error})")


def time_once(model: Any, ids: torch.Tensor, steps: int) -> tuple[float, float]:
    """Milliseconds of prefill and of decode, divided as tpgate's verdict divides them."""
    began = time.perf_counter()
    out = model.model(input_ids=ids, use_cache=True)
    out.last_hidden_state[0, -1].cpu()
    prefilled = time.perf_counter()
    for step in range(steps):
        token = model.lm_head(out.last_hidden_state[:, -1:]).argmax(-1)
        token.item()
        if step + 1 < steps:
            out = model.model(input_ids=token, past_key_values=out.past_key_values, use_cache=True)
    return 1000 * (prefilled - began), 1000 * (time.perf_counter() - prefilled)


def generate_in_graphs(model: Any, ids: torch.Tensor, steps: int) -> None:
    """With a static cache on a GPU, transformers compiles its decode step into CUDA graphs."""
    replay = torch.cuda.CUDAGraph.replay
    with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as seen:
        model.generate(ids, max_new_tokens=steps, do_sample=False, cache_implementation="static")
    if not seen.called:
        sys.exit("no CUDA graph was replayed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint's folder")
    parser.add_argument("tokens", type=int, help="the length of the prompt")
    parser.add_argument("steps", type=int, help="how many tokens to generate")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tap", help="record a tap in this folder, and time nothing")
    parser.add_argument("--graphs", action="store_true", help="record the cache under CUDA graphs")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        if args.graphs or not args.tap:
            sys.exit("PyTorch finds no GPU")
        args.device = "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    model.to(args.device)
    ids = ord("a") + torch.arange(args.tokens, device=args.device)[None] % 26
    if args.tap:
        sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tap"))
        from tpgate_tap import Tap

        with Tap(model, args.tap, cache_only=args.graphs):
            if args.graphs:
                generate_in_graphs(model, ids, args.steps)
            else:
                model.generate(ids, max_new_tokens=args.steps, do_sample=False)
        return
    with torch.inference_mode():
        # The first round warms the GPU up.
        rounds = [time_once(model, ids, args.steps) for _ in range(6)][1:]
    print(*(f"{statistics.median(times):.3f}" for times in zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
