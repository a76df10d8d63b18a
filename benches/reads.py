"""Counts the bytes that all ranks read, as a multiple of the checkpoint's size."""

import argparse
import re
import tempfile
from pathlib import Path

from engines import MPIRUN, RUN, timed
from tables import table

# A shell's counters include those of the children that it has waited for.
COUNTED = ("sh", "-c", '"$@" && grep rchar /proc/$$/io', "sh")


def read_over_checkpoint(folder: Path, ranks: int, tokens: int, **env: str) -> float:
    """It counts `rchar`, so the binary, the tokenizer and MPI's own files are included."""
    manifest = '{"testcases": [{"name": "a", "max_new_tokens": 2, "prompt_token_ids": %s}]}'
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "reads.json"
        path.write_text(manifest % [5 + 7 * at % 200 for at in range(tokens)])
        flags = [path, "--model", folder, "--precision", "bf16", "--out", Path(scratch) / "run"]
        done, _ = timed([*MPIRUN, "-n", ranks, *COUNTED, *RUN, *flags], **env)
    counts = re.findall(r"rchar: (\d+)", done.stdout)
    assert len(counts) == ranks, done.stdout
    return sum(map(int, counts)) / sum(it.stat().st_size for it in folder.glob("*.safetensors"))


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
