"""Sketches: 16 signed sums and a norm, which summarise one token's row."""

import base64
import math
from functools import lru_cache

import numpy as np
import torch

LANES = 16
TOP_LOGITS = 16


@lru_cache
def signs(width: int) -> torch.Tensor:
    """-1 for each column whose key has its top bit set, else 1."""
    key = np.arange(1, width + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
    key = (key ^ (key >> 15)) * np.uint32(0x85EBCA6B)
    return torch.from_numpy(np.where(key >> 31, -1, 1).astype(np.float32))


def encode(values: torch.Tensor) -> str:
    return base64.b64encode(values.cpu().numpy().astype("<f4").tobytes()).decode()


def sketch(rows: torch.Tensor) -> str:
    """For each row, its 16 signed sums and then its norm."""
    rows = rows.float()
    count, width = rows.shape
    signed = torch.nn.functional.pad(rows * signs(width).to(rows.device), (0, -width % LANES))
    lanes = signed.reshape(count, -1, LANES).sum(1)
    return encode(torch.cat([lanes, rows.norm(dim=1, keepdim=True)], dim=1))


def top_logits(logits: torch.Tensor) -> dict[str, object]:
    """The largest logits of one token, from which `diff` measures whether a choice was close."""
    logits = logits.float()
    values, ids = logits.topk(min(TOP_LOGITS, len(logits)))
    rms = float(logits.square().mean().sqrt())
    return {
        "ids": ids.tolist(),
        "logits": encode(values),
        "rms": rms if math.isfinite(rms) else "NaN",
    }
