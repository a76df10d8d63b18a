"""Reads from vLLM's loaded layers what they quantise as they run.

Each function raises `ValueError` for a layer that the audit does not know.
"""

import os
import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn import Module

from .quantization import COMPRESSED_TENSORS, NOTHING, Quantized, is_only_of_weights, unknown

METHODS = (COMPRESSED_TENSORS, "fp8", "modelopt", "modelopt_fp4", "modelopt_mixed", "gpt_oss_mxfp4")
# These match the names of vLLM's kernels, and are tried in this order. The last two kinds
# quantise their inputs as the checkpoint says, but one of them has several ways to find the scales.
KERNELS = {
    "weights": re.compile(r"Marlin|W[48]A16|^CPUFp8BlockScaled"),
    "varies": re.compile(r"^FlashInferFp8"),
    "inputs": re.compile(
        r"^(?!Humming|Aiter).*(FP8ScaledMMLinear|Fp8BlockScaledMM|Int8ScaledMMLinear|NvFp4Linear)Kernel$"
    ),
}
WEIGHT_ONLY_SCHEMES = {"CompressedTensorsWNA16"}
# These back ends for experts in MXFP4 leave the activations in 16 bits.
WEIGHT_ONLY_MXFP4 = re.compile(r"(_BF16|MARLIN|\.TRITON|\.TRITON_UNFUSED)$")
FP8_EXPERTS = {"Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoEMethod"}


@dataclass
class Found:
    quantized: Quantized = NOTHING
    # Whether each rounding follows from a block's input, so that an eager recording can be audited.
    is_repeatable: bool = True
    caches: set[bool] = field(default_factory=set)

    def note(self, **more: bool) -> None:
        self.quantized = replace(self.quantized, **{key: True for key, it in more.items() if it})

    def add_linear(self, layer: Any, owner: Any) -> None:
        """`owner` is its scheme, or else its method of quantisation."""
        if type(owner).__name__ in WEIGHT_ONLY_SCHEMES and not getattr(layer, "use_w4a8", False):
            return
        kernel = getattr(owner, "fp8_linear", None) or getattr(owner, "kernel", None)
        names = f"{type(owner).__name__}, {type(kernel).__name__}"
        kind = next((at for at, it in KERNELS.items() if it.search(type(kernel).__name__)), None)
        if kind is None or "Online" in names or "Mx" in names or torch.version.hip:
            raise unknown(names)
        if kind == "weights":
            return
        inner = getattr(kernel, "fallback", kernel)
        powers = bool(getattr(inner, "use_deep_gemm_e8m0", False))
        self.note(quantized_inputs=True, fused_scales=True, power_of_two_scales=powers)
        # One scale for a whole batch depends on the other requests in it.
        key = getattr(getattr(kernel, "config", None), "activation_quant_key", None)
        is_by_batch = key and not key.scale.static and key.scale.group_shape.is_per_tensor()
        self.is_repeatable &= kind == "inputs" and not is_by_batch

    def add_experts(self, method: Any) -> None:
        name, backend = type(method).__name__, str(getattr(method, "fp8_backend", ""))
        if "WNA16" in name or "MARLIN" in backend:
            return
        if name not in FP8_EXPERTS or "HUMMING" in backend:
            raise unknown(name)
        from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

        powers = "DEEPGEMM" in backend and is_deep_gemm_e8m0_used()
        self.note(quantized_inputs=True, power_of_two_scales=powers)
        # Fused kernels differ in what they round before they quantise it.
        self.is_repeatable = False

    def add_attention(self, attention: Any) -> None:
        self.caches.add(is_fp8 := str(attention.kv_cache_dtype).startswith("fp8"))
        if is_fp8 and torch.version.hip:
            raise unknown("ROCm's FP8")
        # Prefill attends to a prompt's own rows before they are quantised, and decode does not.
        if is_fp8 and hasattr(attention, "kv_lora_rank"):
            raise unknown("an FP8 cache of latent attention")
        has_queries = is_fp8 and getattr(attention, "query_quant", None) is not None
        self.note(fp8_cache=is_fp8, fp8_queries=has_queries)
        # Such a kernel quantises its probabilities too, in an order of its own.
        self.is_repeatable &= not has_queries


def check_config(config: Any) -> None:
    """Refuses what is known before the model is loaded."""
    method, cache = config.model_config.quantization, str(config.cache_config.cache_dtype)
    if method and method not in METHODS and not is_only_of_weights(method):
        raise unknown(method)
    # Marlin can be told to quantise the inputs of weights that are otherwise all that is quantised.
    if method and os.environ.get("VLLM_MARLIN_INPUT_DTYPE"):
        raise unknown("VLLM_MARLIN_INPUT_DTYPE")
    own = str(config.model_config.dtype).removeprefix("torch.")
    if cache not in ("auto", own, "fp8", "fp8_e4m3"):
        raise ValueError(f"the engine's KV cache is in {cache}, and the audit's is not")


def of_model(model: Module) -> Found:
    found = Found()
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        method = getattr(method, "old_quant_method", method)
        may_quantize = type(method).__name__.startswith(("CompressedTensors", "Fp8", "ModelOpt"))
        if hasattr(layer, "kv_cache_dtype") and hasattr(layer, "impl"):
            found.add_attention(layer)
        elif backend := getattr(method, "mxfp4_backend", None):
            if not WEIGHT_ONLY_MXFP4.search(str(backend)):
                raise unknown(str(backend))
        elif may_quantize and "MoE" in type(method).__name__:
            found.add_experts(method)
        elif may_quantize:
            found.add_linear(layer, getattr(layer, "scheme", None) or method)
    if len(found.caches) > 1:
        raise ValueError("only some layers have their KV cache in FP8, and the audit's all do")
    return found
