"""Writes LoRA adapters in the form in which PEFT saves them."""

import json

import torch
from safetensors.torch import load_file, save_file


def create(folder, checkpoint, seed=0, rank=8, alpha=12, size=0.02, targets="_proj"):
    """It has seeded matrices for each projection whose name ends in `targets`."""
    torch.manual_seed(seed)
    tensors, modules = {}, set()
    for name, weight in sorted(load_file(checkpoint / "model.safetensors").items()):
        if (path := name.removesuffix(".weight")).endswith(targets):
            modules.add(path.rpartition(".")[2])
            for half, shape in [("A", (rank, weight.shape[1])), ("B", (len(weight), rank))]:
                tensors[f"base_model.model.{path}.lora_{half}.weight"] = size * torch.randn(shape)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: it.bfloat16() for name, it in tensors.items()}, folder / "adapter_model.safetensors"
    )
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(modules),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
