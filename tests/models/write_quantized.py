"""Writes the checkpoints in `quantized/` with each format's own library, or those that are named.

The same library unpacks each of them, and `right.json` has transformers' fp32 logits for those
weights. The libraries are not needed to run the tests. To run this, add them to vLLM's environment:

    pip install nvidia-modelopt==0.49.0 auto-round==0.16.1 xxhash
    PYTHONPATH=tests python tests/models/write_quantized.py
"""

import copy
import functools
import json
import shutil
import sys
import tempfile
from pathlib import Path

import made
import made_moe
import torch
import transformers
from compress import compress, scheme
from safetensors.torch import load_file

HERE = Path(__file__).parent / "quantized"
PROMPT = "A shard may cut a group."
KEPT = ["config.json", "hf_quant_config.json", "model.safetensors"]
# With 12 heads, the shards of 3 and 4 ranks begin inside the groups of 16 and 32 columns.
SHAPE = dict(hidden_size=64, num_hidden_layers=1, head_dim=8, tie_word_embeddings=True)


def dense(folder, **shape):
    config = made.dense("qwen3", 12, 4, **{**SHAPE, "intermediate_size": 160, **shape})
    made.create(folder, config, torch.bfloat16)


def experts(folder):
    shape = dict(SHAPE, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    made_moe.create(folder, made.dense("qwen3_moe", 12, 4, **shape), torch.bfloat16)


def hybrid(folder):
    shape = dict(SHAPE, head_dim=16, num_hidden_layers=2, full_attention_interval=2)
    shape.update(intermediate_size=32, mlp_only_layers=[0, 1], num_attention_heads=4)
    made_moe.qwen3_next(folder, torch.bfloat16, linear_key_head_dim=8, **shape)


def compressed_tensors(*schemes, create=dense):
    def write(folder):
        create(folder)
        return compress(folder, {f"group_{at}": it for at, it in enumerate(schemes)})

    return write


def modelopt(name, folder, **by_pattern):
    """`by_pattern` gives the modules whose paths end so the settings of another format."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    dense(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    settings = copy.deepcopy(getattr(mtq, name))
    for pattern, own in by_pattern.items():
        settings["quant_cfg"].append({"quantizer_name": f"*{pattern}.*_quantizer", "cfg": own})
    mtq.quantize(model, settings, lambda it: it(torch.arange(made.VOCAB)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    stored, unpacked = load_file(folder / "model.safetensors"), {}
    for key, values in stored.items():
        scales = stored.get(f"{key}_scale")
        if values.dtype == torch.uint8:
            packed = NVFP4QTensor((len(values), 2 * values.shape[1]), torch.float32, values)
            overall = stored[f"{key}_scale_2"]
            values = packed.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})
        elif scales is not None:
            values = from_quantized_weight(values, scales, "fp8", torch.float32)
        unpacked[key] = values
    return unpacked


def auto_round(layout, folder, **settings):
    from auto_round import AutoRound

    dense(folder / "plain")
    options = dict(bits=4, group_size=32, iters=0, disable_opt_rtn=True, device_map="cpu")
    _, written = AutoRound(str(folder / "plain"), **options | settings).quantize_and_save(
        str(folder / "out"), layout
    )
    shutil.copytree(written if isinstance(written, str) else written[0], folder, dirs_exist_ok=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=transformers.AutoRoundConfig(backend="torch")
    )
    unpacked = load_file(folder / "model.safetensors")
    for path, module in model.named_modules():
        if hasattr(module, "qweight"):
            # Its layers unpack their weights only within a product, and in the scales' type.
            module.scales = module.scales.float()
            unpacked[f"{path}.weight"] = module(torch.eye(module.infeatures)).T
    return unpacked


IN_32 = {"group_size": 32}
BY_CHANNEL = {"strategy": "channel", "group_size": None}
ZERO_POINTS = {"symmetric": False, "zp_dtype": torch.int8}
FORMATS = {
    "w4a16-reordered": compressed_tensors(scheme("W4A16_ASYM", actorder="group", **IN_32)),
    "w4a16-experts": compressed_tensors(scheme("W4A16", group_size=16), create=experts),
    "w4a16-qwen3-next": compressed_tensors(scheme("W4A16_ASYM", **IN_32), create=hybrid),
    "w8a16": compressed_tensors(scheme("W8A16", **BY_CHANNEL, **ZERO_POINTS)),
    "w8a8": compressed_tensors(scheme("W8A8")),
    "nvfp4": compressed_tensors(scheme("NVFP4")),
    "mxfp4": compressed_tensors(scheme("MXFP4")),
    "mxfp8": compressed_tensors(scheme("MXFP8")),
    "w4a16-mixed": compressed_tensors(
        scheme("W4A16", **IN_32),
        scheme("NVFP4A16", "re:.*(gate|up)_proj"),
        scheme("W8A16", "model.layers.0.mlp.down_proj", **IN_32),
        scheme("W8A8", "re:.*o_proj", **ZERO_POINTS),
    ),
    "nvfp4-modelopt": functools.partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "nvfp4-modelopt-mixed": functools.partial(
        modelopt, "NVFP4_DEFAULT_CFG", down_proj={"num_bits": (4, 3), "axis": None}
    ),
    "autoround-mixed": functools.partial(
        auto_round, "auto_round", layer_config={"model.layers.0.mlp.down_proj": {"bits": 8}}
    ),
    "autoround-zero-points": functools.partial(auto_round, "auto_round:gptqmodel", sym=False),
}


def write(name, scratch):
    unpacked = FORMATS[name](scratch)
    config = transformers.AutoConfig.from_pretrained(scratch)
    del config.quantization_config
    plain = {key: it.float().contiguous() for key, it in unpacked.items()}
    config.save_pretrained(scratch / "unpacked")
    made.save_file(plain, scratch / "unpacked/model.safetensors", {"format": "pt"})
    made.save_tokenizer(scratch)
    ids = transformers.AutoTokenizer.from_pretrained(scratch)(PROMPT)["input_ids"]
    logits = made.theirs(scratch / "unpacked", dict(prompt_token_ids=ids, token_ids=[0]))[0]

    shutil.rmtree(HERE / name, ignore_errors=True)
    (HERE / name).mkdir(parents=True)
    for file in (scratch / it for it in KEPT if (scratch / it).exists()):
        shutil.copyfile(file, HERE / name / file.name)
    right = dict(prompt=PROMPT, ids=ids, logits=[round(it, 6) for it in logits.tolist()])
    (HERE / name / "right.json").write_text(json.dumps(right) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or FORMATS:
        with tempfile.TemporaryDirectory() as scratch:
            write(name, Path(scratch))
