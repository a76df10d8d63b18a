"""Profiles the processor time of all ranks, from launch to exit. It needs `perf`."""

import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from engines import MPIRUN, NEW_TOKENS, RUN, UNCHECKED, Figures, Model, phases, request, timed

HERTZ = 1000
# The first pattern that is found in a sample's library and symbol gives its kind.
KINDS = {
    "products": r"cpu::avx\w+::(tile|product)|cpu::product",
    "reading weights": r"avx2::transpose|filemap|copy_\w*to_iter",
    "fresh pages": r"clear_page|init_pages|alloc_hook|fault|memcg|mem_cgroup|folio|pte|freelist",
    "copies and malloc": r"^libc.*(mem(set|move|cpy)|alloc|free|unlink_chunk)",
    "waiting and MPI": r"sched|task_switch|do_syscall|^lib(mpi|open-pal)|^mca_|^\[vdso",
    "other in tpgate": r"^tpgate",
    "the rest": r"",
}


def sampled(ranks: int, flags: list[Any], **env: str) -> Figures:
    """The milliseconds of processor time that one run spends in each of `KINDS`."""
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch) / "samples", Path(scratch) / "run"
        record = ["perf", "record", "-q", "-e", "cpu-clock", "-F", HERTZ, "-o", data]
        timed([*record, *MPIRUN, "-n", ranks, *RUN, *flags, "--out", out], **env)
        report, _ = timed(["perf", "report", "-i", data, "-q", "--stdio", "-F", "sample,dso,sym"])
    spent = dict.fromkeys(KINDS, 0.0)
    for count, place in re.findall(r"^ *(\d+) +(.*)", report.stdout, re.MULTILINE):
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, place))
        spent[kind] += 1e3 * int(count) / HERTZ
    return spent


def trials(model: Model) -> dict[str, Callable[[], Figures]]:
    """Only the verdict has the weights check, so that the other rows load the model alike."""
    every: dict[str, Callable[[], Figures]] = {}
    for phase, (prompt, new) in phases(model).items():
        flags = request(model, prompt, new)
        unchecked = [*flags, *UNCHECKED]
        every[f"{phase}, 1 rank on 1 core"] = partial(sampled, 1, unchecked, TPGATE_THREADS="1")
        every[f"{phase}, 2 ranks"] = partial(sampled, 2, unchecked)
        every[f"{phase}, 4 ranks"] = partial(sampled, 4, unchecked)
        every[f"{phase}, 4 ranks, checked"] = partial(sampled, 4, [*flags, "--skip", "weights"])
    whole = [*request(model, model.prompt, NEW_TOKENS), "--skip", "weights"]
    every["both, 2 ranks, checked"] = partial(sampled, 2, whole)
    every["both, 2 ranks, exact"] = partial(sampled, 2, [*whole, "--exact"])
    every["a verdict"] = partial(sampled, 2, request(model, model.prompt, NEW_TOKENS))
    return every
