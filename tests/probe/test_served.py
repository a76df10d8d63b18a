"""`nightly --serve` and `fleet --serve` on real llama-server. `scripts/audit-matrix` has vLLM's."""

import json
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import llama_server
import namespaces
import pytest
from gate import LAUNCH


@pytest.fixture
def command(model, ggufs):
    def command(kind="bf16", flags=""):
        gguf, program = (
            llama_server.convert(model, ggufs, kind),
            llama_server.program("llama-server"),
        )
        return f"{program} --model {gguf} --ctx-size 8192 --threads 1 --port {{port}} {flags}"

    return command


@pytest.fixture
def words(model, ggufs):
    def words(verb, *flags):
        cache = ["env", f"XDG_CACHE_HOME={ggufs}"]
        return [*cache, LAUNCH, verb, "--model", model, "--tokens", 1000, "--seed", 1, *flags]

    return words


@pytest.fixture
def night(gate, words):
    def night(*flags):
        earlier = set(gate.home.glob("nights/*"))
        done = gate.command(words("nightly", *flags))
        done.folder = max(set(gate.home.glob("nights/*")) - earlier or earlier, default=None)
        return done

    return night


def marked(mark):
    """The processes that have this text in their environment."""

    def has_it(process):
        try:
            return mark.encode() in (process / "environ").read_bytes()
        except OSError:
            return False

    return [it.name for it in Path("/proc").glob("[0-9]*") if has_it(it)]


def wait_until(done, seconds=20):
    deadline = time.monotonic() + seconds
    while not done():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_night_says_what_changed_compares_servers_and_stores_no_secret(
    gate, night, command, browse
):
    good = command(flags="--api-key s3cret-key")
    first = night("--serve", f"echo the key is s3cret-key; {good}").exits(0)
    assert "PASS    server-1  judged by the probe alone" in first.stdout
    assert any("probe alone" in it for it in first.verdict["notes"])
    stored = "".join(it.read_text() for it in first.folder.rglob("*") if it.is_file())
    assert "the key is [hidden]" in stored and "s3cret" not in stored + first.stdout + first.stderr

    (gate.home / "t.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    other = command(flags="--chat-template-file t.jinja")
    done = night("--serve", other, "--serve", good, "--keep", 1).exits(1)
    assert done.cause["check"] == "prompt" and "chat server-1: new failure" in done.stdout
    for fact in ("`command` is", "`chat template` is another", "`file t.jinja` is"):
        assert any(it.startswith("since the pass") and fact in it for it in done.verdict["notes"])
    assert "server-2 in place of server-1: it is safe" in done.stdout
    assert not list(first.folder.glob("server-1.*")) and (first.folder / "night.json").exists()
    page = browse(done.folder)
    cells = page.locator("#servers tr", has=page.get_by_role("rowheader", name="chat", exact=True))
    assert [it[:4] for it in cells.locator("td").all_inner_texts()] == ["FAIL", "pass"]
    assert " ms" not in page.content() and page.locator("#trends circle").count() > 10
    page = browse(done.folder / "server-1.1/probe")
    assert "chat template another" in page.inner_text("#engine")
    assert all(page.locator(f"{it} path").first.is_visible() for it in ("#position", "#time"))
    gate("check", done.folder / "server-2.1/probe").exits(0)
    gate("pack", done.folder, "--to", "pack").refuses("a whole night")
    gate("pack", done.folder / "server-1.1", "--to", "pack").refuses("was not audited")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("echo out of memory >&2; exit 3", "ended before it was ready (exit status: 3)"),
        ("echo out of memory; setsid sleep 99 & sleep 99", "was not ready"),
    ],
)
def test_a_server_that_is_never_ready_fails_with_the_end_of_its_log(gate, night, line, said):
    done = night("--serve", f"{line} # {{port}}", "--ready-timeout", 0.5).exits(1)
    assert said in done.cause["message"] and "out of memory" in done.cause["message"]
    assert "          out of memory" in done.stdout and marked(str(gate.home)) == []
    assert said in gate.shell(done.verdict["reproduce"], cwd="/").exits(1).stdout


def test_a_server_that_dies_while_it_is_probed_fails(night, command):
    dies = f"{command()} 2>&1 | {{ grep -m1 processing; pkill -KILL -P $$ llama-server; }}"
    assert "the server died while it was probed" in night("--serve", dies).exits(1).cause["message"]


@pytest.mark.parametrize("everyone", [False, True], ids=["the night", "every launcher"])
def test_no_process_is_left_after_sigkill(gate, words, everyone):
    # Only the job's own launcher can find a process that has left its group.
    child = "sleep 99" if everyone else "setsid sleep 99"
    line = f"trap '' TERM; {child} & echo $PPID > job; sleep 99 # {{port}}"
    process = subprocess.Popen(map(str, words("nightly", "--serve", line)), cwd=gate.home)
    wait_until(lambda: (gate.home / "job").exists() and len(marked(str(gate.home))) >= 2)
    if everyone:
        os.kill(int((gate.home / "job").read_text()), signal.SIGKILL)
    process.kill()
    process.wait()
    wait_until(lambda: marked(str(gate.home)) == [])


@pytest.mark.parametrize("ending", ["killed", "hung"])
def test_a_fleet_ends_with_its_launcher_and_names_a_silent_host(gate, words, ending):
    (folder := gate.home / "hosts").mkdir()
    with namespaces.hosts(folder, 1) as hosts:
        flags = ["--serve", "touch up; sleep 99 # {port}", "--hosts", "h1", "--out", "fleet"]
        line = [*hosts.enter, *words("fleet", *flags)]
        if ending == "hung":
            (folder / "h1.hung").touch()
            return gate.command([*line, "--timeout", 1]).refuses("h1", "said nothing")
        with subprocess.Popen(map(str, line), cwd=gate.home) as process:
            wait_until((gate.home / "up").exists)
            process.kill()
        wait_until(lambda: marked(str(gate.home / "fleet")) == [])


def test_a_night_that_meets_its_deadline_is_resumed(gate, night):
    line = "test -e ready || sleep 99; exit 1 # {port}"
    first = night("--serve", line, "--deadline", 0.5).exits(1)
    assert "the deadline passed" in first.stdout and first.verdict["findings"] == []
    (gate.home / "ready").touch()
    done = night("--serve", line, "--resume").exits(1)
    assert done.folder == first.folder and "before it was ready" in done.cause["message"]


def test_a_command_that_cannot_work_is_refused_before_it_starts(gate, night):
    night("--serve", "touch started").refuses("{port}")
    night("--serve", "touch started {port}", "--exact").refuses("--exact", "own ranks")
    line = [LAUNCH, "nightly", "--serve", "touch started {port}", "--model", "./none"]
    gate.command(line).refuses("--model", "none")
    assert list(gate.home.iterdir()) == []


def test_a_fleet_names_the_host_whose_server_is_wrong_and_one_that_is_dead(gate, words, command):
    wrong = command(flags="--rope-freq-base 1000")
    line = f'if [ "$(hostname)" = h2 ]; then {wrong}; else {command()}; fi; : --api-key s3cret'
    (folder := gate.home / "hosts").mkdir()
    with namespaces.hosts(folder, 2) as hosts:
        flags = ["--serve", line, "--hosts", "h1,h2,h3", "--out", "fleet"]
        done = gate.command([*hosts.enter, *words("fleet", *flags)], folder=gate.home / "fleet")
    verdict = done.exits(1).verdict
    assert [it["host"] for it in verdict["suspects"]] == ["h2", "h3"], done.stdout
    assert verdict["cleared"] == ["h1"] and done.cause["check"] == "parity"
    assert (done.folder / "cleared.hosts").read_text() == "h1 slots=1\n"
    assert shlex.split(verdict["drain"][0])[2] == "NodeName=h2"
    assert not [it for it in done.folder.rglob("*") if it.is_file() and "s3cret" in it.read_text()]
    assert json.loads((done.folder / "serve-1/verdict.json").read_text())["verdict"] == "pass"
