"""Hub ids, against a local server that answers as the hub does."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import spoil

OLD, NEW = "a" * 40, "b" * 40
WEIGHTS, TEMPLATE = "model.safetensors", "chat_template.jinja"
PROMPT = ["--prompt", "Hi", "--chat", "--max-new-tokens", 1]


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for header in {"Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def send_file(self, name, body, headers):
        """Honours a range, and breaks the transfer off where the next of `breaks` says."""
        hub, start, status = self.server, 0, 200
        if self.headers["Range"] and hub.ranges:
            start, status = int(self.headers["Range"].removeprefix("bytes=").rstrip("-")), 206
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        headers["Content-Length"] = len(body) - start
        body = body[start:]
        if (self.command, name) == ("GET", WEIGHTS):
            body = body[: hub.breaks.pop(0)] if hub.breaks else body
            hub.sent += len(body)
        self.reply(status, headers, body)

    def answer(self):
        hub = self.server
        if hub.silent:
            return hub.released.wait(120)
        if hub.only_status:
            return self.reply(hub.only_status, {})
        if self.path == "/storage":
            hub.storage_tokens.append(self.headers["Authorization"])
            return self.send_file(WEIGHTS, hub.commits[OLD][WEIGHTS], {"ETag": '"other"'})
        if self.path.startswith("/old/name/"):
            moved = self.path.replace("/old/name/", "/some/model/")
            return self.reply(307, {"Location": hub.redirects_to + moved})
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        hub.requests.append((self.command, name))
        commit = hub.main if revision == "main" else revision
        body = hub.commits.get(commit, {}).get(name) if repository == "/some/model" else None
        etag = hub.etag or f'"{hashlib.sha1(body or b"").hexdigest()}"'
        headers = {"ETag": etag, "X-Repo-Commit": commit}
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, headers)
        elif name in hub.failing:
            self.reply(403, headers)
        elif (self.command, name) == ("GET", TEMPLATE) and hub.bad_answers:
            status, more, text = hub.bad_answers.pop(0)
            hub.times.append(time.monotonic())
            self.reply(status, headers | more, text)
        elif body is None:
            self.reply(404, headers)
        elif name == WEIGHTS and hub.storage:
            linked = {"X-Linked-ETag": etag, "X-Linked-Size": len(body), "Location": hub.storage}
            self.reply(302, {"X-Repo-Commit": commit, **linked})
        else:
            self.send_file(name, body, headers)

    do_GET = do_HEAD = answer

    def do_CONNECT(self):
        """Acts as a proxy whose every tunnel leads back to this server."""
        self.server.tunnels.append(self.path)
        self.send_response(200)
        self.end_headers()
        self.close_connection = False

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(model, tmp_path):
    """Two commits, which differ in their template alone."""
    files = {file.name: file.read_bytes() for file in model.iterdir()}
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits = {OLD: files, NEW: {**files, "chat_template.jinja": b"new"}}
        server.main, server.token, server.failing, server.requests = OLD, None, [], []
        server.breaks, server.sent, server.ranges, server.etag = [], 0, True, None
        server.storage, server.storage_tokens, server.tunnels = None, [], []
        server.bad_answers, server.times, server.only_status = [], [], None
        server.silent, server.released, server.redirects_to = False, threading.Event(), ""
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "home" / "hub"),
            "HF_TOKEN_PATH": str(tmp_path / "home" / "token"),
            "HF_HUB_OFFLINE": "",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1,localhost",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def run(gate, hub, model="some/model", ranks=None, **env):
    return gate.judged("run", "--model", model, *PROMPT, ranks=ranks, env={**hub.env, **env})


def is_new(done):
    return len(done.exits(0).case["prompt_token_ids"]) == len("new")


def test_four_ranks_download_the_weights_once_into_the_cache_that_python_reads(gate, hub):
    from huggingface_hub import try_to_load_from_cache

    run(gate, hub, ranks=4).exits(0)
    run(gate, hub).exits(0)
    assert hub.requests.count(("GET", "model.safetensors")) == 1
    cached = try_to_load_from_cache("some/model", "model.safetensors", hub.env["HF_HUB_CACHE"])
    assert OLD in cached


def test_plan_asks_for_the_config_alone(gate, hub):
    done = gate("plan", "--model", "some/model", "--world", 2, "--json", env=hub.env).exits(0)
    assert json.loads(done.stdout)["family"] == "qwen3"
    assert {name for _, name in hub.requests} == {"config.json"}


def test_a_branch_is_followed_and_a_pin_is_not_moved(gate, hub, tmp_path):
    assert not is_new(run(gate, hub))
    hub.main = NEW
    assert is_new(run(gate, hub))
    assert not is_new(run(gate, hub, f"some/model@{OLD}"))
    pinned = spoil.manifest(
        tmp_path, "some/model", case={"use_chat_template": True}, hf_revision=OLD
    )
    hub.requests.clear()
    assert not is_new(gate.judged("run", pinned, env=hub.env))
    assert hub.requests == []


def test_offline_asks_nothing_and_says_what_the_cache_lacks(gate, hub):
    run(gate, hub, HF_HUB_OFFLINE="1").refuses("config.json", "HF_HUB_OFFLINE")
    assert hub.requests == []
    run(gate, hub).exits(0)
    hub.requests.clear()
    run(gate, hub, HF_HUB_OFFLINE="1").exits(0)
    assert hub.requests == []


def test_a_warm_cache_outlives_the_hub(gate, hub):
    run(gate, hub).exits(0)
    hub.failing = list(hub.commits[OLD])
    run(gate, hub).exits(0)


def test_a_download_that_fails_is_not_taken_for_a_file_that_the_model_lacks(gate, hub):
    hub.failing = ["generation_config.json"]
    run(gate, hub).refuses("some/model", "generation_config.json")


def test_a_gated_model_needs_the_token_and_never_shows_it(gate, hub):
    hub.token = "hf_made_up_for_this_test"
    run(gate, hub).refuses("some/model", "log in", "HF_TOKEN")
    done = run(gate, hub, HF_TOKEN=hub.token).exits(0)
    written = [file.read_bytes() for file in done.folder.rglob("*") if file.is_file()]
    assert hub.token.encode() not in b"".join(written) + (done.stdout + done.stderr).encode()


@pytest.mark.parametrize("name", ["some/other", "some/model@nowhere"])
def test_an_unknown_id_or_revision_is_refused(gate, hub, name):
    run(gate, hub, name).refuses(name.partition("@")[0], "check the id")


def cached_weights(hub):
    (path,) = Path(hub.env["HF_HUB_CACHE"]).glob(f"*/snapshots/*/{WEIGHTS}")
    return path.read_bytes()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_that_breaks_off_goes_on_from_there_if_the_server_can(gate, hub, ranges):
    hub.breaks, hub.ranges, weights = [1000, 2000], ranges, hub.commits[OLD][WEIGHTS]
    run(gate, hub).exits(0)
    assert cached_weights(hub) == weights
    assert hub.sent == len(weights) + (0 if ranges else 3000)


def test_a_download_that_was_given_up_is_resumed_by_the_next_run(gate, hub):
    hub.breaks = [1000, 0, 0]
    run(gate, hub).refuses("some/model", WEIGHTS)
    run(gate, hub, HF_HUB_OFFLINE="1").refuses(WEIGHTS)
    run(gate, hub).exits(0)
    assert cached_weights(hub) == hub.commits[OLD][WEIGHTS]
    assert hub.sent == len(hub.commits[OLD][WEIGHTS])


@pytest.mark.parametrize("origin", ["", "//127.0.0.1:{}", "http://127.0.0.1:{}"])
def test_redirects_are_followed_and_the_storage_host_gets_no_token(gate, hub, origin):
    hub.redirects_to = origin.format(hub.server_port)
    hub.token, hub.storage = "hf_made_up", f"http://localhost:{hub.server_port}/storage"
    run(gate, hub, "old/name", HF_TOKEN=hub.token).exits(0)
    assert hub.storage_tokens == [None]
    assert cached_weights(hub) == hub.commits[OLD][WEIGHTS]


def test_the_token_that_a_login_stored_is_used(gate, hub, tmp_path):
    hub.token = "hf_made_up"
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "token").write_text(f"{hub.token}\n")
    run(gate, hub).exits(0)


def test_a_boolean_variable_is_false_unless_it_says_true(gate, hub):
    hub.token = "hf_made_up"
    env = {"HF_TOKEN": hub.token, "HF_HUB_OFFLINE": "0", "TRANSFORMERS_OFFLINE": "1"}
    run(gate, hub, **env, HF_HUB_DISABLE_IMPLICIT_TOKEN="On").refuses("log in")
    run(gate, hub, **env, HF_HUB_DISABLE_IMPLICIT_TOKEN="false").exits(0)


def test_a_proxy_is_used_unless_no_proxy_names_the_hub(gate, hub):
    proxy = dict.fromkeys(["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY"], hub.env["HF_ENDPOINT"])
    run(gate, hub, **proxy, NO_PROXY="localhost, 127.0.0.1").exits(0)
    assert hub.tunnels == []
    run(gate, hub, **proxy, NO_PROXY="").exits(0)
    assert set(hub.tunnels) == {f"127.0.0.1:{hub.server_port}"}


def test_an_etag_cannot_lead_out_of_the_cache(gate, hub, tmp_path):
    hub.etag = '"../../../escaped"'
    run(gate, hub).refuses("some/model", "ETag")
    assert not list(tmp_path.rglob("escaped*"))


BAD_ANSWERS = {
    "busy": (429, {}, b"Too Many Requests"),
    "down": (503, {}, b"Service Unavailable"),
    "another length": (200, {}, b"Please log in"),
    "other bytes": (200, {}, b"old"),
    "cut short": (200, {"Content-Length": 3}, b"n"),
}


@pytest.mark.parametrize("answer", BAD_ANSWERS)
def test_one_bad_answer_is_retried(gate, hub, answer):
    hub.main, hub.bad_answers = NEW, [BAD_ANSWERS[answer]]
    assert is_new(run(gate, hub)) and hub.bad_answers == []
    assert is_new(run(gate, hub, HF_HUB_OFFLINE="1"))


@pytest.mark.parametrize("answer", BAD_ANSWERS)
def test_bad_answers_never_enter_the_cache(gate, hub, answer):
    hub.main, hub.bad_answers = NEW, [BAD_ANSWERS[answer]] * 50
    run(gate, hub).refuses("some/model", TEMPLATE)
    assert not list(Path(hub.env["HF_HUB_CACHE"]).glob(f"*/snapshots/*/{TEMPLATE}"))
    hub.bad_answers = []
    assert is_new(run(gate, hub))


def test_retry_after_is_waited_for_and_no_rank_is_blamed(gate, hub):
    hub.main, hub.bad_answers = NEW, [(429, {"Retry-After": 4}, b""), (503, {}, b"")]
    words = ["run", "--model", "some/model", *PROMPT, "--timeout", 2]
    assert is_new(gate.judged(*words, ranks=3, env=hub.env))
    assert hub.times[1] - hub.times[0] >= 4


def test_a_rate_limit_is_waited_out(gate, hub):
    limited = (429, {"RateLimit": '"resolvers";r=0;t=0'}, b"")
    hub.main, hub.bad_answers = NEW, [limited] * 4
    assert is_new(run(gate, hub)) and hub.times[-1] - hub.times[0] >= 3


@pytest.mark.long
def test_a_silent_hub_is_refused_without_a_cache_and_ignored_with_one(gate, hub):
    words = ["run", "--model", "some/model", *PROMPT, "--timeout", 2]
    env = hub.env | {"HF_HUB_ETAG_TIMEOUT": "3"}
    hub.silent = True
    gate.judged(*words, ranks=3, env=env).refuses("some/model", "timeout")
    hub.silent = False
    run(gate, hub).exits(0)
    hub.silent = True
    gate.judged(*words, ranks=3, env=env).exits(0)


@pytest.fixture
def lacks_a_file(gate, hub):
    """A pinned model whose cache has everything but its generation config."""
    run(gate, hub).exits(0)
    (link,) = Path(hub.env["HF_HUB_CACHE"]).glob("*/snapshots/*/generation_config.json")
    return f"some/model@{OLD}", link


@pytest.mark.parametrize("status", [429, 503, 401, 404])
def test_a_hub_that_answers_only_errors_is_no_evidence_that_a_file_is_absent(
    gate, hub, lacks_a_file, status
):
    pinned, link = lacks_a_file
    link.unlink()
    hub.only_status = status
    run(gate, hub, pinned).refuses(link.name, "HF_HUB_OFFLINE")
    hub.only_status = None
    assert not any(link.name in note for note in run(gate, hub, pinned).exits(0).verdict["notes"])


def test_without_a_hub_the_verdict_names_what_the_cache_lacks(gate, hub, lacks_a_file):
    pinned, link = lacks_a_file
    link.resolve().unlink()
    run(gate, hub, pinned, HF_HUB_OFFLINE="1").refuses(link.name, "lost")
    link.unlink()
    hub.silent = True
    notes = run(gate, hub, pinned, HF_HUB_ETAG_TIMEOUT="1").exits(0).verdict["notes"]
    assert any(note.endswith(f"cache lacks: {link.name}") for note in notes)
