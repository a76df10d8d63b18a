"""Finds out whether an engine quantises its activations or its KV cache. The checkpoint says how.

The same checkpoint may run with or without that, by the kernels that the engine has chosen. So the
loaded layers are read, and each function raises `ValueError` for one that the audit does not know.
"""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

# These are the names of vLLM's classes. The first quantise their inputs as the checkpoint says.
FP8_KERNELS = {
    "ChannelWiseTorchFP8ScaledMMLinearKernel",
    "CutlassFP8ScaledMMLinearKernel",
    "RowWiseTorchFP8ScaledMMLinearKernel",
}
WEIGHT_ONLY_SCHEMES = {"CompressedTensorsWNA16"}
COMPRESSED_TENSORS = "compressed-tensors"


@dataclass(frozen=True)
class Quantized:
    """Its fields are keys of the journal's `arithmetic`."""

    quantized_inputs: bool = False
    fp8_cache: bool = False


NOTHING = Quantized()


def is_only_of_weights(method: str) -> bool:
    return "awq" in method or "gptq" in method or method in ("moe_wna16", "auto-round")


def unknown(what: str) -> ValueError:
    return ValueError(
        f"the engine may quantise activations in a way that the audit does not ({what})"
    )


def of_model(model: Module) -> Quantized:
    """For a model under `Tap`."""
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    if settings is None:
        return NOTHING
    method = (settings if isinstance(settings, dict) else vars(settings)).get("quant_method")
    method = str(getattr(method, "value", method))
    # transformers may have dequantised the weights as it loaded them.
    is_packed = any(it.element_size() == 1 or it.dtype == torch.int32 for it in model.parameters())
    if is_packed and method != COMPRESSED_TENSORS and not is_only_of_weights(method):
        raise unknown(method)
    has_inputs = False
    for path, module in model.named_modules():
        scheme = getattr(module, "quantization_scheme", None)
        if scheme and getattr(module, "quantization_enabled", True):
            is_linear = isinstance(module, torch.nn.Linear)
            if scheme.output_activations or (scheme.input_activations and not is_linear):
                raise unknown(f"the output or the cache of {path}")
            has_inputs |= bool(scheme.input_activations)
    return Quantized(quantized_inputs=has_inputs)


def check_vllm_config(config: Any) -> None:
    """Refuses what is known before the model is loaded."""
    method, cache = config.model_config.quantization, str(config.cache_config.cache_dtype)
    if method and method != COMPRESSED_TENSORS and not is_only_of_weights(method):
        raise unknown(method)
    # Marlin can be told to quantise the inputs of weights that are otherwise all that is quantised.
    if method and os.environ.get("VLLM_MARLIN_INPUT_DTYPE"):
        raise unknown("VLLM_MARLIN_INPUT_DTYPE")
    own = str(config.model_config.dtype).removeprefix("torch.")
    if cache not in ("auto", own, "fp8", "fp8_e4m3"):
        raise ValueError(f"the engine's KV cache is in {cache}, and the audit's is not")


def quantizes_input(layer: Any) -> bool:
    """For a layer of vLLM that has a scheme of compressed-tensors."""
    scheme, kernel = layer.scheme, getattr(layer.scheme, "fp8_linear", None)
    if type(scheme).__name__ in WEIGHT_ONLY_SCHEMES and not getattr(layer, "use_w4a8", False):
        return False
    # With one scale for each tensor, vLLM quantises the weights of fused projections again.
    is_known = type(kernel).__name__ in FP8_KERNELS and scheme.strategy == "channel"
    if not is_known or scheme.is_static_input_scheme or layer.weight.dtype != torch.float8_e4m3fn:
        raise unknown(f"{type(scheme).__name__}, {type(kernel).__name__}")
    return True


def has_fp8_cache(attention: Any) -> bool:
    if not str(attention.kv_cache_dtype).startswith("fp8"):
        return False
    if getattr(attention, "query_quant", None) is not None or torch.version.hip:
        raise unknown(f"{type(attention.impl).__name__} computes attention in FP8")
    return True


def of_vllm(model: Module) -> Quantized:
    inputs, caches = set(), set()
    for layer in model.modules():
        method = type(getattr(layer, "quant_method", None)).__name__
        if getattr(layer, "scheme", None) is not None:
            inputs.add(quantizes_input(layer))
        elif hasattr(layer, "kv_cache_dtype") and hasattr(layer, "impl"):
            caches.add(has_fp8_cache(layer))
        elif method.startswith("CompressedTensors") and "WNA16" not in method:
            raise unknown(method)
    if len(caches) > 1:
        raise ValueError("only some layers have their KV cache in FP8, and the audit's all do")
    return Quantized(quantized_inputs=any(inputs), fp8_cache=any(caches))
