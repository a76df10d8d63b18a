"""Sliding windows, Gemma 3, gpt-oss, DeepSeek V3 and GLM-4.5 on tpgate's own ranks."""

import functools
import json

import made
import made_families as families
import pytest
import torch
import transformers
from made import make_golden
from test_logits import PROMPT

CHUNKS = [1, 7, 64]
EP = "--expert-parallel"
USUAL = [it.__name__ for it in families.USUAL]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("families")
    (home / "manifests").mkdir()
    for maker, family in families.ALL.items():
        maker(model := home / maker.__name__)
        for chunk in CHUNKS:
            fields = dict(family=family, precision="fp32", prefill_chunk=chunk, golden=chunk == 7)
            case = dict(prompt=PROMPT, max_new_tokens=5)
            made.manifest(home / "manifests", f"{maker.__name__}-{chunk}", model, case, **fields)
    return home


@functools.cache
def theirs(folder, tokens):
    config = json.loads((folder / "config.json").read_text())
    if folder.name == "gpt_oss_mxfp4":
        unpacking = dict(quantization_config=transformers.Mxfp4Config(dequantize=True))
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, **unpacking
        ).float()
    else:
        model, _ = make_golden.load(folder, config, torch.float32)
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def error_of(done, name, folder):
    case = made.case_of(done, name)
    wanted = theirs(folder, tuple(case["prompt_token_ids"] + case["token_ids"][:-1]))
    return made.distance(made.saved(done, name), wanted[-len(case["token_ids"]) :])


@pytest.mark.parametrize("sharding", [(1,), (2,), (3,), (4,), (3, EP)], ids=str)
def test_fp32_logits_are_within_1e_4_of_transformers(gate, home, sharding):
    world, *flags = sharding
    done = gate.judged("run", home / "manifests", "--save-logits", *flags, ranks=world).exits(0)
    for name in (it.__name__ for it in families.ALL):
        errors = [error_of(done, f"{name}-{chunk}", home / name) for chunk in CHUNKS]
        print(name, max(errors))
        assert max(errors) <= 1e-4, name
        assert "output" in made.case_of(done, f"{name}-7")["checks_run"]
    assert not [it for it in done.verdict["notes"] if "ignored" in it]


def test_a_cap_on_the_scores_is_applied_although_transformers_leaves_it_out(gate, monkeypatch):
    families.gemma3(model := gate.home / "model", attn_logit_softcapping=1.5)
    module = transformers.models.gemma3.modeling_gemma3
    monkeypatch.setattr(
        module,
        "eager_attention_forward",
        functools.partial(module.eager_attention_forward, softcap=1.5),
    )
    made.edit_json(model / "config.json", lambda it: it.update(attn_implementation="eager"))
    flags = ["--model", model, "--prompt", PROMPT, "--precision", "fp32", "--save-logits"]
    assert error_of(gate.judged("run", *flags, ranks=2).exits(0), "prompt", model) <= 1e-4


def test_exact_mode_gives_the_same_bits_on_any_sharding(gate, home):
    paths = [home / "manifests" / f"{name}-64.json" for name in USUAL]
    flags = ["run", *paths, "--exact", "--precision", "bf16", "--save-logits"]
    ways = [(1, []), (3, ["--chunk", 7]), (4, [EP, "--chunk", 1])]
    first, *others = (gate.judged(*flags, *more, ranks=world).exits(0) for world, more in ways)
    for name in (f"{it}-64" for it in USUAL):
        assert all(torch.equal(made.saved(first, name), made.saved(it, name)) for it in others)


@pytest.mark.parametrize(
    "name",
    [pytest.param(it, marks=[pytest.mark.long] * (it in ("mistral", "glm4_moe"))) for it in USUAL],
)
def test_controls_catch_and_blame_every_fault(gate, home, name):
    gate("synth", "--like", home / name, "--to", "synthetic").exits(0)
    table = (
        gate.judged("controls", "--model", "synthetic", "--prompt", "Hi", ranks=3).exits(0).stdout
    )
    caught = [it.split()[0].split(":")[0] for it in table.splitlines() if it.endswith("caught")]
    assert ("wrong_window" in caught) == (name in ("mistral", "gemma3", "gpt_oss"))
    assert ("no_sink" in caught) == (name == "gpt_oss")


@pytest.mark.parametrize("name", USUAL[1:])
def test_transformers_reads_what_synth_writes(gate, home, name):
    gate("synth", "--like", home / name, "--to", model := gate.home / "synthetic").exits(0)
    flags = ["--model", model, "--prompt", PROMPT, "--precision", "fp32", "--save-logits"]
    assert error_of(gate.judged("run", *flags).exits(0), "prompt", model) <= 1e-4


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("gemma3", "wrong_window", f"a sliding window of {families.WINDOW + 1} tokens"),
        ("gpt_oss_mxfp4", "no_sink", "attention leaves out its sinks"),
        ("deepseek_v3_fp8", "scale:op=attention", "1.05"),
    ],
)
def test_a_fault_is_named_with_its_cause_and_replays_from_a_pack(gate, home, name, fault, cause):
    inject = ["--inject", f"{fault}{',' if ':' in fault else ':'}rank=1,layer=0"]
    done = gate.judged("run", "--model", home / name, "--prompt", PROMPT, *inject, ranks=2)
    done.blames("parity", [1], layer=0, op="attention")
    assert cause in done.cause["message"]
    gate("pack", done.folder, "--to", "failure.pack").exits(0)
    assert "the fault reproduces" in gate("replay", "failure.pack", "--rank", 1).exits(1).stdout


def test_a_passing_run_replays_through_the_norms_after_its_blocks(gate, home):
    done = gate.judged("run", "--model", home / "gemma3", "--prompt", "Hello", ranks=2).exits(0)
    assert "all match the reference" in gate("replay", done.folder, "--rank", 1).exits(0).stdout


FP8 = dict(
    quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128]
)
YARN = dict(
    type="yarn", beta_slow=1, mscale=1.0, mscale_all_dim=1.0, original_max_position_embeddings=4096
)
DEEPSEEK = dict(
    model_type="deepseek_v3",
    hidden_size=7168,
    intermediate_size=18432,
    num_hidden_layers=61,
    ep_size=1,
    scoring_func="sigmoid",
    topk_method="noaux_tc",
    quantization_config=FP8,
)
GPT_OSS = dict(
    model_type="gpt_oss",
    vocab_size=201088,
    hidden_size=2880,
    intermediate_size=2880,
    num_attention_heads=64,
    experts_per_token=4,
    quantization_config=dict(quant_method="mxfp4"),
)
GLM = dict(
    model_type="glm4_moe",
    vocab_size=151552,
    num_attention_heads=96,
    head_dim=128,
    attention_bias=True,
)
# The sizes of some published models, each with its text model's parameters in billions.
PUBLISHED = {
    "gemma-3-1b": (
        1.0,
        dict(
            model_type="gemma3_text",
            vocab_size=262144,
            hidden_size=1152,
            intermediate_size=6912,
            num_attention_heads=4,
            num_key_value_heads=1,
            sliding_window=512,
            cache_implementation="hybrid",
        ),
    ),
    "gemma-3-4b": (
        3.9,
        dict(
            model_type="gemma3",
            text_config=dict(
                hidden_size=2560,
                intermediate_size=10240,
                num_hidden_layers=34,
                sliding_window=1024,
                rope_scaling=dict(rope_type="linear", factor=8.0),
            ),
        ),
    ),
    "gpt-oss-20b": (20.9, dict(GPT_OSS, num_hidden_layers=24, num_local_experts=32)),
    "gpt-oss-120b": (116.8, dict(GPT_OSS, num_hidden_layers=36, num_local_experts=128)),
    "DeepSeek-V3": (
        671.0,
        dict(
            DEEPSEEK,
            vocab_size=129280,
            num_attention_heads=128,
            rope_scaling=dict(YARN, factor=40, beta_fast=32),
        ),
    ),
    "Kimi-K2": (
        1026.4,
        dict(
            DEEPSEEK,
            model_type="kimi_k2",
            vocab_size=163840,
            num_attention_heads=64,
            num_key_value_heads=64,
            n_routed_experts=384,
            n_group=1,
            topk_group=1,
            first_k_dense_replace=1,
            rope_scaling=dict(YARN, factor=32.0, beta_fast=1.0),
        ),
    ),
    "GLM-4.5": (
        352.8,
        dict(
            GLM,
            hidden_size=5120,
            intermediate_size=12288,
            num_hidden_layers=92,
            n_routed_experts=160,
            moe_intermediate_size=1536,
            first_k_dense_replace=3,
            use_qk_norm=True,
        ),
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_plan_has_the_parameters_that_transformers_gives_a_published_model(gate, name):
    billions, config = PUBLISHED[name]
    (gate.home / "config.json").write_text(json.dumps(config))
    plan = json.loads(
        gate("plan", "--model", "config.json", "--world", 4, "--json").exits(0).stdout
    )
    config = (
        config | make_golden.RENAMED.get(config["model_type"], {}) | {"quantization_config": None}
    )
    with torch.device("meta"):
        text = transformers.AutoConfig.for_model(**config).get_text_config()
        model = transformers.AutoModelForCausalLM.from_config(text)
    biases = [it for key, it in model.named_buffers() if key.endswith("correction_bias")]
    count = sum(it.numel() for it in [*model.parameters(), *biases])
    assert plan["weight_bytes"] == 2 * count and round(count / 1e9, 1) == billions
    # Experts' rows are divided in blocks, so one rank may have less than a quarter.
    shares = [it["weight_bytes"] / (count / 2) for it in plan["ranks"]]
    assert sum(shares) >= 4 and max(shares) < 1.1


def test_sparse_attention_is_refused_by_the_name_of_its_key(gate):
    for model_type in ("deepseek_v3", "deepseek_v32"):
        config = PUBLISHED["DeepSeek-V3"][1] | dict(model_type=model_type, index_topk=2048)
        (gate.home / "config.json").write_text(json.dumps(config))
        assert (
            "`index_topk`" in gate("plan", "--model", "config.json", "--world", 8).exits(2).stderr
        )
