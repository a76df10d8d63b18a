"""Hub ids, against a local server that answers as the hub does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import spoil

OLD, NEW = "a" * 40, "b" * 40
PROMPT = ["--prompt", "Hi", "--chat", "--max-new-tokens", 1]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub = self.server
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        hub.requests.append((self.command, name))
        commit = hub.main if revision == "main" else revision
        body = hub.commits.get(commit, {}).get(name) if repository == "/some/model" else None
        etag = f'"{hashlib.sha1(body or b"").hexdigest()}"'
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            status = 401
        elif name in hub.failing:
            status = 403
        elif body is None:
            status = 404
        else:
            status = 304 if self.headers["If-None-Match"] == etag else 200
        body = body if status == 200 else b""
        self.send_response(status)
        for header in [("ETag", etag), ("X-Repo-Commit", commit), ("Content-Length", len(body))]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(model, tmp_path):
    """Two commits, which differ in their template alone."""
    files = {file.name: file.read_bytes() for file in model.iterdir()}
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits = {OLD: files, NEW: {**files, "chat_template.jinja": b"new"}}
        server.main, server.token, server.failing, server.requests = OLD, None, [], []
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "home" / "hub"),
            "HF_TOKEN_PATH": str(tmp_path / "home" / "token"),
            "HF_HUB_OFFLINE": "",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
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
    run(gate, hub).refuses("some/model", "HF_TOKEN")
    done = run(gate, hub, HF_TOKEN=hub.token).exits(0)
    written = [file.read_bytes() for file in done.folder.rglob("*") if file.is_file()]
    assert hub.token.encode() not in b"".join(written) + (done.stdout + done.stderr).encode()


@pytest.mark.parametrize("name", ["some/other", "some/model@nowhere"])
def test_an_unknown_id_or_revision_is_refused(gate, hub, name):
    run(gate, hub, name).refuses(name.partition("@")[0], "check the id")
