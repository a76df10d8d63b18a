"""Quantises a small checkpoint in each published format.

Each function rewrites the checkpoint, and leaves its dequantised self in the subfolder `plain`.
"""

import json
import re
import shutil

import made
import torch
from safetensors.torch import load_file, save_file

MATRIX = re.compile(r"_proj(_qkvz|_ba)?(\.weight)?$|(in|out)put_linear\.weight$")
AWQ_ORDER = {4: [0, 2, 4, 6, 1, 3, 5, 7], 8: [0, 2, 1, 3]}


def rewrite(folder, quantize, settings, own_file=None):
    """`quantize` gives a matrix's stored tensors and its dequantised value."""
    torch.manual_seed(2)
    plain = shutil.copytree(folder, folder / "plain")
    tensors = load_file(folder / "model.safetensors")
    restored = dict(tensors)
    # As in published checkpoints, one matrix is left as it is.
    for name in sorted(filter(MATRIX.search, tensors))[1:]:
        parts, restored[name] = quantize(name, tensors.pop(name).float())
        tensors |= parts
    for where, stored in [(folder, tensors), (plain, restored)]:
        stored = {name: tensor.contiguous() for name, tensor in stored.items()}
        save_file(stored, where / "model.safetensors", {"format": "pt"})
    if own_file:
        (folder / own_file).write_text(json.dumps(settings))
    else:
        made.edit_json(folder / "config.json", lambda it: it.update(quantization_config=settings))


def pack(values, bits, order=None):
    """Packs the last dimension into 32-bit words."""
    fields = values.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def integers(weight, bits, groups):
    """Returns the values, zero points and scales, each by input and output, and the result."""
    shape, top = (int(groups.max()) + 1, len(weight)), 2**bits - 1
    scales = (weight.std() * (4 + 4 * torch.rand(shape)) / top).half()
    zeros = torch.randint(top // 3, 2 * top // 3, shape)
    zeros[0, :2] = torch.tensor([0, top])
    values = ((weight.T / scales[groups]).round() + zeros[groups]).clamp(0, top)
    return values, zeros, scales, ((values - zeros[groups]) * scales[groups].float()).T


def awq(folder, bits=4, size=20):
    def quantize(name, weight):
        values, zeros, scales, restored = integers(
            weight, bits, torch.arange(weight.shape[1]) // size
        )
        parts = dict(qweight=pack(values, bits, AWQ_ORDER[bits]), scales=scales)
        parts.update(qzeros=pack(zeros, bits, AWQ_ORDER[bits]))
        return {name.removesuffix("weight") + key: it for key, it in parts.items()}, restored

    settings = dict(quant_method="awq", bits=bits, group_size=size, version="GEMM")
    rewrite(folder, quantize, dict(settings, zero_point=True, modules_to_not_convert=None))


def gptq(folder, bits=4, size=24, desc_act=False, version="gptq", own_file=None):
    has = load_file(folder / "model.safetensors").keys()

    def quantize(name, weight):
        (rows, cols), module = weight.shape, name.removesuffix("weight")
        groups = (torch.randperm if desc_act else torch.arange)(cols) // (
            size if size > 0 else cols
        )
        values, zeros, scales, restored = integers(weight, bits, groups)
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        ones = pack(torch.full_like(zeros, version == "gptq"), bits)
        parts = dict(qweight=pack(values.T, bits).T, qzeros=pack(zeros, bits) - ones, scales=scales)
        parts.update(g_idx=groups.int())
        if own_file and f"{module}bias" not in has:
            parts.update(bias=torch.zeros(rows, dtype=torch.half))
        return {module + key: it for key, it in parts.items()}, restored

    settings = dict(bits=bits, group_size=size, desc_act=desc_act, sym=False)
    if not own_file:
        settings.update(quant_method="gptq", checkpoint_format=version, dynamic={"-:.*gate$": {}})
    rewrite(folder, quantize, settings, own_file)


def fp8(folder, settings, block, shape=lambda scales: scales, suffix="_scale", own_file=None):
    """`block` has None for a whole dimension, and `shape` gives the scales as they are stored."""

    def quantize(name, weight):
        rows, cols = weight.shape[-2:]
        tall, wide = block[0] or rows, block[1] or cols
        scales = torch.rand(*weight.shape[:-2], -(-rows // tall), -(-cols // wide)) * 4e-3 + 2e-3
        spread = scales.repeat_interleave(tall, -2).repeat_interleave(wide, -1)[..., :rows, :cols]
        values = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        parts = {name: values, name + suffix: shape(scales)}
        if block == (None, None):
            parts[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.1)
        if own_file and "k_proj" in name:
            parts[name.removesuffix("weight") + "k_scale"] = torch.tensor(1.0)
        return parts, values.float() * spread

    rewrite(folder, quantize, settings, own_file)


def compressed_tensors(folder, strategy):
    weights = dict(type="float", num_bits=8, strategy=strategy, symmetric=True, dynamic=False)
    settings = dict(quant_method="compressed-tensors", format="float-quantized", ignore=["lm_head"])
    settings.update(config_groups={"group_0": dict(targets=["Linear"], weights=weights)})
    if strategy == "channel":
        return fp8(folder, settings, (1, None))
    fp8(folder, settings, (None, None), lambda scales: scales[..., 0])


def modelopt(folder):
    settings = dict(producer={"name": "modelopt"}, quantization={"quant_algo": "FP8"})
    fp8(folder, settings, (None, None), lambda it: it[..., 0, 0], own_file="hf_quant_config.json")


def blocks(folder, size=(16, 24)):
    settings = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=size)
    fp8(folder, settings, size, suffix="_scale_inv")


def square_blocks(folder):
    """These are the same whichever way a matrix is stored."""
    blocks(folder, (16, 16))
