"""Reads from a worker of vLLM what its journal says of it, and checks that the tap's hooks fit."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import vllm
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.utils import get_pp_indices
from vllm.v1.core.sched import output as scheduler

from . import arithmetic, checkpoint, facts, sites, unauditable, vllm_quantization
from .budget import Limits
from .job import Job
from .recording import Setup, Stage
from .vllm_plugin import Unrecordable, is_eager, replicas, require

# vLLM's gpt-oss has names of its own.
NAMES = {"attn": "self_attn", "embedding": "embed_tokens"}
# On a GPU, Triton's kernels may compute these. In fp32 they use TF32, unless told otherwise.
TRITON_OPS = ["attention", "deltanet", "moe"]


def shows_every_site(worker: Any) -> bool:
    """If not, its KV cache is recorded. That also serves an eager engine whose quantisation cannot
    be repeated exactly, and one whose ranks each have the residual of only some tokens."""
    model = worker.get_model()
    is_split = any(getattr(it, "use_sequence_parallel", 0) is True for it in model.modules())
    is_repeatable = vllm_quantization.of_model(model).is_repeatable
    return is_eager(worker.vllm_config) and is_repeatable and not is_split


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
    if not shows_every_site(worker):
        require(scheduler.SchedulerOutput, "preempted_req_ids")
        require(worker.model_runner, "execute_model_state")
        if config.model_config.runner_type != "generate":
            raise Unrecordable(
                "a compiled engine is recorded only if it generates; pass --enforce-eager"
            )
    try:
        return sites.find(worker.get_model(), NAMES)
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


def experts_of(config: Any) -> str:
    """How the ranks divide a block of experts."""
    parallel = config.parallel_config
    if not parallel.enable_expert_parallel:
        return "rows"
    if parallel.enable_eplb:
        return "unknown"
    return "round_robin" if parallel.expert_placement_strategy == "round_robin" else "in_order"


def replica_of(config: Any) -> dict[str, object] | None:
    """The journal's `replica`. All replicas of a mixture share one copy of its experts."""
    parallel, count = config.parallel_config, replicas(config)
    experts = (
        experts_of(config)
        if config.model_config.is_moe and parallel.data_parallel_size > 1
        else None
    )
    own = {"index": parallel.data_parallel_index, "count": count, "experts": experts}
    return own if count > 1 else None


def stage_of(config: Any) -> Stage:
    group, layers = get_pp_group(), config.model_config.get_total_num_hidden_layers()
    index, count = group.rank_in_group, group.world_size
    each = [range(*get_pp_indices(layers, at, count)) for at in range(count)]
    return Stage(index, count, each[index].start, max(map(len, each))) if count > 1 else Stage()


def setup_for(worker: Any, folder: Path, replaced: dict[str, object] | None) -> Setup:
    """`replaced` is the journal's `checkpoint`, if a trainer has replaced the weights."""
    config, group = worker.vllm_config, get_tp_group()
    model, stage = config.model_config, stage_of(config)
    rank, world = (
        stage.index * group.world_size + group.rank_in_group,
        stage.count * group.world_size,
    )
    limits, count = Limits.read(), replicas(config)
    runner = "V2" if worker.use_v2_model_runner else "V1"
    mode = "eager" if is_eager(config) else "compiled"
    return Setup(
        folder,
        rank,
        world,
        job_of(config, rank, world),
        collective=f"vllm over {dist.get_backend(group.device_group)}" if world > 1 else "none",
        limits=Limits(max(1, limits.max_tokens // count), max(1, limits.max_bytes // count)),
        checkpoint=replaced or checkpoint.describe(model.model, model.revision),
        config=checkpoint.describe_config(model.hf_config),
        facts={"vllm": vllm.__version__, "model_runner": runner, "mode": mode}
        | facts.of_vllm(config),
        # When `vllm serve` gets SIGTERM, it sends its workers SIGKILL at once.
        always_sealed=True,
        scaled_logits=True,
        stage=stage,
        replica=replica_of(config),
        weights_replaced=replaced is not None,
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
    dtype, quantized = (
        config.model_config.dtype,
        vllm_quantization.of_model(runner.get_model()).quantized,
    )
    return arithmetic.describe(
        dtype, device, fp32_scores=True, tf32_ops=tf32_ops, state_dtype=state, quantized=quantized
    )
