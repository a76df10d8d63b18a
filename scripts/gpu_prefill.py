#!/usr/bin/env python3
"""Prints the milliseconds that transformers takes to prefill, which gpu-check shows with ours."""

import argparse
import statistics
import sys
import time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint's folder")
    parser.add_argument("tokens", type=int)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    try:
        import torch

        if args.device == "cuda" and not torch.cuda.is_available():
            sys.exit("PyTorch finds no GPU")
        from transformers import AutoModelForCausalLM
    except ImportError as error:
        sys.exit(f"it cannot be imported ({error})")

    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(args.model, local_files_only=True)
    # tpgate's prefill ends at the last hidden state, so the head is left out here too.
    decoder = model.to(args.device, torch.bfloat16).get_submodule("model")
    ids = torch.full((1, args.tokens), ord("a"), device=args.device)
    times = []
    with torch.inference_mode():
        for _ in range(6):
            began = time.perf_counter()
            decoder(input_ids=ids, use_cache=True).last_hidden_state[0, -1].cpu()
            times.append(time.perf_counter() - began)
    print(f"{1000 * statistics.median(times[1:]):.3f}")


if __name__ == "__main__":
    main()
