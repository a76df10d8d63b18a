"""Finds the engines that the audit could only get wrong. They are told so, and not recorded."""

from typing import Any

from torch.nn import Module

from . import vllm_quantization

# The `model_type`s that tpgate reads. Any other is still recorded, for `diff`.
MODEL_TYPES = {
    "deepseek_v3",
    "gemma3",
    "gemma3_text",
    "glm4_moe",
    "gpt_oss",
    "granite",
    "granitemoe",
    "kimi_k2",
    "llama",
    "mistral",
    "qwen2",
    "qwen2_5_vl",
    "qwen2_5_vl_text",
    "qwen2_moe",
    "qwen3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_vl_moe_text",
    "qwen3_vl_text",
}


def only_for_diff(config: Any) -> str | None:
    """A warning for a model whose checkpoint the audit cannot read."""
    model_type = getattr(config, "model_type", None)
    if not model_type or model_type in MODEL_TYPES:
        return None
    return f"`tpgate audit` cannot read a {model_type!r} model, so only `tpgate diff` can judge it"


def of_model(model: Module) -> str | None:
    """Why a model under `Tap` cannot be audited, if there is a reason."""
    if any(name.endswith(".lora_A") for name, _ in model.named_modules()):
        return "the model has LoRA adapters, which its checkpoint does not; merge and save them"
    return None


def of_vllm(config: Any) -> str | None:
    """Why an engine of vLLM cannot be audited, if there is a reason."""
    parallel = config.parallel_config
    if getattr(parallel, "prefill_context_parallel_size", 1) > 1:
        return "the tap cannot follow --prefill-context-parallel-size"
    if getattr(parallel, "use_ubatching", False):
        return "the tap cannot follow the micro-batches of --enable-dbo"
    if config.load_config.load_format == "dummy":
        return "the engine's weights are random (--load-format dummy), and not its checkpoint's"
    try:
        vllm_quantization.check_config(config)
    except ValueError as why:
        return str(why)
    return None
