"""Describes the arithmetic that an engine was asked for, from which the audit takes its bounds."""

from collections import Counter
from dataclasses import asdict

import torch

from .quantization import NOTHING, Quantized
from .sites import Sites
from .step import DTYPES

# From finest to coarsest.
PRECISIONS = [torch.float32, torch.float16, torch.bfloat16]
ALL_OPS = ["attention", "deltanet", "mlp", "moe", "logits"]


def loaded_dtype(sites: Sites) -> torch.dtype:
    """The type that a model was loaded in: that of its embedding, or else that of most of its
    matrices if theirs is finer. A few matrices in another type do not change it."""
    matrices = Counter(it.dtype for it in sites.decoder.parameters() if it.dim() > 1)
    usual = max(PRECISIONS, key=lambda dtype: matrices[dtype])
    embedding = next(sites.embed.parameters()).dtype
    return next(dtype for dtype in PRECISIONS if dtype in (usual, embedding))


def uses_tf32(device: torch.device) -> bool:
    backend = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    # Once a program has used the newer setting, PyTorch raises an error for the older one.
    newer = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    return newer == "tf32" if newer else torch.get_float32_matmul_precision() != "highest"


def sums_in_16_bits(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether cuBLAS may split a product and add up the parts in `dtype`, as it may by default."""
    if device.type != "cuda" or dtype == torch.float32:
        return False
    flag = f"allow_{DTYPES[dtype]}_reduced_precision_reduction"
    return bool(getattr(torch.backends.cuda.matmul, flag))


def has_fp32_scores(config: object) -> bool:
    """Whether transformers runs a fused attention kernel. Its eager one rounds the scores."""
    kernel = str(getattr(config, "_attn_implementation", None))
    return "eager" not in kernel and any(it in kernel for it in ("sdpa", "flash", "flex"))


def describe(
    dtype: torch.dtype,
    device: torch.device,
    fp32_scores: bool,
    tf32_ops: list[str] | None = None,
    state_dtype: torch.dtype | None = None,
    quantized: Quantized = NOTHING,
) -> dict[str, object]:
    """The journal's `model`. `tf32_ops` use TF32 whatever PyTorch's own setting is, and
    `state_dtype` is the type in which DeltaNet's state is kept between steps."""
    tf32 = ALL_OPS if uses_tf32(device) else tf32_ops or []
    arithmetic = {
        "tf32": tf32 if dtype == torch.float32 else [],
        "split_sums_in_16_bits": sums_in_16_bits(dtype, device),
        "fp32_scores": fp32_scores,
        "state": DTYPES[state_dtype or torch.float32],
        **asdict(quantized),
    }
    numerics = {"precision": DTYPES[dtype], "exact": False}
    return {"setup": {"numerics": numerics, "arithmetic": arithmetic}}
