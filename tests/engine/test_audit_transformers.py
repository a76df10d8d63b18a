"""`tpgate audit` on real transformers: each family, and every way to feed it."""

import json
import sys
from pathlib import Path

import made
import made_moe
import pytest
import torch
import transformers
from gate import ROOT
from tpgate_tap import Tap

SCRIPT = Path(__file__).with_name("transformers_traffic.py")
IDS = torch.arange(3, 43)[None]


def families(home):
    """One small checkpoint of each family, whose heads divide among two and three ranks."""
    shape = {"intermediate_size": 192, "vocab_size": 264}
    for family in ("llama", "mistral", "qwen2", "qwen3"):
        options = {"attention_bias": True} if family == "llama" else {}
        made.create(home / family, made.dense(family, 12, 6, **shape, **options))
    hybrid = made.HYBRID | shape | {"num_key_value_heads": 6, "linear_num_key_heads": 6}
    made.create(home / "qwen3_5", transformers.Qwen3_5TextConfig(**hybrid))
    return sorted(home.iterdir())


def send_traffic(gate, home, world, count, models):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={world}"] if world > 1 else []
    env = {"PYTHONPATH": f"{ROOT / 'tap'}:{ROOT / 'tests'}"}
    words = [sys.executable, *launcher, SCRIPT, home, count, *models]
    gate.command(words, env=env, timeout=3000).exits(0)


def assert_a_case_for_each_request(done, sent):
    cases = done.exits(0).verdict["cases"]
    assert [case["prompt_token_ids"] for case in cases] == [prompt for prompt, _ in sent]
    for case, (_, answer) in zip(cases, sent, strict=True):
        # The rest of a row is padding.
        assert case["token_ids"] == answer[: len(case["token_ids"])]
        assert ("output" in case["checks_run"]) == bool(answer)


def test_clean_traffic_passes_on_each_family(gate, tmp_path):
    """`scripts/audit-matrix` does this with more requests, and on two and three ranks."""
    models = families(tmp_path / "models")
    models += [f"{models[0]}:float16", f"{models[3]}:float32", f"{models[2]}:bfloat16:eager"]
    send_traffic(gate, tmp_path, 1, 20, models)
    for index in range(len(models)):
        done = gate.judged("audit", tmp_path / str(index), "--show-text")
        assert_a_case_for_each_request(done, json.loads((tmp_path / f"{index}.json").read_text()))


def audited(gate, model, work, *flags, **tap):
    folder = gate.fresh()
    with Tap(model, folder, **tap):
        work()
    done = gate.judged("audit", folder, "--show-text", *flags)
    done.recording = folder
    return done


def test_a_weight_that_changed_in_memory_is_a_fault_and_not_another_checkpoint(gate, model):
    model.model.layers[1].mlp.down_proj.weight.data *= 1.02
    audited(gate, model, lambda: model(IDS)).blames("parity", [0], layer=1, op="mlp")


@pytest.mark.parametrize(
    "maker",
    [
        made.granite,
        made.qwen2_5_vl,
        made.qwen3_vl,
        made_moe.qwen3_vl_moe_transposed,
        made_moe.qwen3_next,
    ],
)
def test_a_further_family_passes_and_a_fault_in_it_is_named(gate, maker):
    maker(folder := gate.home / "model")
    model = made.make_golden.model_class(folder).from_pretrained(folder, dtype=torch.bfloat16)

    def work():
        model.generate(IDS, max_new_tokens=4)

    assert "output" in audited(gate, model, work).exits(0).case["checks_run"]
    model.get_decoder().layers[-1].self_attn.o_proj.weight.data *= 1.02
    layer = len(model.get_decoder().layers) - 1
    audited(gate, model, work).blames("parity", [0], layer=layer, op="attention")


def test_a_recurrent_state_that_is_lost_between_steps_is_named(gate, tmp_path):
    made.qwen3_5_with_vision(tmp_path / "hybrid")
    kind = transformers.AutoModelForImageTextToText
    model = kind.from_pretrained(tmp_path / "hybrid", dtype=torch.bfloat16)
    audited(gate, model, lambda: model.generate(IDS, max_new_tokens=4)).exits(0)

    def forget():
        cache = model(IDS, use_cache=True).cache
        cache.layers[1].recurrent_states[0].zero_()
        model(IDS[:, :1], cache=cache)

    audited(gate, model, forget).blames("parity", [0], layer=1, op="deltanet", token_index=40)


def test_swapped_caches_are_named(gate, model):
    def work():
        cache = model(torch.cat([IDS, IDS.flip(1)]), use_cache=True).cache
        cache.reorder_cache(torch.tensor([1, 0]))
        model(torch.tensor([[5], [6]]), cache=cache)

    audited(gate, model, work).blames("parity", [0], layer=0, op="attention", token_index=40)


@pytest.mark.parametrize(
    "how",
    [
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"do_sample": True, "num_return_sequences": 2},
        {"repetition_penalty": 5.0},
        {"prefill_chunk_size": 39},
    ],
    ids=str,
)
def test_other_ways_to_generate_are_followed(gate, model, how):
    ids, mask = torch.cat([IDS, IDS + 9]), torch.ones(2, 40, dtype=torch.long)
    mask[1, :7] = 0
    done = audited(
        gate, model, lambda: model.generate(ids, attention_mask=mask, max_new_tokens=5, **how)
    )
    cases = done.exits(0).verdict["cases"]
    assert len(cases) == 2 * how.get("num_return_sequences", 1)
    assert cases[-1]["prompt_token_ids"] == ids[1, 7:].tolist() and len(cases[-1]["token_ids"]) == 5
    assert all("output" in case["checks_run"] for case in cases)


def test_padding_on_the_right_is_left_out(gate, model):
    mask = (torch.arange(40) < torch.tensor([[40], [11]])).long()
    done = audited(gate, model, lambda: model(IDS.expand(2, -1), attention_mask=mask)).exits(0)
    assert [len(case["prompt_token_ids"]) for case in done.verdict["cases"]] == [40, 11]


def test_what_cannot_be_followed_is_not_run(gate, model):
    unseen = model(IDS, use_cache=True).cache
    embeds = model.model.embed_tokens(IDS)
    for work in [
        lambda: model.generate(IDS, num_beams=2, max_new_tokens=3),
        lambda: model(inputs_embeds=embeds),
        lambda: model(IDS[:, :3], cache=unseen),
    ]:
        cases = audited(gate, model, work).exits(1).verdict["cases"]
        assert {case["verdict"] for case in cases} == {"not_run"}


def test_a_compiled_model_runs_eagerly_while_it_is_tapped(gate, model):
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        audited(gate, compiled, lambda: compiled(IDS)).exits(0)
        assert graphs == [] and "generate" not in vars(model)
        compiled(IDS)
    assert graphs != []


def test_autocast_is_audited_in_its_own_precision(gate, llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        done = audited(gate, model, lambda: model.generate(IDS, max_new_tokens=3))
    assert done.exits(0).case["precision"] == "bf16"


def test_a_model_without_a_head_says_that_its_logits_were_not_checked(gate, model):
    done = audited(gate, model.model, lambda: model.model(IDS)).exits(0)
    assert "no recorded logits" in done.stdout


def test_a_choice_without_its_logits_or_a_skipped_layer_is_no_pass(gate, model):
    with Tap(model, gate.home / "headless", names={"lm_head": "other"}):
        model.generate(IDS, max_new_tokens=2, do_sample=True)
    assert "gave no logits" in gate("audit", "headless").exits(1).stdout
    model.config.num_hidden_layers = 1
    assert "layer 1 attention" in audited(gate, model, lambda: model(IDS)).exits(1).case["why"]


def test_diff_accepts_a_reused_prefix_and_drafts_that_are_taken_back(gate, model):
    with Tap(model, gate.home / "plain"):
        tokens = model.generate(IDS, max_new_tokens=4)
    with Tap(model, gate.home / "cached"):
        cache = model(IDS[:, :30], use_cache=True).cache
        model.generate(IDS, max_new_tokens=4, cache=cache)
    with Tap(model, gate.home / "drafts"):
        cache = model(IDS, use_cache=True).cache
        for at in range(40, 43):
            model(torch.tensor([[1, 2]]), cache=cache)
            cache.crop(-2)
            model(tokens[:, at : at + 1], cache=cache)
    for name in ("cached", "drafts"):
        case = gate.judged("diff", "plain", name, "--show-text").exits(0).case
        assert case["prompt_token_ids"] == IDS[0].tolist()
        gate("audit", name).exits(0)
