"""Reads from a worker of vLLM what its journal says of it, and checks that the tap's hooks fit."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import vllm
from vllm.distributed import get_tp_group
from vllm.v1.core.sched import output as scheduler

from . import arithmetic, checkpoint, quantization, sites, unauditable
from .budget import Limits
from .job import Job
from .recording import Setup
from .vllm_plugin import Unrecordable, is_eager, replicas, require

# On a GPU, Triton's kernels may compute these. In fp32 they use TF32, unless told otherwise.
TRITON_OPS = ["attention", "deltanet", "moe"]


def find_sites(worker: Any) -> sites.Sites:
    """Raises `Unrecordable` unless the worker can be recorded and audited."""
    require(worker, "model_runner", "get_model", "use_v2_model_runner", "vllm_config", "device")
    config = worker.vllm_config
    if why := unauditable.of_vllm(config):
        raise Unrecordable(why)
    require(worker, "execute_model", "sample_tokens", "compile_or_warm_up_model", "shutdown")
    require(worker, "determine_available_memory")
    require(scheduler.SchedulerOutput, "scheduled_new_reqs", "scheduled_cached_reqs")
    require(scheduler.SchedulerOutput, "finished_req_ids", "total_num_scheduled_tokens")
    require(scheduler.NewRequestData, "req_id", "prompt_token_ids", "block_ids", "mm_features")
    require(scheduler.CachedRequestData, "req_ids", "new_block_ids", "resumed_req_ids")
    if worker.use_v2_model_runner:
        from vllm.v1.worker.gpu.input_batch import InputBatch

        require(worker.model_runner, "prepare_inputs", "sample")
        require(InputBatch, "req_ids", "query_start_loc", "input_ids", "positions")
        require(InputBatch, "logits_indices")
    else:
        require(worker.model_runner, "_prepare_inputs", "_sample", "input_batch", "input_ids")
        require(worker.model_runner, "positions", "discard_request_mask")
    if quantization.of_vllm(worker.get_model()) != quantization.NOTHING and not is_eager(config):
        raise Unrecordable(
            "an engine that quantises its activations or its KV cache is recorded only if it is "
            "eager; pass --enforce-eager"
        )
    if not is_eager(config):
        require(scheduler.SchedulerOutput, "preempted_req_ids")
        require(worker.model_runner, "execute_model_state")
        if config.model_config.runner_type != "generate":
            raise Unrecordable(
                "a compiled engine is recorded only if it generates; pass --enforce-eager"
            )
    try:
        return sites.find(worker.get_model(), {})
    except ValueError:
        name = type(worker.get_model()).__name__
        raise Unrecordable(f"the tap does not know the layers of {name}") from None


def job_of(config: Any, rank: int, world: int) -> Job:
    parallel = config.parallel_config
    # Each node, and each rank of an external launcher, makes a config with an id of its own.
    if getattr(parallel, "nnodes_within_dp", 1) > 1:
        return Job(None, rank, world, True, f"vllm on port {parallel.master_port}")
    if parallel.distributed_executor_backend == "external_launcher":
        return Job(None, rank, world, True)
    return Job(f"vllm-{config.instance_id}", rank, world, True)


def setup_for(worker: Any, folder: Path) -> Setup:
    config, group = worker.vllm_config, get_tp_group()
    rank, world, model = group.rank_in_group, group.world_size, config.model_config
    limits, count = Limits.read(), replicas(config)
    runner = "V2" if worker.use_v2_model_runner else "V1"
    return Setup(
        folder,
        rank,
        world,
        job_of(config, rank, world),
        collective=f"vllm over {dist.get_backend(group.device_group)}" if world > 1 else "none",
        limits=Limits(max(1, limits.max_tokens // count), max(1, limits.max_bytes // count)),
        checkpoint=checkpoint.describe(model.model, model.revision),
        config=checkpoint.describe_config(model.hf_config),
        facts={"vllm": vllm.__version__, "model_runner": runner},
        # When `vllm serve` gets SIGTERM, it sends its workers SIGKILL at once.
        always_sealed=True,
        scaled_logits=True,
    )


def most_logits(config: Any, tokens: int) -> int:
    """How many logits a step of this many tokens can have."""
    drafts = getattr(config.speculative_config, "num_speculative_tokens", 0)
    rows = min(config.scheduler_config.max_num_seqs * (1 + drafts), tokens)
    return int(rows * config.model_config.get_vocab_size())


def arithmetic_of(config: Any, runner: Any, device: torch.device) -> dict[str, object]:
    """The journal's `model`. The KV cache must have been planned."""
    has_tf32 = device.type == "cuda" and os.environ.get("TRITON_F32_DEFAULT") != "ieee"
    specs = [group.kv_cache_spec for group in runner.kv_cache_config.kv_cache_groups]
    # A recurrent layer keeps the convolution's inputs, and then its state.
    state = next((spec.dtypes[-1] for spec in specs if hasattr(spec, "dtypes")), None)
    tf32_ops = TRITON_OPS if has_tf32 else None
    dtype, quantized = config.model_config.dtype, quantization.of_vllm(runner.get_model())
    return arithmetic.describe(
        dtype, device, fp32_scores=True, tf32_ops=tf32_ops, state_dtype=state, quantized=quantized
    )
