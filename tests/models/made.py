"""Small checkpoints that transformers itself creates, with every weight random."""

import json
import shutil
import sys

import torch
import transformers
from gate import ROOT
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

sys.path.insert(0, str(ROOT / "scripts"))
import make_golden

torch.set_grad_enabled(False)
# On small models and a busy machine, more threads spend their time waiting for each other.
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()

VOCAB = 263  # A prime.
FIRST, LAST = "<s>", "<last>"
CHAT = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}<last>{% endfor %}you:"
COMMON = dict(
    vocab_size=VOCAB,
    hidden_size=48,
    intermediate_size=200,
    num_hidden_layers=2,
    max_position_embeddings=512,
    bos_token_id=None,
    eos_token_id=None,
)
HYBRID = dict(
    COMMON,
    num_hidden_layers=4,
    num_attention_heads=6,
    num_key_value_heads=2,
    head_dim=32,
    linear_num_key_heads=4,
    linear_num_value_heads=12,
    linear_key_head_dim=16,
    linear_value_head_dim=8,
    rope_parameters=dict(
        rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[2, 1, 1]
    ),
)
VL_TEXT = dict(
    COMMON,
    num_attention_heads=4,
    num_key_value_heads=2,
    rope_parameters=dict(rope_type="default", mrope_section=[4, 2, 2], mrope_interleaved=True),
)
VISION = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=48)
QWEN3_VISION = dict(VISION, num_position_embeddings=4, patch_size=2)


def save_tokenizer(folder):
    """Saves a token for each byte. A plain prompt gets `<s>`, and `<last>` has the last id."""
    spare = [f"<{n}>" for n in range(VOCAB - 258)]
    names = [FIRST, *sorted(pre_tokenizers.ByteLevel.alphabet()), *spare, LAST]
    inner = Tokenizer(models.BPE({name: at for at, name in enumerate(names)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing(f"{FIRST} $A", None, [(FIRST, 0)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token=FIRST, eos_token=LAST, chat_template=CHAT
    ).save_pretrained(folder)


def save_as_vocab_and_merges(folder):
    """Replaces `tokenizer.json` with the files that transformers 4's slow tokenizers save."""
    saved = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token["id"] for token in saved["added_tokens"]}
    merges = [it if isinstance(it, str) else " ".join(it) for it in saved["model"]["merges"]]
    (folder / "vocab.json").write_text(json.dumps(saved["model"]["vocab"]))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    (folder / "added_tokens.json").write_text(json.dumps(added))
    (folder / "tokenizer.json").unlink()


def create(
    folder, config, dtype=torch.float32, kind=transformers.AutoModelForCausalLM, fill=None, **saving
):
    torch.manual_seed(1)
    model = kind.from_config(config)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.add_(torch.randn_like(weight), alpha=0.2)
        else:
            weight.normal_(std=max(1, weight.shape[1:].numel()) ** -0.5)
        if name.endswith("A_log"):
            # With transformers' own initial values, the state decays within a token or two.
            weight.normal_(mean=-3)
        if fill:
            fill(name, weight)
    model.to(dtype).save_pretrained(folder, **saving)
    save_tokenizer(folder)


def dense(family, heads, kv_heads, **options):
    shape = dict(COMMON, num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=16)
    return transformers.AutoConfig.for_model(family, **{**shape, **options})


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def llama(folder):
    rope = dict(rope_type="llama3", rope_theta=5e4, factor=8.0, low_freq_factor=1.0)
    rope.update(high_freq_factor=4.0, original_max_position_embeddings=64)
    options = dict(hidden_size=72, attention_bias=True, mlp_bias=True, rope_parameters=rope)
    create(folder, dense("llama", 9, 3, **options))


def llama_fp16_linear_rope(folder):
    rope = dict(rope_type="linear", rope_theta=1e4, factor=2.5)
    create(folder, dense("llama", 4, 4, rope_parameters=rope), torch.float16)


def qwen2_tied_yarn(folder):
    """Its config is spelt as transformers 4 wrote it."""
    create(folder, dense("qwen2", 14, 2, tie_word_embeddings=True))

    def older(config):
        del config["rope_parameters"]
        scaling = dict(type="yarn", factor=4.0, original_max_position_embeddings=128)
        config.update(rope_theta=1e6, rope_scaling=scaling, torch_dtype=config.pop("dtype"))

    edit_json(folder / "config.json", older)


def qwen2_28_heads(folder):
    create(folder, dense("qwen2", 28, 4))


def qwen3_bf16_indexed(folder):
    create(folder, dense("qwen3", 8, 1), torch.bfloat16, max_shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 2


def qwen3_biased_yarn(folder):
    rope = dict(rope_type="yarn", rope_theta=1e4, factor=8.0, beta_fast=8.0, truncate=False)
    rope.update(original_max_position_embeddings=64, mscale=1.0, mscale_all_dim=0.5)
    create(folder, dense("qwen3", 6, 3, attention_bias=True, rope_parameters=rope))


def qwen3_negative_logits(folder):
    """Zero padding beside a rank's part of the vocabulary would be the largest logit."""
    create(folder, dense("qwen3", 4, 2))

    def sink(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 8
        tensors["lm_head.weight"][:, 0] = -2

    edit_tensors(folder, sink)


def qwen3_5_text(folder):
    create(folder, transformers.Qwen3_5TextConfig(**HYBRID, attention_bias=True))


def qwen3_5_with_vision(folder, **text):
    """As Qwen publishes it: nested, prefixed, tied, with a vision tower and a draft head."""
    config = transformers.Qwen3_5Config(
        text_config=dict(HYBRID, tie_word_embeddings=True, **text),
        vision_config=QWEN3_VISION,
        tie_word_embeddings=True,
    )
    create(folder, config, torch.bfloat16, transformers.AutoModelForImageTextToText)
    edit_tensors(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(2, 2)}))


def qwen3_8(folder):
    """It has the further keys that Qwen3.6 and 3.8 are published with."""
    text = dict(attn_output_gate=True, mamba_ssm_dtype="float32", mtp_num_hidden_layers=1)
    qwen3_5_with_vision(folder, output_gate_type="swish", partial_rotary_factor=0.25, **text)
    edit_json(folder / "config.json", lambda config: config.update(language_model_only=False))


def qwen2_5_vl(folder):
    """As Qwen publishes it, with the text model's keys at the top. The rope's base and the norms'
    epsilon are left to the family."""
    text = dict(VL_TEXT, rope_parameters=dict(rope_type="default", mrope_section=[2, 2, 2]))
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=VISION)
    create(folder, config, torch.bfloat16, transformers.AutoModelForImageTextToText)

    def flatten(config):
        config.update(config.pop("text_config"), model_type="qwen2_5_vl")
        config.update(rope_scaling=dict(type="mrope", mrope_section=[2, 2, 2]))
        for key in ("rope_parameters", "rms_norm_eps", "layer_types"):
            del config[key]

    edit_json(folder / "config.json", flatten)
    # An epsilon shows only beside small values.
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"].mul_(0.1))


def qwen3_vl(folder):
    text = dict(VL_TEXT, head_dim=16)
    config = transformers.Qwen3VLConfig(
        text_config=text, vision_config=QWEN3_VISION, tie_word_embeddings=True
    )
    create(folder, config, torch.bfloat16, transformers.AutoModelForImageTextToText)


GRANITE = dict(
    embedding_multiplier=3.3,
    attention_multiplier=0.4,
    residual_multiplier=0.7,
    logits_scaling=6.0,
    tie_word_embeddings=True,
)


def granite(folder):
    create(folder, dense("granite", 4, 2, attention_bias=True, mlp_bias=True, **GRANITE))


def qwen3_fp8(folder, tall=128, wide=128):
    """An MLP 200 wide under 128-wide scales. The subfolder `plain` has a dequantised copy."""
    create(folder, dense("qwen3", 12, 4, hidden_size=136))
    plain = shutil.copytree(folder, folder / "plain")
    tensors, restored = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, cols = tensors[name].shape
        scales = torch.rand(-(-rows // tall), -(-cols // wide)) * 4e-3 + 1e-3
        spread = scales.repeat_interleave(tall, 0).repeat_interleave(wide, 1)[:rows, :cols]
        tensors[name] = (tensors[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"], restored[name] = scales, tensors[name].float() * spread
    edit_tensors(folder, lambda stored: stored.update(tensors))
    edit_tensors(plain, lambda stored: stored.update(restored))
    fp8 = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic")
    fp8.update(weight_block_size=[tall, wide])
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=fp8))


def qwen3_fp8_whole_blocks(folder):
    """transformers can dequantise this one itself."""
    qwen3_fp8(folder, 8, 4)
    shutil.rmtree(folder / "plain")


def qwen3_embedder(folder):
    """No head, and no `model.` before the names."""
    create(folder, dense("qwen3", 6, 2), torch.bfloat16, transformers.AutoModel)


def manifest(folder, name, model, *cases, golden=True, **fields):
    """Writes a manifest and its goldens. The first case has the manifest's name."""
    path = folder / f"{name}.json"
    cases = [{"name": name, **case} for case in cases]
    path.write_text(json.dumps({"hf_id": str(model), "testcases": cases, **fields}))
    assert not golden or make_golden.main([str(path)]) == 0
    return path


def case_of(done, name):
    return next(case for case in done.verdict["cases"] if case["name"] == name)


def saved(done, name, tensor="logits"):
    return load_file(done.folder / f"{name}.logits.safetensors")[tensor]


def theirs(folder, case):
    """transformers' fp32 logits for a judged case's tokens, in one pass with no cache."""
    model = make_golden.model_class(folder).from_pretrained(folder, dtype=torch.float32)
    fed = torch.tensor([case["prompt_token_ids"] + case["token_ids"][:-1]])
    return model(fed, use_cache=False, logits_to_keep=len(case["token_ids"])).logits[0]


def distance(ours, wanted):
    """The worst row's relative L2 error."""
    assert ours.shape == wanted.shape and ours.dtype == torch.float32
    return float(((ours - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())
