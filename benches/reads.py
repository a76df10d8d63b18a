"""Counts the bytes that all ranks read, as a multiple of the checkpoint's size."""

import argparse
import json
import tempfile
from pathlib import Path

from engines import judged, stored_mb
from tables import table


def read_over_checkpoint(folder: Path, ranks: int, tokens: int) -> float:
    """It counts `rchar`, so the tokenizer and MPI's own files are included."""
    ids = [5 + 7 * at % 200 for at in range(tokens)]
    case = {"name": "a", "max_new_tokens": 2, "prompt_token_ids": ids}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "reads.json"
        path.write_text(json.dumps({"precision": "bf16", "testcases": [case]}))
        _, figures = judged(ranks, [path, "--model", folder])
    return figures["read MB"] / stored_mb(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    folder, lengths = parser.parse_args().checkpoint, (64, 512, 4096)
    rows = [
        [str(ranks), *(f"{read_over_checkpoint(folder, ranks, it):.2f}" for it in lengths)]
        for ranks in (4, 8)
    ]
    table(["ranks", *(f"{tokens} tokens" for tokens in lengths)], rows)


if __name__ == "__main__":
    main()
