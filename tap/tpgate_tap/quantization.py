"""Finds out whether an engine quantises its activations or its KV cache. The checkpoint says how.

The same checkpoint may run with or without that, by the kernels that the engine has chosen. So the
loaded layers are read, and each function raises `ValueError` for one that the audit does not know.
"""

from dataclasses import dataclass

import torch
from torch.nn import Module

COMPRESSED_TENSORS = "compressed-tensors"


@dataclass(frozen=True)
class Quantized:
    """Its fields are keys of the journal's `arithmetic`."""

    quantized_inputs: bool = False
    fp8_cache: bool = False
    fp8_queries: bool = False
    fused_scales: bool = False
    power_of_two_scales: bool = False


NOTHING = Quantized()


def is_only_of_weights(method: str) -> bool:
    return "awq" in method or "gptq" in method or method in ("moe_wna16", "auto-round", "mxfp4")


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
