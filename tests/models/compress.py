"""Quantises a checkpoint with compressed-tensors, by rounding each weight to the nearest value.

The library works out the scales, packs the weights, writes the config and unpacks them again.
"""

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file


def scheme(preset, *targets, **weights):
    found = preset_name_to_scheme(preset, list(targets or ["Linear"]))
    found.weights = type(found.weights)(**found.weights.model_dump() | weights)
    return found


def as_modules(tensors):
    """A tree with a `Linear` for each projection. transformers' own would fuse the experts."""
    root = torch.nn.Module()
    for name, weight in tensors.items():
        *path, last, kind = name.split(".")
        if kind == "weight" and "_proj" in last:
            parent = root
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, torch.nn.Module())
                parent = getattr(parent, part)
            parent.add_module(last, torch.nn.Linear(*weight.shape[::-1], False, dtype=weight.dtype))
            getattr(parent, last).weight.data = weight
    return root


def calibrate(module):
    """A static scale of an input is set for values of up to 8."""
    scheme, weight = module.quantization_scheme, module.weight
    args, overall = scheme.weights, None
    if hasattr(module, "weight_g_idx"):
        module.weight_g_idx.copy_(torch.randperm(weight.shape[1]) // args.group_size)
        weight = weight[:, module.weight_g_idx.argsort()]
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    down, across = [*module.weight_scale.shape, 1][:2]
    blocks = weight.unflatten(1, (across, -1)).unflatten(0, (down, -1))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, overall)
    module.weight_scale.copy_(scales.view_as(module.weight_scale))
    module.weight_zero_point.data = zeros.view_as(module.weight_zero_point)
    if hasattr(module, "input_scale"):
        module.input_scale.fill_(8 / (127 if scheme.input_activations.type == "int" else 448))
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.copy_(generate_gparam(torch.tensor(0.0), torch.tensor(8.0)))


@torch.no_grad()
def compress(folder, groups):
    """Rewrites the checkpoint in `folder`, and returns its tensors as the library unpacks them."""
    tensors = load_file(folder / "model.safetensors")
    model = as_modules(tensors)
    names = list(model.state_dict())
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    # The tree has neither the head nor the routers, so they must be listed as left out.
    compressor.quantization_config.ignore = ["lm_head", "re:.*gate$"]
    compressor.compress_model(model)
    stored = {name: it for name, it in tensors.items() if name not in names} | model.state_dict()
    stored = {name: it.contiguous() for name, it in stored.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return tensors | {name: model.get_parameter(name).data for name in names}
