"""Seeded variations of tokenizer files, configs and conversations, as checkpoints have them."""

import functools
import json

import made
from gate import ROOT
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

VOCAB = 460
MARKS = ["<s>", "</s>", "<unk>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "[PAD]"]
WORDS = [
    "the",
    "License",
    "of",
    "work",
    "It's",
    "WE'LL",
    "12345",
    "caf\u00e9",
    "cafe\u0301",
    "東京",
]
WORDS += ["हिन्दी", "🙂", "?!", '"a"', "\\", "\n", "\r\n\n", "\t", " ", "   ", "▁", *MARKS]
TEMPLATES = [
    """{{ bos_token }}{% if tools is iterable and tools | length > 0 %}
{% for tool in tools %}{{ tool | tojson }}
{% for name, field in tool.function.parameters.properties | items %}{{ name }}:
{%- for key in field if key != 'type' %}
{%- if field[key] is mapping or (field[key] is sequence and field[key] is not string) %}
{{- field[key] | tojson | safe }}{% else %}{{ field[key] | string }}{% endif %}
{%- endfor %}{% endfor %}{% endfor %}{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.content is string %}{{ m.content | trim }}
{% elif m.content is sequence %}{{ m.content | map(attribute='text') | join }}{% endif %}
{% for call in m.tool_calls %}{{ call.function.name }}
{% for key, value in call.function.arguments | items %}{{ key }}={{ value }}{{ value is number }}
{% endfor %}{% endfor %}{{ eos_token }}{% endfor %}{{ '<think>' if enable_thinking }}""",
    """{%- for m in messages %}{% if loop.first %}{{ bos_token | default('') }}{% endif -%}
{%- if 'tool_calls' in m %}{{ m['tool_calls'] | tojson(indent=2) }}
{%- elif m.role == 'system' %}<<{{ m.content }}>>
{%- else %}[{{ m.role | upper }}] {{ m.get('content', '') }} {{ eos_token }}{% endif -%}
{%- endfor %}{% if tools is not none %}{{ tools }}{% endif %}{{ pad_token }} {{ unk_token }}""",
]
FIELD = {"type": "string", "description": "A <city> & 'more' é", "enum": ["a", "b"], "max": 1.5}
PARAMETERS = {"type": "object", "properties": {"where": FIELD, "a": {"default": None}}}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
ARGUMENTS = {"where": "東京", "days": 2, "exact": True, "at": [1.0, None], "more": {"z": 1e-7}}


def chance(dice, **keys):
    """Each key with one of its values, or, half of the time, not at all."""
    return {key: dice.choice(values) for key, values in keys.items() if dice.random() < 0.5}


def write(path, value):
    path.write_text(json.dumps(value))


@functools.cache
def trained(kind):
    """The text of a tokenizer.json in the manner of GPT-2, or of Llama 2 in its two forms."""
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        options = {"special_tokens": [*MARKS[:3], *(f"<0x{byte:02X}>" for byte in range(256))]}
    corpus = [(ROOT / "LICENSE").read_text(), *["12345 It's WE'LL caf\u00e9   हिन्दी ?!\n\n"] * 400]
    trainer = trainers.BpeTrainer(vocab_size=VOCAB - 20, show_progress=False, **options)
    tokenizer.train_from_iterator(corpus, trainer)
    saved = json.loads(tokenizer.to_str()) | {"added_tokens": []}
    if kind != "bytes":
        saved["model"].update(byte_fallback=True, fuse_unk=True, unk_token="<unk>")
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    if kind == "prepend":
        tokenizer.pre_tokenizer = None
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer.to_str()


def token_options(dice):
    options = {name: dice.random() < 0.2 for name in ["lstrip", "rstrip", "single_word"]}
    return options | {"normalized": dice.random() < 0.3, "special": dice.random() < 0.7}


def special_tokens(dice, typed):
    def token():
        text = dice.choice(MARKS)
        whole = {"content": text, **token_options(dice), **typed}
        return dice.choice([text, text, whole])

    tokens = chance(dice, **{f"{it}_token": [token()] for it in ["bos", "eos", "unk", "pad"]})
    if dice.random() < 0.2:
        tokens["unk_token"] = None
    name = dice.choice(["additional_special_tokens", "extra_special_tokens"])
    return tokens | chance(dice, **{name: [dice.sample(MARKS, 2), []]})


def save_tokenizer(dice, folder, model_type):
    is_qwen = model_type.startswith("qwen")
    kind = "bytes" if is_qwen else dice.choice(["bytes", "metaspace", "prepend"])
    tokenizer = Tokenizer.from_str(trained(kind))
    marks = dice.sample(MARKS, dice.randint(0, len(MARKS)))
    tokenizer.add_tokens([AddedToken(text, **token_options(dice)) for text in marks[:-2]])
    if tokenizer.token_to_id("<s>") is not None and dice.random() < 0.6:
        bos = ("<s>", tokenizer.token_to_id("<s>"))
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [bos])
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(marks[-2:])
    ids = {text: tokenizer.token_to_id(text) for text in marks}

    classes = ["PreTrainedTokenizerFast", "TokenizersBackend", "LlamaTokenizer"]
    classes += ["GPT2Tokenizer", "Qwen2Tokenizer"] if kind == "bytes" else ["LlamaTokenizerFast"]
    both = [True, False]
    settings = special_tokens(dice, {"__type": "AddedToken"}) | chance(
        dice,
        legacy=both,
        add_bos_token=both,
        add_eos_token=both,
        add_prefix_space=both,
        split_special_tokens=[False, False, False, True],
        model_max_length=[10**30, float("inf")],
        image_token=["[PAD]"],
        added_tokens_decoder=[{ids[it]: {"content": it, **token_options(dice)} for it in marks}],
    )
    if dice.random() < 0.85:
        settings["tokenizer_class"] = dice.choice(classes)
    first, second = dice.sample(TEMPLATES, 2)
    named = [{"name": "default", "template": first}, {"name": "tool_use", "template": second}]
    settings["chat_template"] = dice.choice([first, named])
    if dice.random() < 0.3:
        (folder / "chat_template.jinja").write_text(second)
        if dice.random() < 0.5:
            (folder / "additional_chat_templates").mkdir()
            (folder / "additional_chat_templates/tool_use.jinja").write_text(first)
    write(folder / "tokenizer_config.json", settings)
    slow = settings.get("tokenizer_class") in ["GPT2Tokenizer", "Qwen2Tokenizer"]
    if slow and model_type != "mistral" and dice.random() < 0.5:
        made.save_as_vocab_and_merges(folder)
    if dice.random() < 0.5:
        write(folder / "special_tokens_map.json", special_tokens(dice, {}))
    if dice.random() < 0.5:
        write(folder / "added_tokens.json", ids)


def config_keys(dice, model_type, config):
    """Another spelling of a saved config, with settings that may or may not switch anything on."""
    yarn = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 64}
    scaling = dice.choice(
        [{}, {}, yarn, {"type": "dynamic", "factor": 2.0}, {"type": "linear", "factor": 4}]
    )
    if scaling is yarn:
        config["max_position_embeddings"] = dice.choice([64, 4096])
    rope = config.pop("rope_parameters") | {"rope_theta": dice.choice([1e4, 500_000])}
    rope.pop("rope_type")
    empty = dice.choice([None, {}])
    config |= dice.choice(
        [
            {"rope_parameters": rope | scaling},
            {"rope_parameters": rope | scaling, "rope_scaling": empty},
            {"rope_scaling": scaling or empty, **rope},
            {"rope_scaling": scaling or empty, "rope_parameters": empty, **rope},
            {"rope_scaling": rope | scaling, "rope_parameters": {"rope_theta": 7e4}},
        ]
    )
    config |= chance(dice, time_step_limit=[[0.0, float("inf")], float("nan")], note=["NaN"])
    config |= chance(dice, text_config=[None], attention_bias=[config.get("attention_bias", False)])
    if model_type in ["qwen2", "qwen3"]:
        del config["layer_types"], config["max_window_layers"]
        config |= dice.choice(
            [
                {"use_sliding_window": False, "sliding_window": 4, "max_window_layers": 0},
                {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0},
                {
                    "use_sliding_window": True,
                    "sliding_window": 4,
                    **chance(dice, max_window_layers=[2]),
                },
            ]
        )
    elif model_type in ["llama", "mistral"]:
        config["sliding_window"] = dice.choice([None, 4096])


def save_checkpoint(dice, folder):
    model_type = dice.choice(
        ["llama", "llama", "llama", "mistral", "qwen2", "qwen3", "qwen3_5_text"]
    )
    shape = {"vocab_size": VOCAB, "max_position_embeddings": 4096}
    shape["tie_word_embeddings"] = tied = dice.random() < 0.5
    if model_type == "qwen3_5_text":
        shape = made.HYBRID | shape | {"num_hidden_layers": 2, "full_attention_interval": 2}
    made.create(folder, made.dense(model_type, 6, 2, **shape))
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        (folder / name).unlink()
    save_tokenizer(dice, folder, model_type)
    made.edit_json(folder / "config.json", lambda config: config_keys(dice, model_type, config))
    if tied and dice.random() < 0.3:
        embedding = "model.embed_tokens.weight"
        made.edit_tensors(folder, lambda all: all.update({"lm_head.weight": all.pop(embedding)}))


def text(dice):
    words = dice.choices(WORDS, k=dice.randint(1, 9))
    return "".join(word + dice.choice(["", " "]) for word in words) + "x"


def conversation(dice):
    call = {"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    turns = [
        {"role": "system", "content": text(dice)},
        {"role": "user", "content": [{"type": "text", "text": "a b"}]},
        {"role": "assistant", "content": text(dice), "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": text(dice)},
    ]
    return [*(it for it in turns if dice.random() < 0.5), {"role": "user", "content": text(dice)}]


def cases(dice):
    def options():
        return chance(dice, tools=[[TOOL], []], enable_thinking=[True, False])

    prompts = [{"prompt": text(dice)} for _ in range(4)]
    prompts.append({"prompt": text(dice), "system_prompt": text(dice), **options()})
    prompts += [{"messages": conversation(dice), **options()} for _ in range(2)]
    return [{"name": f"case-{at}", "max_new_tokens": 2, **it} for at, it in enumerate(prompts)]
