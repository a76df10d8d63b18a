"""Small mixtures of experts that transformers itself creates. Six experts do not divide by four."""

import made
import torch
import transformers

EXPERTS = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=56)
# These are wide enough for vLLM, which divides them evenly among its ranks.
VLLM_WIDTHS = dict(moe_intermediate_size=128, shared_expert_intermediate_size=192)


def create(folder, config, *how, **saving):
    def fill(name, weight):
        if weight.dim() == 3 and "experts" in name:
            weight.normal_(std=weight.shape[-1] ** -0.5)

    made.create(folder, config, *how, fill=fill, **saving)


def qwen3_moe(folder, **options):
    """Experts are stored one by one, and the first layer is dense."""
    shape = dict(EXPERTS, num_hidden_layers=3, mlp_only_layers=[0], norm_topk_prob=True)
    create(folder, made.dense("qwen3_moe", 4, 2, **shape | options))


def qwen3_moe_fused(folder, **options):
    """Each token has one expert, so most ranks get no token while decoding."""
    shape = dict(EXPERTS, num_experts_per_tok=1, num_hidden_layers=4, decoder_sparse_step=2)
    config = made.dense("qwen3_moe", 4, 2, **shape | options)
    create(folder, config, torch.bfloat16, save_original_format=False)


def qwen2_moe(folder, **options):
    shape = dict(EXPERTS, shared_expert_intermediate_size=70)
    create(folder, made.dense("qwen2_moe", 6, 2, **shape | options))


def qwen2_moe_one_busy_expert(folder):
    """Every token goes to expert 4. It has no shared expert and no biases."""
    qwen2_moe(folder, num_experts_per_tok=1, shared_expert_intermediate_size=0, qkv_bias=False)

    def favour(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 8
        for layer in range(2):
            tensors[f"model.layers.{layer}.mlp.gate.weight"][4, 0] = 2

    made.edit_tensors(folder, favour)


def qwen3_5_moe(folder, **options):
    """As Qwen publishes it: nested, fused, and with a vision tower."""
    text = dict(made.HYBRID, **EXPERTS, shared_expert_intermediate_size=30, **options)
    del text["intermediate_size"]
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=made.QWEN3_VISION)
    kind = transformers.AutoModelForImageTextToText
    create(folder, config, torch.bfloat16, kind, save_original_format=False)


def qwen3_next(folder, *how, **options):
    """Its second layer is dense."""
    shape = dict(made.HYBRID, **EXPERTS, shared_expert_intermediate_size=30, mlp_only_layers=[1])
    shape.update(rope_parameters=dict(rope_theta=1e7, partial_rotary_factor=0.25))
    create(folder, transformers.Qwen3NextConfig(**shape | options), *how)


def qwen3_vl_moe(folder, width=24):
    """As transformers 5 saves it. By default, an expert's gate and up projections make a square."""
    text = dict(made.VL_TEXT, **EXPERTS | dict(moe_intermediate_size=width), head_dim=16)
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=made.QWEN3_VISION)
    create(folder, config, torch.bfloat16, transformers.AutoModelForImageTextToText)


def transpose_experts(tensors):
    tensors |= {name: it.mT.contiguous() for name, it in tensors.items() if ".experts." in name}


def qwen3_vl_moe_transposed(folder):
    """As Qwen publishes it. It has no square, which transformers would take as it is."""
    qwen3_vl_moe(folder, width=40)
    made.edit_tensors(folder, transpose_experts)


def granitemoe(folder, **saving):
    shape = dict(num_local_experts=6, num_experts_per_tok=3, intermediate_size=88)
    create(folder, made.dense("granitemoe", 4, 2, **shape, **made.GRANITE), **saving)


def granitemoe_new_names(folder):
    granitemoe(folder, save_original_format=False)
