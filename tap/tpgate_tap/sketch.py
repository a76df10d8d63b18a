"""Sketches, which summarise one token's row as 16 signed sums, its norm and 16 keyed sums."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

LANES = 16
SKETCH_BYTES = 4 * (2 * LANES + 1)
TOP_LOGITS = 16


def mixed(first: int, count: int) -> NDArray[np.uint32]:
    """Pseudo-random bits for each of `count` consecutive numbers."""
    key = (np.arange(count, dtype=np.uint32) + np.uint32(first) + 1) * np.uint32(0x9E3779B1)
    bits: NDArray[np.uint32] = (key ^ (key >> 15)) * np.uint32(0x85EBCA6B)
    return bits


def signs(width: int) -> torch.Tensor:
    """-1 for each column whose key has its top bit set, else 1."""
    return torch.from_numpy(np.where(mixed(0, width) >> 31, -1, 1).astype(np.float32))


@lru_cache(maxsize=16)
def weights(key: int, width: int, device: torch.device) -> torch.Tensor:
    """What each column adds to each of the 32 sums. TF32 and bf16 hold these numbers exactly."""
    fixed = torch.zeros(width, LANES, dtype=torch.float32, device="cpu")
    fixed[np.arange(width), np.arange(width) % LANES] = signs(width)
    bits = mixed(key, width * LANES).reshape(width, LANES)
    keyed = np.where(bits >> 31, -1, 1) * (96 + (bits >> 25 & 63)) / 512
    return torch.cat([fixed, torch.from_numpy(keyed.astype(np.float32))], dim=1).to(device)


def sketch(rows: torch.Tensor, key: int) -> torch.Tensor:
    """`rows` must be in fp32."""
    with torch.autocast(rows.device.type, enabled=False):
        sums = rows @ weights(key, rows.shape[1], rows.device)
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return torch.cat([sums[:, :LANES], norms, sums[:, LANES:]], dim=1)
