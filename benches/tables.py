"""Formats the measurements as Markdown tables."""

import statistics
from collections.abc import Iterable

from engines import Figures


def cell(runs: list[Figures], key: str) -> str:
    if key not in runs[0]:
        return ""
    values = [run[key] for run in runs]
    median = statistics.median(values)
    spread = (max(values) - min(values)) / 2 / (median or 1)
    return f"{median:.{0 if median >= 100 else 1 if median >= 10 else 2}f} ±{spread:.0%}"


def table(titles: list[str], rows: Iterable[list[str]]) -> None:
    lines = [f"| {' | '.join(cells)} |" for cells in [titles, *rows]]
    print("", lines[0], f"|{'---|' * len(titles)}", *lines[1:], sep="\n", flush=True)
