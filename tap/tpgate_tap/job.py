"""Records which job a rank ran in, so that a journal from another run can be told apart."""

import os
import time
from collections import Counter
from collections.abc import Mapping

from xxhash import xxh3_64_intdigest

# For each launcher: the variable that shows it started this process, the one that has its world
# size, and those that together name the job. They are in the order in which launchers nest,
# innermost first, since the id of a Slurm allocation is shared by every job that runs inside it.
LAUNCHERS = [
    ("TORCHELASTIC_RUN_ID", "WORLD_SIZE", ["TORCHELASTIC_RUN_ID"]),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ["PMIX_NAMESPACE"]),
    ("PMIX_NAMESPACE", "SLURM_STEP_NUM_TASKS", ["PMIX_NAMESPACE"]),
    ("PMI_RANK", "PMI_SIZE", ["PMI_JOBID"]),
    ("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", ["SLURM_JOB_ID", "SLURM_STEP_ID"]),
]

_opened: Counter[tuple[str | None, int, int]] = Counter()


def launcher_id(env: Mapping[str, str], world: int) -> str | None:
    """The id of the job that started all `world` ranks, if its launcher gives one."""
    for marker, size, names in LAUNCHERS:
        if marker not in env:
            continue
        # A launcher with another world size started only some of the ranks, or their parent.
        if env.get(size, str(world)) != str(world):
            return None
        # torchrun's id is "none" unless the user or --standalone sets it.
        if any(env.get(name, "") in ("", "none") for name in names):
            return None
        return " ".join(f"{name}={env[name]}" for name in names)
    return None


class Job:
    """`launched` stands in for the launcher's id, which other runs may have had too."""

    def __init__(
        self, run_id: str | None, rank: int, world: int, joined: bool, launched: str | None = None
    ) -> None:
        launched = launched or launcher_id(os.environ, world)
        # One job may open several taps, and the ranks of a real job open them in step.
        earlier = _opened[launched, rank, world] if joined or launched else None
        _opened[launched, rank, world] += 1
        self._ids = {"run_id": run_id, "launcher_id": launched, "earlier_taps": earlier}
        self._started = time.time()
        # The ranks never communicate, so their sketches' key comes from an id that they share.
        self.key = xxh3_64_intdigest((run_id or launched or "").encode()) % 2**32

    def record(self, ended: bool) -> dict[str, object]:
        """The journal's `job` record, for a recording that begins or ends now."""
        return {"started": self._started, **({"ended": time.time()} if ended else {}), **self._ids}
