"""`tpgate probe` on a real llama-server. `scripts/audit-matrix` has the long version."""

import json
import math
import shutil
import zlib

import pytest
import transformers
from proxy import Reply, proxy

OPENAI_FIELDS = {"model", "prompt", "messages", "max_tokens", "temperature", "top_p", "logprobs"}
OPENAI_FIELDS |= {"presence_penalty", "frequency_penalty", "stream", "stream_options"}
OPENAI_FIELDS |= {"top_logprobs"}


def by_name(done):
    return {case["name"]: case for case in done.verdict["cases"]}


def entries(reply):
    for choice in reply.get("choices", []):
        yield from (choice.get("logprobs") or {}).get("content") or []


def test_a_right_server_passes_and_its_answers_are_judged_again(gate, probe, llama, browse):
    own = {"name": "own", "prompt": "Name a river.", "expected_prompt_tokens": 4}
    (gate.home / "own.json").write_text(json.dumps({"testcases": [own]}))
    done = probe(f"{llama}/v1/", "own.json", "--world", 1).exits(0)
    cases = by_name(done)
    assert {"chat", "edges", "long-prompt", "shared-prefix", "own"} <= set(cases)
    for name in ["chat", "long-answer", "sampled", "many-at-once", "shared-prefix"]:
        assert cases[name]["checks_run"] == ["prompt", "parity", "output", "runtime"], name
        assert cases[name]["checks_not_run"] == []
    assert "20 logprobs for each of the generated tokens" in done.verdict["server"]["offered"]
    assert "in decode, would have caught about" in done.stdout
    page = browse(done.folder)
    assert "offered no prompt ids" in page.inner_text("body")
    assert "rank 0" not in page.text_content("body")
    assert gate("check", done.folder).exits(0).stdout == done.stdout

    stored = json.loads((done.folder / "probe.json").read_text())
    stored["round"]["exchanges"][0]["outcome"]["answered"]["prompt_tokens"] += 1
    (done.folder / "probe.json").write_text(json.dumps(stored))
    gate.judged("check", done.folder).blames("prompt", [])


def test_requests_that_overflow_a_shared_context_together_are_sent_in_turn(probe, serve):
    with serve("bf16", "--ctx-size", 256) as url:
        probe(url, "--tokens", 2000).exits(0)


@pytest.mark.parametrize("kind", ["Q8_0", pytest.param("Q4_0", marks=pytest.mark.long)])
def test_quantised_weights_are_named(probe, serve, kind):
    with serve(kind) as url:
        done = probe(url, "--world", 1).blames("parity", [], layer=None)
    assert f"the weights were rounded to {kind}, which is coarser" in done.cause["message"]


def test_a_wrong_rope_base_is_named(probe, serve):
    with serve("bf16", "--rope-freq-base", 1e4) as url:
        done = probe(url).blames("parity", [])
    assert "rope has a base of 10000" in done.cause["message"]
    assert done.verdict["reproduce"].endswith("--seed 1 --no-directions")


def test_another_template_fails_before_any_output_is_judged(gate, probe, llama, model):
    shutil.copytree(model, gate.home / "model")
    template = json.loads((model / "tokenizer_config.json").read_text())["chat_template"]
    (gate.home / "model/chat_template.jinja").write_text(template + "Well, well,")
    words = ["probe", llama, "--model", "model", "--tokens", 1000, "--no-directions"]
    done = gate.judged(*words).blames("prompt", [], case="chat")
    assert by_name(done)["chat"]["checks_run"] == ["prompt", "runtime"]
    assert by_name(done)["edges"]["verdict"] == "pass"


def test_a_doubled_temperature_fails_the_output_check(probe, llama):
    def hotter(call):
        if call.body:
            call.body["temperature"] *= 2
            # This model's logits are so peaked that some draws of 48 tokens would not show it.
            call.body["seed"] = zlib.crc32(str(call.body.get("prompt")).encode(), 2)

    with proxy(llama, hotter) as url:
        probe(url, "--concurrency", 1).blames("output", [], case="sampled")


def test_a_fault_that_starts_late_ends_a_timed_probe(probe, llama):
    streams = []

    def worn(call):
        streams.extend([1] * call.body.get("stream", False))
        return (
            Reply(500, b"out of memory") if len(streams) > 1 and call.body.get("stream") else None
        )

    with proxy(llama, worn) as url:
        done = probe(url, "--duration", "1h").blames("runtime", [])
    assert "passed before it: 1," in done.stdout and "--seed 2" in done.stdout


def as_text(reply):
    """The form of OpenAI's own completions, which has no ids."""
    listed = list(entries(reply))
    if listed and "text" in reply["choices"][0]:
        reply["choices"][0]["logprobs"] = {
            "tokens": [it["token"] for it in listed],
            "token_logprobs": [it["logprob"] for it in listed],
            "top_logprobs": [
                {o["token"]: o["logprob"] for o in it["top_logprobs"]} for it in listed
            ],
        }
    for it in listed:
        for each in [it, *it["top_logprobs"]]:
            del each["id"]


def provider(most, chats_only=False, change=lambda body: None):
    """It takes OpenAI's fields alone, and at most `most` alternatives."""

    def answer(call):
        body = call.body
        asked = body.get("top_logprobs", body.get("logprobs", -1))
        if chats_only and "prompt" in body:
            return Reply.of({"error": "no such route"}, 404)
        if set(body) - OPENAI_FIELDS or asked > most or isinstance(body.get("prompt"), list):
            return Reply.of({"error": {"message": "unknown argument"}}, 400)
        if body:
            body |= {"top_k": 0, "min_p": 0}
            change(body)
        return call.forward().edited(as_text)

    return answer


@pytest.mark.parametrize(
    ("most", "chats_only", "offered"),
    [
        pytest.param(5, False, "5 logprobs", marks=pytest.mark.long),
        (1, False, "one logprob"),
        (-1, False, "no logprobs"),
        pytest.param(20, True, "in chats only", marks=pytest.mark.long),
    ],
)
def test_a_server_is_judged_by_as_much_as_it_offers(
    probe, llama, smollm2, most, chats_only, offered
):
    """One of the model's answers has `<jupyter_start>` in it, which its text leaves out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)

    def other_start(body):
        """The count of tokens stays the same, so only the answers can show it."""
        if len(ids := tokenizer.encode(body.get("prompt", ""))) == 10:
            body["prompt"] = [it + 7 for it in ids[:-1]] + ids[-1:]

    with proxy(llama, provider(most, chats_only)) as url:
        assert offered in probe(url).exits(0).verdict["server"]["offered"]
    if not chats_only:
        with proxy(llama, provider(most, change=other_start)) as url:
            probe(url).blames("parity", [])


def test_errors_cut_streams_and_nan_are_findings_and_the_servers_text_stays_text(
    probe, llama, browse
):
    def faulty(call):
        length = len(call.body.get("prompt", ""))
        if call.body.get("stream"):
            return Reply(200, call.forward().body[:3000].rpartition(b"data:")[0])
        if "messages" in call.body and len(call.body["messages"]) == 3:
            return Reply.of({"error": "<script>alert(1)</script>\x1b[2J Bearer s3cret/key"}, 500)
        if length == 17:
            return call.forward().edited(
                lambda it: next(entries(it))["top_logprobs"][3].update(logprob=None)
            )
        if length == 10:
            return call.forward().edited(
                lambda it: next(entries(it))["top_logprobs"][0].update(logprob=math.log(0.5) - 9)
            )
        return None

    with proxy(llama, faulty) as url:
        done = probe(url, TPGATE_API_KEY="s3cret/key").exits(1)
    found = {it["case"]: (it["check"], it["message"]) for it in done.verdict["findings"]}
    for case, check, words in [
        ("long-answer", "runtime", "the stream was cut short"),
        ("chat-turns", "runtime", "500 Internal Server Error"),
        ("edges", "parity", "not finite"),
        ("many-at-once", "parity", "from token 9 on, in prefill"),
    ]:
        assert found[case][0] == check and words in found[case][1], found
    written = [path.read_text() for path in done.folder.iterdir()]
    assert not any("s3cret" in it or "\x1b" in it for it in [done.stdout, done.stderr, *written])
    assert "<script>alert(1)" in browse(done.folder).text_content("body")
