"""Small checkpoints of transformers' own with sliding windows, sinks or latent attention."""

import functools

import made
import made_moe
import made_quantized
import torch
import transformers

WINDOW = 12
GROUPED = dict(
    num_hidden_layers=3,
    first_k_dense_replace=1,
    n_routed_experts=12,
    n_group=4,
    topk_group=2,
    num_experts_per_tok=3,
    moe_intermediate_size=32,
    routed_scaling_factor=2.5,
)
LATENT = dict(
    q_lora_rank=40, kv_lora_rank=24, qk_rope_head_dim=8, qk_nope_head_dim=16, v_head_dim=12
)


def mistral(folder, **options):
    made.create(folder, made.dense("mistral", 4, 2, **dict(sliding_window=WINDOW) | options))


def qwen2_window(folder):
    """Only its second layer slides."""
    options = dict(use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1)
    made.create(folder, made.dense("qwen2", 4, 2, **options))
    made.edit_json(folder / "config.json", lambda config: config.pop("layer_types"))


def qwen2_moe_window(folder):
    """Only its first layer slides."""
    made_moe.qwen2_moe(folder, use_sliding_window=True, sliding_window=WINDOW)
    made.edit_json(folder / "config.json", lambda config: config.pop("layer_types"))


def qwen3_moe_window(folder):
    made_moe.qwen3_moe(folder, use_sliding_window=True, sliding_window=WINDOW)


GEMMA = dict(
    num_hidden_layers=3,
    sliding_window=WINDOW,
    sliding_window_pattern=2,
    query_pre_attn_scalar=24,
    rope_scaling=dict(rope_type="linear", factor=8.0),
)


def gemma3(folder, **options):
    made.create(folder, made.dense("gemma3_text", 4, 2, **GEMMA | options))


def gemma3_capped(folder):
    gemma3(folder, final_logit_softcapping=2.0)


def gemma3_with_vision(folder):
    """As Google publishes it: nested, in transformers 4's spelling, and without what is usual."""
    text = made.dense("gemma3_text", 8, 4, **GEMMA)
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    vision.update(image_size=4, patch_size=2)
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    made.create(folder, config, torch.bfloat16, transformers.AutoModelForImageTextToText)

    def shorten(config):
        kept = [*made.COMMON, *GEMMA, "model_type", "head_dim"]
        config["text_config"] = {
            key: it for key, it in config["text_config"].items() if key in kept
        } | GEMMA
        del config["tie_word_embeddings"]

    made.edit_json(folder / "config.json", shorten)


def gpt_oss(folder, **options):
    """The limit is low enough to clamp many values. Each expert's down projection is a square."""

    def fill(name, weight):
        if name.endswith("sinks"):
            weight.normal_(mean=2)
        elif "experts" in name:
            weight.normal_(std=weight.shape[1] ** -0.5 if weight.dim() == 3 else 0.2)

    shape = dict(hidden_size=64, intermediate_size=64, num_local_experts=6, num_experts_per_tok=2)
    shape.update(sliding_window=WINDOW, swiglu_limit=1.5, max_position_embeddings=131072)
    made.create(folder, made.dense("gpt_oss", 4, 2, **shape | options), fill=fill)


def gpt_oss_mxfp4(folder):
    """As OpenAI publishes it. transformers unpacks it by itself."""
    gpt_oss(folder, intermediate_size=96, hidden_size=192)

    def pack(tensors):
        for name in [it for it in tensors if it.endswith(("gate_up_proj", "down_proj"))]:
            experts, cols, rows = tensors.pop(name).shape
            random = functools.partial(torch.randint, dtype=torch.uint8)
            tensors[f"{name}_blocks"] = random(256, (experts, rows, cols // 32, 16))
            tensors[f"{name}_scales"] = random(120, 123, (experts, rows, cols // 32))

    made.edit_tensors(folder, pack)
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    published = dict(experts_per_token=2, initial_context_length=4096)
    published["quantization_config"] = dict(quant_method="mxfp4", modules_to_not_convert=kept)
    made.edit_json(folder / "config.json", lambda config: config.update(published))


def with_grouped_router(folder, config):
    """It gets a bias for its routers, and a layer for multi-token prediction."""
    made_moe.create(folder, config)

    def complete(tensors):
        for name in [it for it in tensors if it.endswith("e_score_correction_bias")]:
            tensors[name].normal_(std=0.1)
        tensors[f"model.layers.{config.num_hidden_layers}.eh_proj.weight"] = torch.ones(2, 2)

    made.edit_tensors(folder, complete)


def deepseek_v3(folder, **options):
    rope = dict(rope_type="yarn", rope_theta=1e4, factor=8.0, mscale=1.0, mscale_all_dim=1.0)
    rope.update(original_max_position_embeddings=64)
    shape = dict(made.COMMON, **GROUPED, **LATENT, num_attention_heads=4, num_key_value_heads=4)
    with_grouped_router(
        folder, transformers.DeepseekV3Config(**shape | dict(rope_parameters=rope) | options)
    )


def deepseek_v3_fp8(folder):
    deepseek_v3(folder)
    made_quantized.blocks(folder, (24, 16))


def deepseek_v3_unusual(folder):
    """One projection gives its queries, and its values are wider than its keys."""
    options = dict(q_lora_rank=None, v_head_dim=32, rope_interleave=False, attention_bias=True)
    deepseek_v3(folder, n_shared_experts=2, norm_topk_prob=False, rms_norm_eps=1e-3, **options)


def kimi_k2(folder):
    deepseek_v3(folder, n_group=1, topk_group=1)
    published = dict(model_type="kimi_k2", scoring_func="sigmoid", topk_method="noaux_tc")
    published.update(moe_layer_freq=1, seq_aux=True, aux_loss_alpha=0.001)
    made.edit_json(folder / "config.json", lambda config: config.update(published))


def glm4_moe(folder, **options):
    shape = dict(GROUPED, attention_bias=True, use_qk_norm=True, n_group=1, topk_group=1)
    with_grouped_router(folder, made.dense("glm4_moe", 4, 2, **shape | options))


# One checkpoint of each kind, and then the others, with the family that each is.
USUAL = {
    mistral: "mistral",
    gemma3: "gemma3",
    gpt_oss: "gpt_oss",
    deepseek_v3: "deepseek_v3",
    glm4_moe: "glm4_moe",
}
ALL = USUAL | {
    qwen2_window: "qwen2",
    qwen2_moe_window: "qwen2_moe",
    qwen3_moe_window: "qwen3_moe",
    gemma3_capped: "gemma",
    gemma3_with_vision: "gemma3",
    gpt_oss_mxfp4: "gpt_oss",
    deepseek_v3_fp8: "deepseek_v3",
    deepseek_v3_unusual: "deepseek_v3",
    kimi_k2: "kimi_k2",
}
