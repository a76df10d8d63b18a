"""Describes an engine's libraries and settings, so that a later run can say what has changed."""

import json
import os
import re
from contextlib import suppress
from functools import cache, reduce
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_64_hexdigest

LIBRARIES = (
    "compressed-tensors",
    "deep_gemm",
    "flash-attn",
    "flashinfer-python",
    "nvidia-cublas",
    "nvidia-cublas-cu12",
    "nvidia-nccl-cu12",
    "nvidia-nccl-cu13",
    "tokenizers",
    "transformers",
    "triton",
)
# Each is a path in vLLM's config. One that a version lacks is left out.
VLLM_SETTINGS = (
    "attention_config.backend",
    "cache_config.block_size",
    "cache_config.cache_dtype",
    "cache_config.enable_prefix_caching",
    "compilation_config.cudagraph_mode",
    "lora_config.max_lora_rank",
    "model_config.dtype",
    "model_config.max_model_len",
    "model_config.quantization",
    "parallel_config.data_parallel_size",
    "parallel_config.decode_context_parallel_size",
    "parallel_config.disable_custom_all_reduce",
    "parallel_config.enable_expert_parallel",
    "parallel_config.pipeline_parallel_size",
    "parallel_config.tensor_parallel_size",
    "scheduler_config.async_scheduling",
    "scheduler_config.max_num_batched_tokens",
    "scheduler_config.max_num_seqs",
    "speculative_config.method",
    "speculative_config.num_speculative_tokens",
)
# These variables choose kernels and collectives. Any other may hold a secret or an address.
SWITCHES = re.compile(
    r"NCCL_(ALGO|PROTO|\w+_(DISABLE|ENABLE))|VLLM_(USE|ALLREDUCE|DISABLE|ENABLE|BATCH)_\w+"
)


@cache
def of_libraries() -> dict[str, str]:
    facts = {"torch": str(torch.__version__)}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            facts[name] = metadata.version(name)
    with suppress(OSError, IndexError):
        facts["driver"] = Path("/proc/driver/nvidia/version").read_text().splitlines()[0]
    return facts | {name: it for name, it in os.environ.items() if SWITCHES.fullmatch(name)}


def of_model(
    checkpoint: dict[str, object] | None, config: dict[str, object] | None
) -> dict[str, str]:
    """The arguments are the journal's records of those names."""
    facts = {f"config {key}": json.dumps(it, sort_keys=True) for key, it in (config or {}).items()}
    if checkpoint:
        facts["checkpoint"] = str(checkpoint["model"])
    if digests := (checkpoint or {}).get("digests"):
        facts["weights"] = xxh3_64_hexdigest(json.dumps(digests, sort_keys=True).encode())
    return facts


def of_vllm(config: Any) -> dict[str, str]:
    facts = {}
    for path in VLLM_SETTINGS:
        value: Any = reduce(lambda owner, name: getattr(owner, name, None), path.split("."), config)
        if value is not None:
            section, name = path.split(".")
            prefix = section.replace("config", "") if name in ("backend", "method") else ""
            facts[prefix + name] = str(getattr(value, "name", value))
    return facts
