"""Benchmarks tpgate's verdict on a trained mixture of experts, beside transformers' answer."""

import json
from functools import partial

import engines
import memory
from bench import STORE, Trials, cached_checkpoint, compare, measure, with_prompt
from engines import NEW_TOKENS, PROMPT_TOKENS, ROOT, UNCHECKED, Figures

MANIFEST = ROOT / "manifests/granitemoe/granite-3.1-1b-a400m.json"
RANKS, ROUNDS = 4, 3
MARGIN = 300e6
WAYS = {"rows split": (), "expert parallel": ("--expert-parallel",)}


def main() -> None:
    STORE.mkdir(parents=True, exist_ok=True)
    model = with_prompt(MANIFEST.stem, cached_checkpoint(json.loads(MANIFEST.read_text())))
    every: Trials = {"transformers": partial(engines.transformers, model)}
    for way, flags in WAYS.items():
        every[way] = partial(engines.tpgate, model, RANKS, *flags, TPGATE_SPARE_MEMORY="0")
        every[f"{way}, unchecked"] = partial(engines.tpgate, model, RANKS, *flags, *UNCHECKED)
    # This brings the weights and transformers' code into the page cache.
    every["transformers"]()
    rounds = measure(model.name, every, ROUNDS)

    def ratios(way: str, figures: dict[str, Figures]) -> Figures:
        allowed = memory.allowance(
            model.folder, RANKS, PROMPT_TOKENS + NEW_TOKENS, *WAYS[way], margin=MARGIN
        )
        return {
            "verdict ÷ transformers' answer": figures[way]["total s"]
            / figures["transformers"]["total s"],
            "memory ÷ allowance": figures[way]["MB"] / allowed,
        }

    compare({way: [ratios(way, figures) for figures in rounds] for way in WAYS})


if __name__ == "__main__":
    main()
