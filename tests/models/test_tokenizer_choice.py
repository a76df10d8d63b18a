"""Each branch by which transformers' `AutoTokenizer` picks and patches a tokenizer, against it."""

import functools
import itertools
import json
import shutil
from pathlib import Path

import made
import made_moe
import pytest
import transformers
import varied
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

# Every class splits this differently.
PROMPT = " It's 12345 cafe\u0301 हिन्दी  WE'LL the<s> License?!\n\n[PAD]x"
DECLARED = [None, "PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2TokenizerFast"]
DECLARED += ["Qwen3_5Tokenizer", "LlamaTokenizerFast"]
OWN_CODE = {"auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}}
HYBRID = made.HYBRID | {"num_hidden_layers": 2, "full_attention_interval": 2}
SHAPES = {
    **{name: {} for name in ("llama", "mistral", "qwen2", "qwen3", "granitemoe")},
    "qwen2_moe": made_moe.EXPERTS | {"shared_expert_intermediate_size": 8},
    "qwen3_moe": made_moe.EXPERTS,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | made_moe.EXPERTS | {"shared_expert_intermediate_size": 8},
}


def create(folder, model_type, vocabulary=varied.VOCAB):
    shape = SHAPES[model_type] | {"vocab_size": vocabulary}
    made.create(folder, made.dense(model_type, 6, 2, **shape))
    (folder / "chat_template.jinja").unlink()
    return folder


def same_ids(gate, model, saved, settings=None, **config):
    """Both tokenise the prompt alike. `model` is a name in the working folder."""
    folder = gate.home / model
    plain = (folder / "config.json").read_text()
    made.edit_json(folder / "config.json", lambda it: it.update(config))
    (folder / "tokenizer.json").write_text(saved)
    varied.write(folder / "tokenizer_config.json", settings or {})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(gate.home)
        theirs = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    words = ["run", "--model", model, f"--prompt={PROMPT}", "--max-new-tokens", 1]
    ours = gate.judged(*words).exits(0).case["prompt_token_ids"]
    assert ours == theirs(PROMPT)["input_ids"], (type(theirs), settings, config)
    (folder / "config.json").write_text(plain)
    return tuple(ours)


@functools.cache
def unsplit():
    """A tokenizer.json that has learnt the prompt whole, so that any split shows in the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(show_progress=False, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([PROMPT, *PROMPT.split()], trainer)
    return tokenizer.to_str()


def declaring(name):
    return {"tokenizer_class": name} if name else {}


# Each of these takes the same branches as another type.
ALIKE = {"granitemoe", "qwen2_moe", "qwen3_moe", "qwen3_5_text"}


@pytest.mark.parametrize(
    "model_type", [pytest.param(it, marks=[pytest.mark.long] * (it in ALIKE)) for it in SHAPES]
)
def test_the_class_follows_the_model_type_what_is_declared_and_own_code(gate, model_type):
    create(gate.home / "m", model_type)
    saved, seen = unsplit(), set()
    for name, own_code in itertools.product(DECLARED, [{}, OWN_CODE]):
        # transformers refuses a checkpoint that has only its own code.
        if name or not own_code:
            seen.add(same_ids(gate, "m", saved, declaring(name) | own_code))
    seen.add(same_ids(gate, "m", saved, tokenizer_class="GPT2Tokenizer"))
    seen.add(same_ids(gate, "m", saved, declaring("GPT2Tokenizer"), model_name="phi3"))
    seen.add(same_ids(gate, "m", saved, declaring("LlamaTokenizer"), model_name="phi3"))
    assert len(seen) == 5


@pytest.mark.parametrize("maker", [made.qwen3_5_with_vision, made_moe.qwen3_5_moe])
def test_a_nested_config_has_its_outer_model_type(gate, maker):
    maker(gate.home / "m", vocab_size=varied.VOCAB)
    for name in DECLARED:
        same_ids(gate, "m", unsplit(), declaring(name))


def test_qwen3_5_moe_keeps_a_mark_with_its_letter(gate):
    files = Path(__file__).with_name("moe-tokenizer")
    gate("synth", "--like", files / "config.json", "--to", "m").exits(0)
    shutil.copytree(files, gate.home / "m", dirs_exist_ok=True)
    done = gate.judged("--model", "m", "--prompt", "नदी के किनारे पुल", "--max-new-tokens", 1)
    assert done.exits(0).case["prompt_token_ids"] == [277, 272, 278, 276]


def test_some_models_are_known_by_their_name(gate):
    names = ["deepseek-ai/DeepSeek-R1-Distill-Llama-8B", "deepseek-ai/deepseek-coder-1b", "other/m"]
    for name in names:
        create(gate.home / name, "llama")
    saved = varied.trained("prepend")
    ids = [same_ids(gate, name, saved, declaring("LlamaTokenizer")) for name in names]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "GPT2Tokenizer", "LlamaTokenizer"])
def test_the_padding_of_tokenizer_json_may_add_a_token(gate, name):
    create(gate.home / "m", "llama")
    tokenizer = Tokenizer.from_str(varied.trained("metaspace" if "Llama" in name else "bytes"))
    tokenizer.enable_padding(pad_token="[PAD]", length=200)
    tokenizer.enable_truncation(5)
    same_ids(gate, "m", tokenizer.to_str(), declaring(name))


def test_a_file_for_this_version_of_transformers_is_preferred(gate):
    folder, files = (
        create(gate.home / "m", "llama"),
        ["tokenizer.4.0.0.json", "tokenizer.9.0.0.json"],
    )
    for file, kind in zip(files, ["metaspace", "prepend"], strict=True):
        (folder / file).write_text(varied.trained(kind))
    settings, saved = declaring("PreTrainedTokenizerFast"), varied.trained("bytes")
    versioned = same_ids(gate, "m", saved, settings | {"fast_tokenizer_files": files})
    assert versioned != same_ids(gate, "m", saved, settings)


@pytest.mark.long
@pytest.mark.parametrize("shape", ["one step", "sequence", "metaspace"])
def test_mistrals_pattern_is_fixed_where_that_is_asked_for(gate, shape):
    create(gate.home / "m", "mistral", 100_100)
    tokenizer = Tokenizer.from_str(varied.trained("bytes"))
    in_steps = [pre_tokenizers.Digits(), pre_tokenizers.ByteLevel(False, use_regex=False)]
    others = {
        "sequence": pre_tokenizers.Sequence(in_steps),
        "metaspace": pre_tokenizers.Metaspace(),
    }
    tokenizer.pre_tokenizer = others.get(shape, tokenizer.pre_tokenizer)
    large = json.loads(tokenizer.to_str())
    vocabulary = large["model"]["vocab"]
    vocabulary |= {f"unused{at}": at for at in range(len(vocabulary), 100_050)}
    large, asked = json.dumps(large), {"fix_mistral_regex": True}
    unfixed = same_ids(gate, "m", large, transformers_version="4.50.0")
    assert same_ids(gate, "m", large, asked, transformers_version="4.50.0") != unfixed
    same_ids(gate, "m", large, asked, transformers_version="4.57.6")
    assert same_ids(gate, "m", large, asked, transformers_version="5.1.0") == unfixed
    same_ids(gate, "m", tokenizer.to_str(), asked, transformers_version="4.50.0")
