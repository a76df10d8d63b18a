"""Chat templates render byte for byte as transformers renders them."""

import json
import shutil

import made
import pytest
import transformers

MESSAGES = [" Größe <b>&'\"\\ 東京 🙂\n\tnext\u00a0\u2028\x1f ", "<think>\nhm\n</think>\n\nso"]
TEMPLATES = {
    "thinking": """
{%- macro body(content, loud=false) %}
    {%- if content is string %}{{- content | upper if loud else content }}
    {%- elif content is iterable and content is not mapping %}{{ raise_exception('no') }}
    {%- endif %}
{%- endmacro %}
{%- set seen = namespace(last=-1, any=false) %}
{%- for turn in messages[::-1] %}
    {%- if turn.role != 'user' or turn.content.startswith(('<tool', '<x')) %}
        {%- continue %}{% endif %}
    {%- set seen.last = messages | length - 1 - loop.index0 %}
    {%- break %}
{%- endfor %}
{%- if tools %}tools{% endif %}
{{- bos_token ~ seen.last }}
{% for turn in messages %}
    {{ turn['role'] + '\\n' + body(turn.content) | trim }}
    {{- turn.content.split('</think>')[-1].lstrip('\\n') if loop.last and not turn.tool_calls }}
{% endfor %}
{%- if add_generation_prompt %}{{ eos_token }}
    {%- if enable_thinking is defined and enable_thinking is false %}off
    {% elif enable_thinking is true %}on
    {% endif %}
{%- endif %}
""",
    "tojson": """
{% set data = {'z': 1, 'a': [1.0, 2.5e-7, 1e22, none, true], 'm': messages, 'e': {}, 'l': []} %}
{{ data | tojson }}{{ data | tojson(indent=2) }}{{ data | tojson(ensure_ascii=true) }}
{{ data | tojson(sort_keys=true, separators=(',', ':')) }}{{ data | tojson(indent=0) }}
{{ messages[0].content | tojson }}{{ {1: 2} | tojson }}{{ data | tojson(true) }}
""",
    "values": """
{{ none }} {{ true }} {{ enable_thinking }} {{ 1.0 }} {{ 7 // 2 }} {{ 7 / 2 }} {{ -7 % 3 }}
{{ [1, 'a', none, false] }} {{ {'k': "it's"} }} {{ (1, 2) }} {{ tools }} {{ 1 ~ none ~ false }}
{{ [{'a': 'é\\n'}] }} {{ {'b': 1} | string }} {{ nothing | default('d') }}
{{ '%s-%03d' | format('a', 7) }}
""",
    "strings": """
{% set s = messages[0].content %}
{{ s | length }} {{ s[1:7] }} {{ s[-3:] }} [{{ s.strip() }}] [{{ s | trim }}] [{{ s.rstrip() }}]
[{{ s.lstrip() }}] {{ s.split() | length }} {{ s.splitlines() | length }} {{ s.find('東') }}
{{ s.replace('e', '3', 1) }} {{ s.count('e') }} {{ s.lower() }} {{ 'a b'.title() }} {{ 'hm' in s }}
{{ ', '.join(messages | map(attribute='role')) }} {{ '{} {n}'.format(1, n=2) }}
{{ 'a\\nb' | indent }}
{{ messages | selectattr('role', 'equalto', 'user') | list | length }} {{ s.split('e', 1)[0] }}
{% for key, value in messages[0].items() %}{{ key }}={{ messages[0].get('x', value) }};{% endfor %}
""",
    "white space": "  {% if true %}  \n a\r\n  {# note #}\n  {%+ if true +%}\nb{% endif -%}\n c"
    "{% endif %}\n{% raw %} {{ d }} {% endraw %}\n{% generation %}e{% endgeneration %}\n"
    "{{ strftime_now('%C') }}\n\n",
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    made.create(
        folder, made.dense("llama", 2, 1, num_hidden_layers=1, max_position_embeddings=9999)
    )
    return folder


def assert_rendered_alike(gate, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    cases, wanted = [], {}
    for message in MESSAGES:
        for thinking in [{}, {"enable_thinking": True}, {"enable_thinking": False}]:
            name, turn = f"case-{len(cases)}", {"role": "user", "content": message}
            case = dict(name=name, prompt=message, use_chat_template=True, max_new_tokens=1)
            cases.append({**case, **thinking})
            wanted[name] = tokenizer.apply_chat_template(
                [turn], add_generation_prompt=True, tokenize=False, **thinking
            )
    path = made.manifest(gate.home, "chat", model, *cases, golden=False)
    judged = gate.judged("run", path, "--skip", "parity,collective,weights").exits(0).verdict
    for case in judged["cases"]:
        assert tokenizer.decode(case["prompt_token_ids"]) == wanted.pop(case["name"])
    assert not wanted


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_renders_as_in_transformers(gate, base, tmp_path, name):
    model = shutil.copytree(base, tmp_path / "model")
    (model / "chat_template.jinja").write_bytes(TEMPLATES[name].encode())
    assert_rendered_alike(gate, model)


@pytest.mark.parametrize("place", ["text", "list", "both"])
def test_the_template_is_found_where_transformers_finds_it(gate, base, tmp_path, place):
    model = shutil.copytree(base, tmp_path / "model")
    inner = "{{ bos_token }}inner\r\n{{ messages[0].content }}{{ pad_token }}{{ unk_token }}"
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": inner}]
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings["chat_template"] = named if place == "list" else inner
    settings["pad_token"] = {"__type": "AddedToken", "content": made.LAST, "special": True}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    if place != "both":
        (model / "chat_template.jinja").unlink()
    assert_rendered_alike(gate, model)
