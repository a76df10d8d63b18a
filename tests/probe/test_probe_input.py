"""Servers that `tpgate probe` cannot use, or can use only with care."""

import socket
import threading
import time

import pytest
from proxy import Reply, proxy

MODELS = Reply.of({"data": [{"id": "smol"}]})


def only(reply, listed=MODELS):
    return proxy(None, lambda call: reply if call.body else listed)


def test_no_server_and_a_url_that_is_none_are_refused(probe):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        probe(f"127.0.0.1:{closed.getsockname()[1]}").refuses("no server answered", "has started")
    probe("ftp://127.0.0.1").refuses("is not a server's URL")
    done = probe("http://me:s3cret@127.0.0.1")
    done.refuses("TPGATE_API_KEY")
    assert "s3cret" not in done.stderr


def test_only_our_own_key_is_sent_and_it_is_never_shown(probe):
    seen = []

    def locked(call):
        seen.append(call.headers.get("authorization"))
        return Reply.of({"error": f"{seen[-1]} is wrong"}, 401) if call.body else MODELS

    with proxy(None, locked) as url:
        probe(url, OPENAI_API_KEY="other", HF_TOKEN="other").refuses("401", "put its key in")
        assert set(seen) == {None}
        done = probe(url, TPGATE_API_KEY="s3cret\n")
    done.refuses("the key in TPGATE_API_KEY is wrong")
    assert seen[-1] == "Bearer s3cret" and "s3cret" not in done.stderr


def test_the_served_model_must_be_known(probe):
    with only(None, Reply.of({"data": [{"id": "smol"}, {"id": "large"}]})) as url:
        probe(url).refuses("several models", "smol, large")
        probe(url, "--served-model", "smoll").refuses('did you mean "smol"')


@pytest.mark.parametrize(
    ("reply", "listed", "words"),
    [
        (None, Reply(200, b"<html>Sign in"), "no list of models"),
        (None, Reply(404, b""), "not the OpenAI protocol"),
        (Reply(200, b"\xff\xfe"), MODELS, "it is not JSON"),
        (Reply.of([]), MODELS, "has no `choices`"),
        (Reply(200, b" " * (5 << 20)), MODELS, "more than"),
        (Reply.of({"choices": [{"token_ids": [99_999]}]}), MODELS, "is --model the right one"),
        (Reply(200, b"{", {"Content-Length": 99}), MODELS, "cut short"),
        (Reply.of({}, 429, Retry_After=9999), MODELS, "429"),
    ],
)
def test_a_reply_that_is_not_the_protocol_is_refused(probe, reply, listed, words):
    with only(reply, listed) as url:
        probe(url).refuses(words)


def test_no_redirect_to_another_server_is_followed(probe):
    seen = []
    with (
        proxy(None, lambda call: seen.append(call) or MODELS) as other,
        only(None, Reply.of({}, 307, Location=f"{other}/v1/models")) as url,
    ):
        probe(url, TPGATE_API_KEY="s3cret").refuses("redirects to", other)
    assert seen == []


def test_a_busy_server_is_waited_for_and_one_that_hangs_fails(probe, llama):
    times, released = [], threading.Event()

    def answer(call):
        if not call.path.startswith("/moved"):
            return Reply.of({}, 308, Location=f"/moved{call.path}")
        call.path = call.path.removeprefix("/moved")
        times.append(time.monotonic())
        if call.body.get("stream"):
            released.wait()
            return Reply(200, b"")
        return Reply.of({}, 429, Retry_After=1) if len(times) == 1 else None

    with proxy(llama, answer) as url:
        done = probe(url, "--timeout", 4, "--concurrency", 1).blames("runtime", [])
        released.set()
    assert times[1] - times[0] >= 1 and "no whole reply within 4 s" in done.cause["message"]
    assert [it["verdict"] for it in done.verdict["cases"][:2]] == ["fail", "not_run"]
