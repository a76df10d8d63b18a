"""The checkpoints in `quantized/`, which each format's own library wrote and unpacked.

`write_quantized.py` made all but two. compressed-tensors wrote `w4a16-fp32` from a model in fp32,
and a script packed and unpacked `autoround-gptq`.
"""

import json
from pathlib import Path

import made
import torch

FOLDERS = {it.name: it for it in sorted((Path(__file__).parent / "quantized").iterdir())}


def right(name):
    return json.loads((FOLDERS[name] / "right.json").read_text())


def write_manifests(home, golden):
    """Each asks for its format by the first word of its name."""
    for name, folder in FOLDERS.items():
        case = dict(prompt_token_ids=right(name)["ids"], max_new_tokens=1)
        fields = dict(precision="fp32", quantization=name.split("-")[0], prefill_chunk=7)
        made.manifest(home, name, folder, case, golden=golden, **fields)


def errors(done):
    """How far each checkpoint's logits are from those of the weights that its library unpacks."""
    wanted = {name: torch.tensor([right(name)["logits"]]) for name in FOLDERS}
    return {name: made.distance(made.saved(done, name), it) for name, it in wanted.items()}
