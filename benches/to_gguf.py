"""Converts a bf16 checkpoint to GGUF, for `llama-bench` and `llama-server`."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
}


def describe(writer: gguf.GGUFWriter, config: dict[str, Any], hybrid: bool) -> None:
    heads = config["num_attention_heads"]
    dim = config.get("head_dim", config["hidden_size"] // heads)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(dim)
    writer.add_value_length(dim)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_rope_freq_base(config.get("rope_parameters", config).get("rope_theta", 1e4))
    writer.add_rope_dimension_count(dim // 4 if hybrid else dim)
    if hybrid:
        values = config["linear_num_value_heads"]
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(config.get("linear_conv_kernel_dim", 4))
        writer.add_ssm_state_size(config["linear_key_head_dim"])
        writer.add_ssm_group_count(config["linear_num_key_heads"])
        writer.add_ssm_time_step_rank(values)
        writer.add_ssm_inner_size(values * config["linear_value_head_dim"])
        writer.add_full_attention_interval(config.get("full_attention_interval", 4))


def add_smollm_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    saved = json.loads((folder / "tokenizer.json").read_text())
    ids, special = saved["model"]["vocab"], {it["id"] for it in saved["added_tokens"]}
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([kinds[at in special] for at in range(len(ids))])
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def arrange(name: str, tensor: torch.Tensor, config: dict[str, Any], hybrid: bool) -> torch.Tensor:
    """Converts a tensor to llama.cpp's conventions."""
    if config["model_type"] == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        dim = config["hidden_size"] // config["num_attention_heads"]
        return tensor.reshape(-1, 2, dim // 2, tensor.shape[1]).transpose(1, 2).flatten(0, 2)
    if name.endswith("A_log"):
        return -tensor.float().exp()
    if hybrid and name.endswith("norm.weight") and "linear_attn" not in name:
        return tensor.float() + 1
    return tensor.squeeze(1).float() if "conv1d" in name else tensor


def convert(folder: Path, target: Path, with_tokenizer: bool = False) -> None:
    """`llama-bench` needs no tokenizer. The only one that can be added is SmolLM2's."""
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    architecture = ARCHITECTURES[config["model_type"]]
    hybrid = architecture == gguf.MODEL_ARCH.QWEN35
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    describe(writer, config, hybrid)
    if with_tokenizer:
        add_smollm_tokenizer(writer, folder)
    else:
        writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, stored in load_file(folder / "model.safetensors").items():
        tensor = arrange(name, stored, config, hybrid).contiguous()
        plain = name.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")
        known = names.get_name(plain, try_suffixes=(".weight", ".bias"))
        assert known, name
        if tensor.ndim == 2 and tensor.dtype == torch.bfloat16:
            raw = tensor.view(torch.uint8).numpy()
            writer.add_tensor(known, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(known, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
